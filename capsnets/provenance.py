"""What a model has been fitted on, and how that data is found again.

A checkpoint gets shared, so it holds only options and digests of pictures. Paths and patient ids stay in the run's
folder, in provenance.json.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch

import datamodules
from capsnets.formats.atomic import write_atomically
from capsnets.formats.tables import read_table
from datamodules.columns import FITTED
from datamodules.options import DataOptions
from datamodules.source import Source

if TYPE_CHECKING:  # the datamodule imports Lightning, which takes longer than a prediction
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.load.module import ImageDataModule

FILE = "provenance.json"
_SEEN = ["path", "label", "group", "split"]


@dataclass(frozen=True)
class SeenImages:
    """The images of one data set that a model was trained, validated or calibrated on."""

    table: pd.DataFrame  # the manifest's columns `_SEEN`
    source: Source | None = None  # while it is in memory; the table's index is then its rows

    @classmethod
    def of(cls, manifest: pd.DataFrame, source: Source | None = None) -> Self:
        return cls(manifest.loc[manifest["split"].isin(FITTED), _SEEN], source)


@dataclass(frozen=True)
class Provenance:
    place: dict[str, Any] = field(default_factory=dict)  # the training data's `root` and `csv`
    splits: Path | None = None  # the training run's splits.csv
    seen: list[SeenImages] = field(default_factory=list)

    @classmethod
    def of(cls, data: "ImageDataModule") -> Self:
        return cls(data.place(), None, [SeenImages.of(data.manifest, data.source)])

    def with_seen(self, *more: SeenImages) -> Self:
        return replace(self, seen=[*self.seen, *more])

    def write(self, folder: Path, origin: Mapping[str, Any]) -> None:
        seen = [own.table.to_dict("list") for own in self.seen]
        splits = None if self.splits is None else str(self.splits)
        content = {"fingerprint": origin.get("data", {}).get("fingerprint"), "place": self.place, "splits": splits}
        write_atomically(folder / FILE, json.dumps(content | {"seen": seen}).encode())

    @classmethod
    def beside(cls, checkpoint: Path, origin: dict[str, Any]) -> Self:
        """From the run's folder that holds the checkpoint, if it is in one. Paths are taken out of `origin`."""
        data = origin.get("data", {})
        place = {name: data.pop(name) for name in ("root", "csv") if name in data}  # formats 1 and 2 kept them
        folder = checkpoint.parent.parent
        splits = folder / "splits.csv"
        with suppress(OSError, ValueError, KeyError):
            if checkpoint.parent.name != "checkpoints":
                return cls(place)
            if not (folder / FILE).exists():
                return cls(place, splits, [SeenImages.of(read_table(splits))])
            stored = json.loads((folder / FILE).read_bytes())
            if stored["fingerprint"] == data.get("fingerprint"):
                seen = [SeenImages(pd.DataFrame(table, dtype=object)) for table in stored["seen"]]
                return cls(stored["place"], Path(stored["splits"] or splits), seen)
        return cls(place)


def digests_of(source: Source, rows: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.unique(source.digests[rows]).view(np.int64))


def data_origin(data: "ImageDataModule") -> dict[str, Any]:
    """What a checkpoint keeps of its data: how to read and split it again, and which pictures it used."""
    train = data.samples.rows_of(data.splits["train"].rows)
    seen, trained = (digests_of(data.source, rows) for rows in (data.fitted_rows, train))
    return {"data": data.origin(), "seen_images": seen, "trained_images": trained, "group_rule": data.rule_of_groups()}


def merged_digests(*origins: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What a model has met that comes from all of these. Format 2 does not say which pictures were only held out."""
    known = [origin for origin in origins if "seen_images" in origin]
    keys = ("seen_images", "trained_images") if known else ()
    return {key: torch.cat([own.get(key, own["seen_images"]) for own in known]).unique() for key in keys}


def stored_options(predictor: "Predictor", changes: Mapping[str, Any]) -> DataOptions:
    """The options that the model was trained with, after these `changes`."""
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


def reopen(options: DataOptions, fingerprint: str | None, splits: Path | None) -> "ImageDataModule | None":
    """The images and the split that have this fingerprint. Where the options now give another, `splits` decides."""
    for candidate in [options, *([options.with_splits_file(splits)] if splits else [])]:
        with suppress(ValueError, OSError):
            if (data := datamodules.ImageDataModule(candidate)).fingerprint == fingerprint:
                return data
    return None


def find_training_data(predictor: "Predictor", changes: Mapping[str, Any]) -> "ImageDataModule | None":
    """The very images and split that the model was trained with, if they are at hand."""
    if predictor.training_data is None and "name" in predictor.origin.get("data", {}):
        with suppress(ValueError):
            options, fingerprint = stored_options(predictor, changes), predictor.origin["data"].get("fingerprint")
            predictor.training_data = reopen(options, fingerprint, predictor.provenance.splits)
    return predictor.training_data


def with_unseen_as_test(predictor: "Predictor", data: "ImageDataModule") -> "ImageDataModule":
    """For a checkpoint that is apart from its splits.csv, and whose options now give another split.

    Its digests still say which of its own images it was not fitted on. Any other images get a new split.
    """
    seen = predictor.origin.get("seen_images", torch.zeros(0)).numpy()
    digests = data.source.digests.view(np.int64)
    if not (data.options.keep_leaks and len(seen) and np.isin(seen, digests).all()) or data.options.train_size:
        return data.with_options(keep_leaks=False)
    names = np.where(np.isin(digests, seen), "train", "test").astype(object)
    is_fitted = (names == "train") & data.manifest["split"].isin(FITTED).to_numpy()
    names[is_fitted] = data.manifest["split"][is_fitted]
    return data.with_split(names)
