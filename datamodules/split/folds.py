"""Cross-validation: each fold is a whole split, in which no group or copy crosses a border."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.columns import CALIBRATION, SPLIT_NAMES, TRAIN, VAL
from datamodules.labels import label_keys
from datamodules.manifest import Manifest
from datamodules.split.checks import require_fair
from datamodules.split.coverage import with_every_class
from datamodules.split.parts import allocate, divide, require_learnable
from datamodules.tables import row_table, splits_table


class Fold(NamedTuple):
    name: str  # its number, or the value that it leaves out
    repeat: int
    split: np.ndarray  # for each image of the set: train, val, calibration, test or unused


def _included(manifest: Manifest) -> np.ndarray:
    """Returns the samples of the classes in use, in an order that does not depend on the files' names."""
    leads = manifest.leads[np.lexsort([manifest.strata[manifest.leads], manifest.sample_digests[manifest.leads]])]
    return leads[np.isin(manifest.strata[leads], manifest.labels.strata_in_use(manifest.classes))]


def split_around(manifest: Manifest, test: np.ndarray, what: str, repairs: bool = True) -> np.ndarray:
    """Validation and calibration images come from the rows that are neither in `test` nor tied to one that is."""
    options, strata = manifest.options, manifest.strata
    rows = _included(manifest)
    rows = rows[~np.isin(manifest.units[rows], manifest.units[test])]
    ranks = np.zeros(len(manifest), int)
    ranks[rows] = np.random.default_rng(options.split_seed).permutation(len(rows))

    def held_out(pool: np.ndarray, share: float) -> np.ndarray:
        return pool[divide(strata[pool], manifest.units[pool], ranks[pool], [share]) == 1] if len(pool) else pool

    split = np.full(len(manifest), "unused", object)
    split[rows] = "train"
    split[held := held_out(rows, options.val_fraction or manifest.val_fraction)] = "val"
    split[held_out(held, options.calibration_fraction)] = "calibration"
    required = manifest.labels.required_strata(manifest.classes)
    if repairs:
        rows = rows[np.argsort(ranks[rows])]
        parts, donors = pd.Index(SPLIT_NAMES).get_indexer(split[rows]), [CALIBRATION, TRAIN, VAL]
        parts = with_every_class(parts, strata[rows], manifest.units[rows], required, [TRAIN, VAL], donors)
        split[rows] = np.array(SPLIT_NAMES, object)[parts]
    split[test] = "test"
    split = split[manifest.lead_of_row]
    if lacking := set(required) - set(strata[split == "train"].tolist()):
        raise ValueError(
            f"In {what}, no image of the class {manifest.labels.names[min(lacking)]!r} is left to train on. "
            "Add images of it from other groups, or leave it out with data.exclude_classes."
        )
    if "val" not in split:
        raise ValueError(f"In {what}, no group is left for validation. Raise data.val_fraction, or add images.")
    return split


def stratified_folds(manifest: Manifest, count: int, repeats: int = 1, repairs: bool = True) -> Iterator[Fold]:
    """Each image is tested once in each repeat."""
    rows = _included(manifest)
    labels, units = manifest.labels.fold_strata(rows), manifest.units[rows]
    most = min(len(np.unique(units)), np.bincount(labels).max())
    if most < count:
        raise ValueError(f"These images and their groups allow only {most} folds. Lower study.folds.")
    wanted = np.zeros((count, labels.max() + 1), int)
    np.add.at(wanted, (np.arange(len(rows)) % count, np.sort(labels)), 1)  # dealt in turn, like cards
    for repeat in range(1, repeats + 1):
        random = np.random.default_rng([manifest.options.split_seed, repeat])
        folds = allocate(labels, units, random.permutation(len(rows)), wanted, int(random.integers(1, 2**32)))
        if len(np.unique(folds)) < count:
            raise ValueError(f"The groups are too few or too unequal for {count} folds. Lower study.folds.")
        for fold in range(count):
            yield Fold(str(fold + 1), repeat, split_around(manifest, rows[folds == fold], f"fold {fold + 1}", repairs))


def column_of(manifest: Manifest, name: str) -> np.ndarray:
    table = row_table(manifest)
    titles = {title.casefold(): title for title in table} | {title: title for title in table}
    if (title := titles.get(name) or titles.get(name.casefold())) is None:
        raise ValueError(f"There is no column {name!r} to leave out. Choose from {', '.join(table)}.")
    return table[title].to_numpy()


def leave_one_out_folds(manifest: Manifest, column: str, repairs: bool = True) -> Iterator[Fold]:
    """A fold for each value of the manifest's `column`. A patient of two sites is trained on in neither's fold."""
    rows = _included(manifest)
    values = column_of(manifest, column)[rows]
    if blank := int((values == "").sum()):
        raise ValueError(f"{blank:,} images have no {column}, so they belong to no fold. Fill that column in.")
    if len(names := sorted(set(values))) < 2:
        raise ValueError(f"All images have the {column} {names[0]!r}. Leave out another column, or use study.folds.")
    for name in names:
        yield Fold(name, 1, split_around(manifest, rows[values == name], f"the fold that leaves out {name!r}", repairs))


@dataclass(frozen=True)
class FoldPlan:
    manifest: Manifest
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
        keys = self.manifest.sample_digests + label_keys(self.manifest.labels.values)
        digest = hashlib.sha256()
        for split in *(fold.split for fold in self.folds), self.final:
            for part in "train", "val", "calibration", "test":
                digest.update(np.sort(keys[split == part]).tobytes() + b"|")
        return digest.hexdigest()[:16]

    def table(self, split: np.ndarray) -> pd.DataFrame:
        """Returns a splits.csv, to be given as `data.csv`."""
        return splits_table(replace(self.manifest, parts=pd.Index(SPLIT_NAMES).get_indexer(split), reasons=None))

    def count(self, split: np.ndarray, part: str) -> int:
        """Counts samples, and not files."""
        return int((split[self.manifest.leads] == part).sum())


def plan_folds(
    manifest: Manifest, count: int, repeats: int = 1, leave_out: str | None = None, repairs: bool = True
) -> FoldPlan:
    """Without `repairs`, the input is not checked, and a fold may lack a class in validation."""
    if count < 2 or repeats < 1:
        raise ValueError(f"A study needs at least 2 folds and 1 repeat, not {count} and {repeats}.")
    require_learnable(manifest)
    if repairs:
        require_fair(manifest)
    if leave_out is None:
        folds = list(stratified_folds(manifest, count, repeats, repairs))
    else:
        folds = list(leave_one_out_folds(manifest, leave_out, repairs))
    final = split_around(manifest, np.zeros(0, int), "the data set as a whole", repairs)
    return FoldPlan(manifest, folds, final, leave_out)
