"""The Bayesian bootstrap of a predictions table: each resample gives each patient a random weight."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from capsnets.evaluation.metrics import Replicates, Scorer
from capsnets.evaluation.table import classes_of, labels_of, probabilities_of, set_members

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 4_000_000


def scorer_of(table: pd.DataFrame, ranks: Sequence[int] | None = None, ranked: np.ndarray | None = None) -> Scorer:
    true = labels_of(table)
    means = {"referred": table["refer"].to_numpy(float)} if "refer" in table else {}
    if "prediction_set" in table:
        means["coverage"] = set_members(table, "prediction_set")[np.arange(len(true)), true]
    predicted = labels_of(table, "prediction")
    return Scorer(probabilities_of(table), true, classes_of(table), predicted, ranks, means, ranked)


def reweighted(scorer: Scorer, weights: Callable[[np.ndarray], np.ndarray], count: int) -> Replicates:
    """The scores under `count` weightings. `weights` makes [rows, some] from the numbers of some, to bound memory."""
    at_once = max(1, _WEIGHTS_AT_ONCE // scorer.true.shape[1])
    parts = [scorer(weights(some)) for some in np.split(np.arange(count), range(at_once, count, at_once))]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def resample(scorer: Scorer, units: np.ndarray, seed: int = 0) -> Replicates:
    """No weight is zero, so a rare class is in every resample."""
    draw = np.random.default_rng(seed).standard_exponential
    return reweighted(scorer, lambda some: draw((units.max() + 1, len(some)), np.float32)[units], RESAMPLES)
