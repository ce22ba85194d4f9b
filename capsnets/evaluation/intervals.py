"""95% intervals, by a Bayesian bootstrap over patients with one imagined patient added.

A plain bootstrap knows only the errors that were seen, so it is far too narrow where they are few. For each end of an
interval, the imagined patient pulls that way in most resamples, and the other way in the rest. For a rate of
independent images, the result lies between the Clopper-Pearson interval and its mid-p form.
"""

import math
from collections.abc import Sequence

import numpy as np

from capsnets.evaluation.bootstrap import resample, scorer_for
from capsnets.predictions import Predictions
from capsnets.questions.scorer import ECE_NOISE
from capsnets.targets.base import Ends

ALPHA = 0.05
_OUTWARD = 0.75  # of the resamples. At 1/2 (mid-p) a binomial rate's coverage dips to 91.8%, and at 3/4 to 93.7%


def percentiles(replicates: np.ndarray, ends: tuple[float, float], behind: float) -> tuple[float, float]:
    """Returns the interval, once a patient whose own score is one of the `ends` has joined `behind` others."""
    count = len(replicates)
    share = 1 - ((np.arange(count) + 0.5) / count) ** (1 / behind)  # its Dirichlet weight, without sampling noise
    drawn = np.concatenate([replicates + share * (end - replicates) for end in ends])
    weights = np.repeat([_OUTWARD, 1 - _OUTWARD], count)
    low = np.quantile(drawn, ALPHA / 2, weights=weights, method="inverted_cdf")
    return float(low), float(np.quantile(drawn, 1 - ALPHA / 2, weights=1 - weights, method="inverted_cdf"))


def _corrected(name: str, value: float, replicates: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """Returns the replicates, without the errors that many small classes add up to in a mean over classes."""
    if name not in ("balanced_accuracy", "macro_f1", "macro_auroc", "macro_aupr"):
        return replicates
    # The variance of a class of n is too small by (n - 1) / (n + 1). The imagined patient makes up for two classes.
    typical = max(2, len(class_sizes) / (1 / class_sizes).sum())
    stretch = math.sqrt(1 + max(0, 1 - 2 / len(class_sizes)) * 2 / (typical - 1))
    bias = replicates.mean() - value  # of F1: the value has it once, and the replicates twice
    return value - bias + stretch * (replicates - replicates.mean())


def intervals(
    predictions: Predictions, ranks: Sequence[int] | None = None, seed: int = 0
) -> dict[str, tuple[float, float]]:
    """Returns an interval for each score that the `Scorer` gives. One patient alone gives no interval."""
    scorer = scorer_for(predictions, ranks)
    values = scorer.scores()
    units = predictions.units
    found = dict.fromkeys(values, (math.nan, math.nan))
    if not units.any():
        return found
    replicates = resample(scorer, units, seed)
    behind = predictions.target.patients_behind(predictions.questions, units, ranks)
    ends = predictions.target.score_ends(predictions.questions, values)
    sizes = (behind.get(f"sensitivity/{name}") for name in predictions.target.names)
    class_sizes = np.array(list(filter(None, sizes)))
    for name, value in values.items():
        if math.isnan(value):
            continue
        lowest, highest, least, most = ends.get(name, Ends())
        drawn = _corrected(name, value, replicates[name], class_sizes)
        low, high = percentiles(drawn, (lowest, highest), behind.get(name, behind["accuracy"]))
        if name == "ece":
            # Noise only ever adds to ECE, so percentiles lie too high. It cannot add more than the bins' own movement.
            low = value - np.quantile(replicates[ECE_NOISE], 1 - ALPHA / 2)
            high -= replicates[name].mean() - value
        found[name] = min(value, max(least, float(low))), max(value, min(most, float(high)))
    return found
