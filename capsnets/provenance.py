"""What a model records of its training data, and how that data is found again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import datamodules
from datamodules.options import DataOptions

if TYPE_CHECKING:  # the datamodule imports Lightning, which takes longer than a prediction
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.module import ImageDataModule


def data_origin(data: "ImageDataModule") -> dict[str, Any]:
    """What a checkpoint keeps of its data: how to read and split it again, and which pictures it used."""
    digests = np.unique(data.source.digests[data.fitted_rows]).view(np.int64)
    return {"data": data.origin(), "seen_images": torch.from_numpy(digests)}


def stored_options(predictor: "Predictor", changes: Mapping[str, Any]) -> DataOptions:
    """The options that the model was trained with, after these `changes`."""
    stored: dict[str, Any] = {key: value for key, value in predictor.origin["data"].items() if key != "fingerprint"}
    if stored["name"] != "folder" and not Path(stored["root"] or ".").exists():  # it came from another machine
        stored["root"] = None
    if "root" in changes and stored["name"] == "folder" and Path(stored.get("csv") or ".").is_absolute():
        stored["csv"] = None  # it lists the files where they were
    channels, size = predictor.input
    stored.update(changes, channels=channels, image_size=size)
    return DataOptions(**stored)


def reopen(options: DataOptions, fingerprint: str | None, splits: Path | None) -> "ImageDataModule | None":
    """The images and the split that have this fingerprint. Where the options now give another, `splits` decides."""
    for candidate in [options, *([options.with_splits_file(splits)] if splits else [])]:
        with suppress(ValueError, OSError):
            if (data := datamodules.ImageDataModule(candidate)).fingerprint == fingerprint:
                return data
    return None


def find_training_data(predictor: "Predictor", changes: Mapping[str, Any]) -> "ImageDataModule | None":
    """The very images and split that the model was trained with, if they are at hand."""
    if predictor.training_data is None and predictor.origin.get("data"):
        splits = predictor.run_folder and predictor.run_folder / "splits.csv"
        fingerprint = predictor.origin["data"].get("fingerprint")
        predictor.training_data = reopen(stored_options(predictor, changes), fingerprint, splits)
    return predictor.training_data
