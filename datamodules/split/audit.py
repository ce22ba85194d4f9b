"""Warnings about what would make a score mislead: leaks across a split, and classes that a split lacks."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from datamodules.options import DataOptions
from datamodules.remarks import some
from datamodules.source import CALIBRATION, EXCLUDED, SPLIT_NAMES, TEST, TRAIN, VAL, Source


def conflicts(keys: np.ndarray, values: np.ndarray, rows: np.ndarray) -> list[tuple[int, int]]:
    """For each key that has more than one value among `rows`, a pair of rows that show it."""
    first: dict[int, int] = {}
    found: dict[int, tuple[int, int]] = {}
    for row, key in zip(rows.tolist(), keys[rows].tolist(), strict=True):
        if values[first.setdefault(key, row)] != values[row]:
            found.setdefault(key, (first[key], row))
    return list(found.values())


def crossing_rows(copies: np.ndarray, units: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """For each image, why a given split may not use it, or ''. An earlier part keeps a patient that two parts share."""
    reasons = np.full(len(parts), "", object)
    order = TRAIN, VAL, CALIBRATION, TEST
    for ties, what in (units, "its patient"), (copies, "a copy of it"):
        for place, earlier in reversed(list(enumerate(order))):
            crosses = np.isin(parts, order[place + 1 :]) & np.isin(ties, ties[parts == earlier])
            reasons[crosses] = f"{what} is in the {SPLIT_NAMES[earlier]} split"
    return reasons


def describe_leaks(reasons: np.ndarray) -> str:
    counts = ", ".join(f"{count:,} because {reason}" for reason, count in Counter(filter(None, reasons)).items())
    return f"Images were excluded as leaks, and are in no score: {counts}. splits.csv lists them."


def audit_ties(source: Source, copies: np.ndarray, units: np.ndarray, parts: np.ndarray) -> None:
    distinct = len(np.unique(source.digests))
    exact = len(copies) - distinct
    near = distinct - len(np.unique(copies))
    if exact or near:
        source.remarks.note(f"Copies of other images: {exact:,} exact" + (f", {near:,} near." if near else "."))
    used = np.flatnonzero(parts < EXCLUDED)
    identical = conflicts(source.digests, source.labels, used)
    reported = set(copies[[row for row, _ in identical]].tolist())
    alike = [pair for pair in conflicts(copies, source.labels, used) if copies[pair[0]] not in reported]
    for pairs, problem in (
        (identical, "identical images have different labels"),
        (alike, "near copies have different labels"),
        (conflicts(units, parts, used), "groups or copies cross the stored split, which flatters test scores"),
    ):
        if pairs:
            examples = [f"{source.name_of(first)} and {source.name_of(second)}" for first, second in pairs]
            source.remarks.warn(f"In {len(pairs):,} case{'s' * (len(pairs) > 1)}, {problem}.", examples)


def audit_classes(source: Source, parts: np.ndarray, labels: Collection[int]) -> None:
    for part, harm in (
        (VAL, "the checkpoint is chosen without them"),
        (CALIBRATION, "prediction sets may not cover them"),
        (TEST, "the scores say nothing of them"),
    ):
        lacking = sorted(set(labels) - set(source.labels[parts == part].tolist()))
        if lacking and (part != TEST or TEST in parts):
            names = some(source.classes[label] for label in lacking)
            source.remarks.warn(f"The {SPLIT_NAMES[part]} split has no images of {names}, so {harm}.")


def audit_findings(source: Source, parts: np.ndarray) -> None:
    assert source.marks is not None
    for used, harm in ([TRAIN], "cannot be learned"), ([VAL, CALIBRATION], "cannot be calibrated"):
        marks = source.marks[np.isin(parts, used)]
        if lacking := [name for name, own in zip(source.findings, marks.T, strict=True) if not {0, 1} <= set(own)]:
            what = f"The {SPLIT_NAMES[used[0]]} split lacks positive or negative images of {some(lacking)}"
            source.remarks.warn(f"{what}, so these findings {harm}.")


def audit_shares(source: Source, options: DataOptions) -> None:
    """Sweeps pass one share to many sets, so this is no refusal."""
    given = set() if source.splits is None else set(np.unique(source.splits).tolist())
    default = DataOptions()
    for part in TEST, VAL, CALIBRATION:
        name = f"{SPLIT_NAMES[part]}_fraction"
        if given & {part, CALIBRATION} and getattr(options, name) != getattr(default, name):
            source.remarks.note(f"The set comes with its {SPLIT_NAMES[part]} images, so data.{name} has no effect.")
