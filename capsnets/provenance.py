"""What a model has been fitted on, and how that data is found again.

A checkpoint gets shared, so it holds only options and digests of pictures. Paths and patient ids stay in the run's
folder, in provenance.json.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from capsnets.formats.atomic import write_atomically
from capsnets.formats.tables import read_table
from datamodules.columns import FITTED
from datamodules.discover.groups.given import rule_of_groups
from datamodules.manifest import Manifest
from datamodules.options import FOLDER_SETTINGS, READING_SETTINGS, TABLE_SETTINGS
from datamodules.sampling import sampling_of
from datamodules.tables import row_table

FILE = "provenance.json"
# A checkpoint keeps enough of the options to read images alike, and to find the same split again.
_STORED_OPTIONS = (
    *(
        "name",
        "skip_unreadable",
        "exclude_classes",
        "train_size",
        "dicom_groups",
        "near_copies",
        "sample",
        "covariates",
        "target",
        "order",
    ),
    *("val_fraction", "test_fraction", "calibration_fraction", "split_seed", "split_as"),
    *READING_SETTINGS,
    *TABLE_SETTINGS,
    *FOLDER_SETTINGS,
)
_SEEN = ["path", "label", "group", "split"]


@dataclass(frozen=True)
class SeenImages:
    """The images of one data set that a model was trained, validated or calibrated on."""

    table: pd.DataFrame  # the manifest's columns `_SEEN`
    manifest: Manifest | None = None  # while it is in memory; the table's index is then its rows

    @classmethod
    def of(cls, table: pd.DataFrame, manifest: Manifest | None = None) -> Self:
        return cls(table.loc[table["split"].isin(FITTED), _SEEN], manifest)

    @classmethod
    def in_manifest(cls, manifest: Manifest) -> Self:
        return cls.of(row_table(manifest), manifest)


@dataclass(frozen=True)
class Provenance:
    place: dict[str, Any] = field(default_factory=dict)  # the training data's `root` and `csv`
    splits: Path | None = None  # the training run's splits.csv
    seen: list[SeenImages] = field(default_factory=list)

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """The place holds from any working folder."""
        root, csv = manifest.options.folder, manifest.options.csv
        is_in_root = csv is None or (root / Path(csv).expanduser()).is_file()
        place = {"root": str(root), "csv": csv and str(csv if is_in_root else Path(csv).expanduser().absolute())}
        return cls(place, None, [SeenImages.in_manifest(manifest)])

    def with_seen(self, *more: SeenImages) -> Self:
        return replace(self, seen=[*self.seen, *more])

    def write(self, folder: Path, origin: Mapping[str, Any]) -> None:
        seen = [images.table.to_dict("list") for images in self.seen]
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


def digests_of(manifest: Manifest, leads: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.unique(manifest.pictures.digests[manifest.rows_of(leads)]).view(np.int64))


def data_origin(manifest: Manifest) -> dict[str, Any]:
    """Returns what a checkpoint keeps of its data: how to read and split it again, and which pictures it used."""
    options = asdict(manifest.options) | asdict(manifest.reader)
    return {
        "data": {name: options[name] for name in _STORED_OPTIONS}
        | sampling_of(manifest)
        | {"fingerprint": manifest.fingerprint},
        "seen_images": digests_of(manifest, manifest.leads_in(*FITTED)),
        "trained_images": digests_of(manifest, manifest.leads_in("train")),
        "group_rule": rule_of_groups(manifest),
    }


def merged_digests(*origins: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What a model has met that comes from all of these. Format 2 does not say which pictures were only held out."""
    known = [origin for origin in origins if "seen_images" in origin]
    keys = ("seen_images", "trained_images") if known else ()
    return {key: torch.cat([origin.get(key, origin["seen_images"]) for origin in known]).unique() for key in keys}
