"""The labels of a manifest's rows: one class, grade or number each, or a mark for each finding."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from datamodules.columns import EXCLUDED, MARK, NO_FINDING, SPLIT_NAMES, TEST, TRAIN, VAL
from datamodules.options import DataOptions
from datamodules.remarks import some

QUANTITY = "quantity"  # In a manifest's table, this column says what a number is of.
_RANGES = 5  # of a number, in a split and in reports
_RANGES_IN_FOLDS = 20
_FEWEST_IN_A_RANGE = 10
_ROWS_IN_A_FINE_RANGE = 100


def shared_label(labels: Collection[str], sample: str, options: DataOptions) -> str:
    """Returns the one label of a sample's files."""
    if len(labels) > 1 and options.finding is None:
        raise ValueError(
            f"{sample} has files with different labels: {some(sorted(labels))}. Give them one label, or choose another "
            "data.sample. With a table, data.finding=NAME makes a sample positive if any of its files is."
        )
    return max(labels)  # A finding's `present` comes after its `absent`.


def shared_marks(marks: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    """A finding is present if any file has it, and absent only if all are known to lack it."""
    marks = np.asarray(marks, np.int8)
    return np.where(marks.max(0) > 0, 1, marks.min(0))


def label_keys(values: np.ndarray) -> np.ndarray:
    """Returns one uint64 for each row's label, for a fingerprint."""
    if values.dtype.kind == "f":
        return values.astype(np.float64).view(np.uint64)
    if values.ndim == 1:
        return values.astype(np.uint64)
    return (values + 1).astype(np.uint64) @ np.uint64(3) ** np.arange(values.shape[1], dtype=np.uint64)


@dataclass(frozen=True, eq=False)
class Labels:
    """Each row has one class. `values` are places in `names`."""

    names: Sequence[str]
    values: np.ndarray
    noun: ClassVar[str] = "class"
    kind: ClassVar[str] = "classes"  # It names the target that is trained on such labels by default.
    form: ClassVar[str] = "classes"  # A target can be trained on any labels of its form.

    @classmethod
    def blank(cls, count: int) -> Self:
        return cls([""], np.zeros(count, int))

    @property
    def strata(self) -> np.ndarray:
        """A split spreads each stratum evenly over its parts."""
        return self.values

    @property
    def stratum_names(self) -> Sequence[str]:
        return self.names

    def fold_strata(self, rows: np.ndarray) -> np.ndarray:
        return self.values[rows]

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> Self:
        return replace(self, values=self.values[rows])

    def texts(self) -> list[str]:
        return list(np.array(self.names, object)[self.values])

    def columns(self) -> dict[str, list[str]]:
        return {"label": self.texts()}

    def shared(self, rows: np.ndarray, sample: str, options: DataOptions) -> np.ndarray | int:
        """Returns the value of the sample that these rows form."""
        return list(self.names).index(shared_label({self.names[value] for value in self.values[rows]}, sample, options))

    def in_use(self, options: DataOptions, given_parts: np.ndarray | None) -> list[str]:
        """Returns the names that a model learns. A run's splits.csv may set whole classes aside."""
        is_aside = np.zeros(len(self.values), bool) if given_parts is None else given_parts >= EXCLUDED
        aside = {self.names[value] for value in np.setdiff1d(self.values[is_aside], self.values[~is_aside])}
        return [name for name in self.names if name not in aside and name not in options.exclude_classes]

    def require_learnable(self, options: DataOptions, in_use: Sequence[str]) -> None:
        for name in set(options.exclude_classes) - set(self.names):
            raise ValueError(f"data.exclude_classes names {name!r}, but the classes are {', '.join(self.names)}.")
        if len(in_use) < 2:
            raise ValueError(
                f"A classifier needs at least two classes, and there is only one class or none: {in_use}. "
                "Set data.root to the folder that holds a folder for each class, or name a table with data.csv."
            )

    def strata_in_use(self, in_use: Collection[str]) -> list[int]:
        return [stratum for stratum, name in enumerate(self.names) if name in in_use]

    def required_strata(self, in_use: Collection[str]) -> list[int]:
        """Returns the strata that every part of a split must have."""
        return self.strata_in_use(in_use)

    def numbered(self, names: Sequence[str]) -> np.ndarray:
        """Returns the values as a model with these names numbers them. A class that it lacks is -1."""
        return pd.Index(names).get_indexer(self.names)[self.values]

    def renamed(self, new_names: Mapping[str, str], model_names: Sequence[str]) -> "Labels":
        """Returns another site's labels under a model's names. Several of them may get one name."""
        values, names = pd.factorize(np.array([new_names.get(name, name) for name in self.names], object))
        return Labels(list(names), values[self.values])

    def in_order(self, order: Sequence[str]) -> "Labels":
        """Returns the labels as grades, which a model numbers in this order."""
        return GradeLabels(self.names, self.values, order)

    def labelled_names(self, rows: np.ndarray) -> list[str]:
        return [self.names[value] for value in pd.unique(self.values[rows])]

    def members(self, name: str) -> np.ndarray:
        """Returns for each row whether it has this class or finding."""
        return (np.array(self.names, object) == name)[self.values]

    def counts(self, rows: np.ndarray) -> dict[str, int]:
        return {name: int(self.members(name)[rows].sum()) for name in self.names}

    def gaps(self, parts: np.ndarray, in_use: Collection[str]) -> Iterator[str]:
        """Yields a warning for each part of a split that lacks some of the labels."""
        for part, harm in (VAL, "the checkpoint is chosen without them"), (TEST, "the scores say nothing of them"):
            lacking = [name for name, count in self.counts(parts == part).items() if name in in_use and not count]
            if lacking and part in parts:
                yield f"The {SPLIT_NAMES[part]} split has no images of {some(lacking)}, so {harm}."


@dataclass(frozen=True, eq=False)
class GradeLabels(Labels):
    """The classes have an order. It numbers them for a model, and leaves the split as it is."""

    order: Sequence[str] = ()  # from the lowest grade to the highest

    noun, kind = "grade", "grades"

    def in_use(self, options: DataOptions, given_parts: np.ndarray | None) -> list[str]:
        used = super().in_use(options, given_parts)
        return [name for name in self.order if name in used] + [name for name in used if name not in self.order]


def number_text(number: float) -> str:
    """Returns the shortest text that gives the same number again."""
    return np.format_float_positional(number, trim="-")


def _edges(values: np.ndarray, most: int) -> np.ndarray:
    """Returns the limits of ranges that have about as many rows each. None of the ranges is empty."""
    count = np.clip(len(values) // _FEWEST_IN_A_RANGE, 1, most)
    if count == 1:
        return values[:0]
    edges = np.quantile(values, np.arange(1, count) / count, method="higher")
    # Rounded limits read better, and do not name one patient's value.
    digits = 1 - int(np.floor(np.log10(np.ptp(edges) or np.ptp(values) or 1)))
    edges = np.unique(edges.round(digits) + 0.0)
    return edges[np.unique(np.searchsorted(edges, values, "right"))[1:] - 1]


@dataclass(frozen=True, eq=False)
class NumberLabels(Labels):
    """Each row has a number. `names` are ranges of it, which stratify a split and are counted in reports."""

    title: str = "value"

    noun, kind, form = "range", "number", "number"

    def __post_init__(self) -> None:
        edges = list(map(number_text, _edges(self.values, _RANGES)))
        between = [f"{low} to under {high}" for low, high in itertools.pairwise(edges)]
        names = [f"under {edges[0]}", *between, f"{edges[-1]} and over"] if edges else ["any value"]
        object.__setattr__(self, "names", names)

    @cached_property
    def strata(self) -> np.ndarray:
        return np.searchsorted(_edges(self.values, _RANGES), self.values, "right")

    def fold_strata(self, rows: np.ndarray) -> np.ndarray:
        """Finer ranges need more rows each, or their remainders would make the folds unequal."""
        count = int(np.clip(len(rows) // _ROWS_IN_A_FINE_RANGE, _RANGES, _RANGES_IN_FOLDS))
        return np.searchsorted(_edges(self.values[rows], count), self.values[rows], "right")

    def texts(self) -> list[str]:
        return list(map(number_text, self.values))

    def columns(self) -> dict[str, list[str]]:
        return super().columns() | {QUANTITY: [self.title] * len(self.values)}

    def shared(self, rows: np.ndarray, sample: str, options: DataOptions) -> np.ndarray:
        shared_label(set(self.take(rows).texts()), sample, options)
        return np.asarray(self.values[rows])

    def in_use(self, options: DataOptions, given_parts: np.ndarray | None) -> list[str]:
        return list(self.names)

    def require_learnable(self, options: DataOptions, in_use: Sequence[str]) -> None:
        reason = f"{self.title!r} is a number. If each value is a class, pass data.target=classes."
        options.refuse(["exclude_classes", "class_weighting"], reason)
        if not np.ptp(self.values):
            raise ValueError(f"{self.title!r} is the same for all images. Name another column with data.columns.label.")

    def required_strata(self, in_use: Collection[str]) -> list[int]:
        return []

    def numbered(self, names: Sequence[str]) -> np.ndarray:
        return self.values

    def renamed(self, new_names: Mapping[str, str], model_names: Sequence[str]) -> Self:
        return replace(self, title=model_names[0])

    def in_order(self, order: Sequence[str]) -> Labels:
        return self

    def labelled_names(self, rows: np.ndarray) -> list[str]:
        return []

    def members(self, name: str) -> np.ndarray:
        return np.asarray(self.strata == list(self.names).index(name))


class FindingLabels(Labels):
    """Each row has a mark for each finding: 1 for present, 0 for absent, or -1 for no label."""

    noun, kind, form = "finding", "findings", "findings"

    @cached_property
    def strata(self) -> np.ndarray:
        """A row's stratum is its rarest finding, which spreads every finding over the parts of a split."""
        is_present = self.values > 0
        counts = np.where(is_present, is_present.sum(0), len(self.values) + 1)
        return np.where(is_present.any(1), counts.argmin(1), len(self.names))

    @property
    def stratum_names(self) -> Sequence[str]:
        return [*self.names, NO_FINDING]

    def fold_strata(self, rows: np.ndarray) -> np.ndarray:
        """Folds are stratified by the rarest finding, and within that by the next."""
        rarest = self.strata[rows]
        others = replace(self, values=np.where(np.arange(len(self.names)) == rarest[:, None], 0, self.values[rows]))
        return np.unique(np.stack([rarest, others.strata]), axis=1, return_inverse=True)[1].ravel()

    def texts(self) -> list[str]:
        names = np.array(self.names, object)
        return ["|".join(names[is_present]) or NO_FINDING for is_present in self.values > 0]

    def columns(self) -> dict[str, list[str]]:
        cells = np.array(["0", "1", ""], object)[self.values]
        return super().columns() | {MARK + name: list(column) for name, column in zip(self.names, cells.T, strict=True)}

    def shared(self, rows: np.ndarray, sample: str, options: DataOptions) -> np.ndarray:
        return shared_marks(self.values[rows])

    def in_use(self, options: DataOptions, given_parts: np.ndarray | None) -> list[str]:
        return list(self.names)

    def require_learnable(self, options: DataOptions, in_use: Sequence[str]) -> None:
        options.refuse(["exclude_classes"], "the data set has findings. Choose them with data.findings.")

    def strata_in_use(self, in_use: Collection[str]) -> list[int]:
        return list(range(len(self.stratum_names)))

    def required_strata(self, in_use: Collection[str]) -> list[int]:
        """A rare finding is named in a warning, and stops nothing."""
        return []

    def numbered(self, names: Sequence[str]) -> np.ndarray:
        return self.values

    def renamed(self, new_names: Mapping[str, str], model_names: Sequence[str]) -> Self:
        sources = [[at for at, name in enumerate(self.names) if new_names[name] == wanted] for wanted in model_names]
        unknown = np.full(len(self.values), -1)
        marks = [shared_marks(self.values[:, columns].T) if columns else unknown for columns in sources]
        return replace(self, names=list(model_names), values=np.stack(marks, 1))

    def in_order(self, order: Sequence[str]) -> Labels:
        return self

    def labelled_names(self, rows: np.ndarray) -> list[str]:
        return list(self.names)

    def members(self, name: str) -> np.ndarray:
        return self.values[:, list(self.names).index(name)] > 0

    def gaps(self, parts: np.ndarray, in_use: Collection[str]) -> Iterator[str]:
        columns = self.values[parts == TRAIN].T
        if lacking := [name for name, marks in zip(self.names, columns, strict=True) if not {0, 1} <= set(marks)]:
            problem = f"The train split lacks positive or negative images of {some(lacking)}"
            yield f"{problem}, so these findings cannot be learned."
