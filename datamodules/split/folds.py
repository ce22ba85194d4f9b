"""Cross-validation: each fold is a whole split, in which no group or copy crosses a border."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.load.module import ImageDataModule
from datamodules.manifest import with_splits
from datamodules.options import DataOptions
from datamodules.read.files import natural_order
from datamodules.source import SPLIT_NAMES, Source
from datamodules.split.parts import allocate, divide, label_keys


class Fold(NamedTuple):
    name: str  # its number, or the value that it leaves out
    repeat: int
    split: np.ndarray  # for each image of the set: train, val, calibration, test or unused


def _included(data: ImageDataModule) -> np.ndarray:
    """The samples of the classes in use, in an order that does not depend on the files' names."""
    labels, leads = data.source.labels, data.samples.leads
    order = leads[np.lexsort([labels[leads], data.samples.digests[leads]])]
    return order[np.isin(labels[order], data.kept_labels)]


def split_around(data: ImageDataModule, test: np.ndarray, what: str) -> np.ndarray:
    """Validation and calibration images come from the rows that are neither in `test` nor tied to one that is."""
    source = data.source
    options = data.options
    rows = _included(data)
    rows = rows[~np.isin(data.units[rows], data.units[test])]
    ranks = np.zeros(len(source.labels), int)
    ranks[rows] = np.random.default_rng(options.split_seed).permutation(len(rows))

    def held_out(pool: np.ndarray, share: float) -> np.ndarray:
        return pool[divide(source.labels[pool], data.units[pool], ranks[pool], [share]) == 1] if len(pool) else pool

    split = np.full(len(source.labels), "unused", object)
    split[rows] = "train"
    split[held := held_out(rows, options.val_fraction or source.val_fraction)] = "val"
    split[held_out(held, options.calibration_fraction)] = "calibration"
    split[test] = "test"
    split = split[data.samples.lead]
    lacking = set(data.classes) - {source.classes[label] for label in source.labels[split == "train"]}
    if lacking and not data.has_findings:
        raise ValueError(
            f"In {what}, no image of the class {min(lacking)!r} is left to train on. Add images of it from other "
            "groups, or leave it out with data.exclude_classes."
        )
    if not {"val", "calibration"} <= set(split):
        raise ValueError(
            f"In {what}, too few groups are left for both validation and calibration. Raise data.val_fraction, or "
            "add images."
        )
    return split


def _strata(source: Source, rows: np.ndarray) -> np.ndarray:
    """Findings are stratified by the rarest one, and within that by the next."""
    labels = source.labels[rows]
    if source.marks is None:
        return labels
    others = np.where(np.arange(len(source.findings)) == labels[:, None], 0, source.marks[rows])
    second = source.with_findings(source.findings, others).labels
    return np.unique(np.stack([labels, second]), axis=1, return_inverse=True)[1].ravel()


def stratified_folds(data: ImageDataModule, count: int, repeats: int = 1) -> Iterator[Fold]:
    """Each image is tested once in each repeat."""
    rows = _included(data)
    labels, units = _strata(data.source, rows), data.units[rows]
    most = min(len(np.unique(units)), np.bincount(labels).max())
    if most < count:
        raise ValueError(f"These images and their groups allow only {most} folds. Lower study.folds.")
    wanted = np.zeros((count, labels.max() + 1), int)
    np.add.at(wanted, (np.arange(len(rows)) % count, np.sort(labels)), 1)  # dealt in turn, like cards
    for repeat in range(1, repeats + 1):
        random = np.random.default_rng([data.options.split_seed, repeat])
        folds = allocate(labels, units, random.permutation(len(rows)), wanted, int(random.integers(1, 2**32)))
        if len(np.unique(folds)) < count:
            raise ValueError(f"The groups are too few or too unequal for {count} folds. Lower study.folds.")
        for fold in range(count):
            yield Fold(str(fold + 1), repeat, split_around(data, rows[folds == fold], f"fold {fold + 1}"))


