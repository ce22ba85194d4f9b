"""Resamples of a predictions table. One draws patients with replacement, and so is a weight for each row."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from capsnets.evaluation.metrics import Replicates, Scorer
from capsnets.evaluation.table import classes_of, labels_of, probabilities_of, set_members

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 4_000_000


def scorer_of(table: pd.DataFrame, ranks: Sequence[int] | None = None) -> Scorer:
    true = labels_of(table)
    means = {"referred": table["refer"].to_numpy(float)} if "refer" in table else {}
    if "prediction_set" in table:
        means["coverage"] = set_members(table, "prediction_set")[np.arange(len(true)), true]
    return Scorer(probabilities_of(table), true, classes_of(table), labels_of(table, "prediction"), ranks, means)


def resample(scores: Scorer, units: np.ndarray, resamples: int = RESAMPLES, seed: int = 0) -> Replicates:
    """Equal `units` and `seed` give equal resamples, which is what pairs two models."""
    count = int(units.max()) + 1
    generator = np.random.default_rng(seed)
    at_once = max(1, _WEIGHTS_AT_ONCE // len(units))
    parts = []
    for start in range(0, resamples, at_once):
        size = min(at_once, resamples - start)
        drawn = generator.integers(count, size=(size, count)) * size + np.arange(size)[:, None]
        times = np.bincount(drawn.ravel(), minlength=count * size).reshape(count, size).astype(np.float32)
        parts.append(scores(times[units]))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
