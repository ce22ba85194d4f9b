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
from capsnets.questions.answers import Answers
from capsnets.questions.scorer import ECE_NOISE

ALPHA = 0.05
_OUTWARD = 0.75  # of the resamples. At 1/2 (mid-p) a binomial rate's coverage dips to 91.8%, and at 3/4 to 93.7%


def _largest_loss(answers: Answers) -> float:
    """NLL has no worst value. This is the largest seen or, if that is more, the loss of a typical mistake."""
    losses = -np.log(answers.probabilities.clip(1e-30))
    seen = losses[np.arange(len(losses)), answers.labels].max()
    return float(max(seen, np.sort(losses, 1)[:, 1].mean()))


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
    ends = {
        "nll": (0.0, max(_largest_loss(answers) for answers in predictions.questions.values() if len(answers.table))),
        "brier": (0.0, 2.0),
    }
    ends["quadratic_kappa"] = (max(-1, values.get("quadratic_kappa", 0) - 1), 1.0)
    class_sizes = np.array([count for name, count in behind.items() if name.startswith("sensitivity/") and count])
    for name, value in values.items():
        if math.isnan(value):
            continue
        least, most = ends.get(name, (0.0, 1.0))
        # A patient whom the model misses is ranked like the other classes, and not below them all.
        worst = max(0.0, value - 0.5) if name.startswith(("auroc/", "macro_auroc")) else least
        drawn = _corrected(name, value, replicates[name], class_sizes)
        low, high = percentiles(drawn, (worst, most), behind.get(name, behind["accuracy"]))
        if name == "ece":
            # Noise only ever adds to ECE, so percentiles lie too high. It cannot add more than the bins' own movement.
            low = value - np.quantile(replicates[ECE_NOISE], 1 - ALPHA / 2)
            high -= replicates[name].mean() - value
        found[name] = min(value, max(least, float(low))), max(value, min(most, float(high)))
    return found