def _column(data: ImageDataModule, name: str) -> np.ndarray:
    titles = {title.casefold(): title for title in data.listing} | {title: title for title in data.listing}
    if (title := titles.get(name) or titles.get(name.casefold())) is None:
        raise ValueError(f"There is no column {name!r} to leave out. Choose from {', '.join(data.listing)}.")
    return data.listing[title].to_numpy()


def leave_one_out_folds(data: ImageDataModule, column: str) -> Iterator[Fold]:
    """A fold for each value of the manifest's `column`. A patient of two sites is trained on in neither's fold."""
    rows = _included(data)
    values = _column(data, column)[rows]
    if blank := int((values == "").sum()):
        raise ValueError(f"{blank:,} images have no {column}, so they belong to no fold. Fill that column in.")
    if len(names := sorted(set(values))) < 2:
        raise ValueError(f"All images have the {column} {names[0]!r}. Leave out another column, or use study.folds.")
    for name in names:
        yield Fold(name, 1, split_around(data, rows[values == name], f"the fold that leaves out {name!r}"))


@dataclass(frozen=True)
class FoldPlan:
    data: ImageDataModule
    folds: list[Fold]
    final: np.ndarray  # the split of the model that is trained last, with no test images
    leave_out: str | None = None

    @property
    def repeats(self) -> int:
        return self.folds[-1].repeat

    @property
    def file_names(self) -> list[str]:
        if self.repeats == 1:
            return [f"fold{number}" for number in range(1, len(self.folds) + 1)]
        return [f"repeat{fold.repeat}-fold{fold.name}" for fold in self.folds]

    @property
    def fingerprint(self) -> str:
        source = self.data.source
        keys = self.data.samples.digests + label_keys(source.labels if source.marks is None else source.marks)
        digest = hashlib.sha256()
        for split in *(fold.split for fold in self.folds), self.final:
            for part in "train", "val", "calibration", "test":
                digest.update(np.sort(keys[split == part]).tobytes() + b"|")
        return digest.hexdigest()[:16]

    def table(self, split: np.ndarray) -> pd.DataFrame:
        """A manifest, to be given as `data.csv`."""
        return self.data.by_file(with_splits(self.data.listing, split))

    def count(self, split: np.ndarray, part: str) -> int:
        """Of samples."""
        return int((split[self.data.samples.leads] == part).sum())


def plan_folds(data: ImageDataModule, count: int, repeats: int = 1, leave_out: str | None = None) -> FoldPlan:
    if count < 2 or repeats < 1:
        raise ValueError(f"A study needs at least 2 folds and 1 repeat, not {count} and {repeats}.")
    folds = stratified_folds(data, count, repeats) if leave_out is None else leave_one_out_folds(data, leave_out)
    return FoldPlan(data, list(folds), split_around(data, np.zeros(0, int), "the data set as a whole"), leave_out)


def read_folds(options: DataOptions, study: Path, leave_out: str | None) -> FoldPlan:
    """The plan that a study's folder stores."""
    data = ImageDataModule(options.with_splits_file(study / "splits.csv"))
    with suppress(ValueError):  # that table lists only the images that were used
        data.source.remarks.left_out = ImageDataModule(options).source.remarks.left_out

    def split_in(file: Path) -> np.ndarray:
        return np.array(SPLIT_NAMES, object)[data.with_options(csv=file).source.splits]

    folds = []
    for file in sorted((study / "folds").glob("*.csv"), key=lambda file: natural_order(file.name)):
        *repeat, number = re.findall(r"\d+", file.stem)
        split = split_in(file)
        name = _column(data, leave_out)[split == "test"][0] if leave_out else number
        folds.append(Fold(name, int(repeat[0]) if repeat else 1, split))
    return FoldPlan(data, folds, split_in(study / "splits.csv"), leave_out)
