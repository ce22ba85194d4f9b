"""Warnings about what would make a score mislead: leaks across a split, and classes that a split lacks."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.columns import CALIBRATION, EXCLUDED, SPLIT_NAMES, TEST, TRAIN, VAL
from datamodules.manifest import Manifest
from datamodules.options import DataOptions


def conflicts(keys: np.ndarray, values: np.ndarray, rows: np.ndarray) -> list[tuple[int, int]]:
    """For each key that has more than one value among `rows`, a pair of rows that show it."""
    first: dict[int, int] = {}
    found: dict[int, tuple[int, int]] = {}
    for row, key in zip(rows.tolist(), keys[rows].tolist(), strict=True):
        if values[first.setdefault(key, row)] != values[row]:
            found.setdefault(key, (first[key], row))
    return list(found.values())


def crossing_rows(manifest: Manifest, parts: np.ndarray) -> np.ndarray:
    """For each image, why a given split may not use it, or ''. An earlier part keeps a patient that two parts share."""
    reasons = np.full(len(parts), "", object)
    assert manifest.copies is not None
    order = TRAIN, VAL, CALIBRATION, TEST
    for ties, what in (manifest.units, "its patient"), (manifest.copies, "a copy of it"):
        for place, earlier in reversed(list(enumerate(order))):
            crosses = np.isin(parts, order[place + 1 :]) & np.isin(ties, ties[parts == earlier])
            reasons[crosses] = f"{what} is in the {SPLIT_NAMES[earlier]} split"
    return reasons


def describe_leaks(reasons: np.ndarray) -> str:
    counts = ", ".join(f"{count:,} because {reason}" for reason, count in Counter(filter(None, reasons)).items())
    return f"Images were excluded as leaks, and are in no score: {counts}. splits.csv lists them."


def _audit_ties(manifest: Manifest, parts: np.ndarray) -> None:
    copies, units = manifest.copies, manifest.units
    assert copies is not None
    distinct = len(np.unique(manifest.pictures.digests))
    exact = len(copies) - distinct
    near = distinct - len(np.unique(copies))
    if exact or near:
        manifest.remarks.note(f"Copies of other images: {exact:,} exact" + (f", {near:,} near." if near else "."))
    used = np.flatnonzero(parts < EXCLUDED)
    identical = conflicts(manifest.pictures.digests, manifest.strata, used)
    reported = set(copies[[row for row, _ in identical]].tolist())
    alike = [pair for pair in conflicts(copies, manifest.strata, used) if copies[pair[0]] not in reported]
    for pairs, problem in (
        (identical, "identical images have different labels"),
        (alike, "near copies have different labels"),
        (conflicts(units, parts, used), "groups or copies cross the stored split, which flatters test scores"),
    ):
        if pairs:
            first, second = (Path(*Path(manifest.name_of(row)).parts[-2:]) for row in pairs[0])
            examples = [f"{first} and {second}{' are one. task=inspect shows more.' * (len(pairs) > 1)}"]
            manifest.remarks.warn(f"In {len(pairs):,} case{'s' * (len(pairs) > 1)}, {problem}.", examples)


def _audit_shares(manifest: Manifest) -> None:
    """Sweeps pass one share to many sets, so this is no refusal."""
    given = set() if manifest.given_parts is None else set(np.unique(manifest.given_parts).tolist())
    options, default = manifest.options, DataOptions()
    for part in TEST, VAL, CALIBRATION:
        name = f"{SPLIT_NAMES[part]}_fraction"
        if given & {part, CALIBRATION} and getattr(options, name) != getattr(default, name):
            manifest.remarks.note(f"The set comes with its {SPLIT_NAMES[part]} images, so data.{name} has no effect.")


def audited(manifest: Manifest) -> Manifest:
    """Refuses a split that cannot be used, and adds a warning for whatever would make its scores mislead."""
    options, parts = manifest.options, manifest.parts
    assert parts is not None
    manifest = replace(manifest, remarks=manifest.remarks.copy())
    if manifest.reasons is not None and manifest.is_leak.any():
        manifest.remarks.warn(describe_leaks(manifest.reasons))
    for part in [VAL] if manifest.has_complete_split or not options.test_fraction else [VAL, TEST]:
        if part not in parts:
            name = SPLIT_NAMES[part]
            raise ValueError(f"No {name} image is left. Add {name} images, or shorten data.exclude_classes.")
    if not manifest.public or options.near_copies:
        _audit_ties(manifest, parts)
    for warning in manifest.labels.gaps(parts, manifest.classes):
        manifest.remarks.warn(warning)
    _audit_shares(manifest)
    return manifest
