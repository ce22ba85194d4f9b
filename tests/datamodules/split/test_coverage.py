"""No class is left out of validation where another split would have it there."""

import itertools
from dataclasses import replace

import numpy as np

from datamodules import DataOptions, Source
from datamodules.columns import TEST, TRAIN, VAL
from datamodules.earlier.splits import folds_as_stored, split_as_stored
from datamodules.split.copies import with_copies
from datamodules.split.coverage import with_every_class
from datamodules.split.folds import plan_folds


def patients_of(seed, **options):
    """One class is rare, the patients are unequal, and a few have images of two classes."""
    rng = np.random.default_rng(seed)
    classes = [0] * 16 + [1] * 10 + [2] * 5
    rows = [(p, 0 if i and rng.random() < 0.1 else c) for p, c in enumerate(classes) for i in range(rng.integers(1, 9))]
    source = Source(
        images=np.zeros((len(rows), 1, 8, 8), np.uint8),
        digests=rng.integers(2**63, size=len(rows)).astype(np.uint64),
        labels=np.array([label for _, label in rows]),
        classes=["a", "b", "c"],
        groups=[f"p{patient}" for patient, _ in rows],
    )
    return with_copies(source.as_manifest(DataOptions(near_copies=False, split_seed=seed, **options)))


def has_every_class(manifest, is_in_part):
    return set(manifest.strata[is_in_part]) == {0, 1, 2}


def test_a_split_is_repaired_only_where_it_lacks_a_class():
    repaired = 0
    for seed in range(60):
        manifest = patients_of(seed)
        parts = split_as_stored(manifest).parts
        assert all(has_every_class(manifest, parts == part) for part in (TRAIN, VAL, TEST))
        assert len(set(zip(manifest.units, parts, strict=True))) == len(set(manifest.units))
        try:
            stored = split_as_stored(replace(manifest, options=replace(manifest.options, split_as=5))).parts
        except ValueError:
            continue
        assert has_every_class(manifest, stored == VAL) == np.array_equal(stored, parts)
        repaired += not np.array_equal(stored, parts)
    assert repaired > 3


def test_every_fold_validates_on_every_class():
    for seed in range(20):
        manifest = patients_of(seed, val_fraction=0.35)
        for fold in plan_folds(manifest, 3).folds:
            if len(set(manifest.units[(manifest.strata == 2) & (fold.split != "test")])) > 1:
                assert all(has_every_class(manifest, fold.split == part) for part in ("train", "val"))


def test_a_stored_study_keeps_folds_that_lack_a_class():
    plans = (folds_as_stored(patients_of(seed, val_fraction=0.35, split_as=5), 3) for seed in range(3))
    assert any(not has_every_class(plan.manifest, fold.split == "val") for plan in plans for fold in plan.folds)


def test_the_repair_succeeds_whenever_any_split_would():
    rng, possible = np.random.default_rng(0), 0
    for _ in range(150):
        has = rng.random((6, 3)) < 0.55
        units, labels = np.nonzero(has)
        splits = np.array(list(itertools.product(range(3), repeat=6)))
        if has.any(1).all() and np.all([(splits == part) @ has for part in range(3)], axis=(0, 2)).any():
            parts = with_every_class(rng.integers(3, size=6)[units], labels, units, range(3), [0, 1, 2], [0, 1, 2])
            assert len(set(zip(parts, labels, strict=True))) == 9
            possible += 1
    assert possible > 20
