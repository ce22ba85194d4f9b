"""The Bayesian bootstrap of a predictions table: each resample gives each patient a random weight."""

from collections.abc import Callable, Sequence

import numpy as np

from capsnets.predictions import Predictions
from capsnets.questions.scorer import Replicates, Scorer

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 4_000_000


def scorer_for(
    predictions: Predictions, ranks: Sequence[int] | None = None, ranked: np.ndarray | None = None
) -> Scorer:
    return predictions.target.scorer(predictions.questions, predictions.table, ranks, ranked)


def reweighted(scorer: Scorer, weights: Callable[[np.ndarray], np.ndarray], count: int) -> Replicates:
    """Returns the scores under `count` weightings. `weights` makes a few of them at a time, to bound memory."""
    at_once = max(1, _WEIGHTS_AT_ONCE // scorer.rows)
    parts = [scorer(weights(some)) for some in np.split(np.arange(count), range(at_once, count, at_once))]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def resample(scorer: Scorer, units: np.ndarray, seed: int = 0) -> Replicates:
    """No weight is zero, so a rare class is in every resample."""
    draw = np.random.default_rng(seed).standard_exponential
    return reweighted(scorer, lambda some: draw((units.max() + 1, len(some)), np.float32)[units], RESAMPLES)
