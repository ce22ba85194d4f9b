"""Finding again the very images and split that a model was trained with."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import FITTED
from datamodules.earlier.splits import keeps_leaks, split_as_stored
from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.pipeline import build_split_manifest


def stored_options(predictor: Predictor, changes: Mapping[str, Any]) -> DataOptions:
    """Returns the options that the model was trained with, after these `changes`."""
    stored: dict[str, Any] = {"root": None, **predictor.origin["data"], **predictor.provenance.place}
    stored.pop("fingerprint", None)
    if stored["name"] != "folder" and not Path(stored["root"] or ".").exists():  # it came from another machine
        stored["root"] = None
    if "root" in changes and stored["name"] == "folder" and Path(stored.get("csv") or ".").is_absolute():
        stored["csv"] = None  # it lists the files where they were
    stored.update(changes, channels=predictor.input.channels, image_size=predictor.input.size)
    if stored["name"] == "folder" and stored["root"] is None:
        raise ValueError(
            "A checkpoint holds no paths, and this one is not in its run's folder. Say where its images are, with "
            "data.root=, or give others with input=."
        )
    return DataOptions(**stored)


def reopen(options: DataOptions, fingerprint: str | None, splits: Path | None) -> Manifest | None:
    """Finds the images and the split with this fingerprint. Where the options now give another, `splits` decides."""
    for candidate in [options, *([options.with_splits_file(splits)] if splits else [])]:
        with suppress(ValueError, OSError):
            if (manifest := build_split_manifest(candidate)).fingerprint == fingerprint:
                return manifest
    return None


def find_training_data(predictor: Predictor, changes: Mapping[str, Any]) -> Manifest | None:
    if predictor.training_data is None and "name" in predictor.origin.get("data", {}):
        with suppress(ValueError):
            options, fingerprint = stored_options(predictor, changes), predictor.origin["data"].get("fingerprint")
            predictor.training_data = reopen(options, fingerprint, predictor.provenance.splits)
    return predictor.training_data


def split_for_checkpoint(predictor: Predictor, manifest: Manifest) -> Manifest:
    """Splits images for a checkpoint that is apart from its splits.csv, and whose options now give another split.

    If it kept leaks, its digests still say which of its own images it was not fitted on. Others get a new split.
    """
    options, seen = manifest.options, predictor.origin.get("seen_images", torch.zeros(0)).numpy()
    digests = manifest.pictures.digests.view(np.int64)
    if not (keeps_leaks(options) and len(seen) and np.isin(seen, digests).all()) or options.train_size:
        return split_as_stored(replace(manifest, options=replace(options, split_as=None)))
    anew = split_as_stored(manifest).split_names
    names = np.where(np.isin(digests, seen), np.where(np.isin(anew, FITTED), anew, "train"), "test")
    return split_as_stored(manifest.with_given_split(names))
