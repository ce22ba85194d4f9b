"""The confidence below which images are referred, so that the error rate among the others is bounded.

Thresholds are tested from strict to lenient and the search ends at the first that fails.
Such a fixed sequence needs no correction for the number of tests (Learn then Test; Angelopoulos et al., 2021).
The test counts patients, and is the exact binomial test where each has one image.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_CANDIDATES = 50


class Answers(NamedTuple):
    """For held-out images that were not flagged as unfamiliar."""

    confidence: np.ndarray
    is_wrong: np.ndarray


def error_free_images_needed(risk: float, confidence: float) -> int:
    """Independent images, or patients of one size."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - risk))


def _candidates(guide: Answers, count: float, risk: float, confidence: float) -> np.ndarray:
    """From the threshold that is likeliest to pass on `count` patients. A stricter one leaves too few to prove much."""
    from scipy.stats import binom

    shares = np.linspace(1, 0, _CANDIDATES + 1)[1:-1]
    thresholds = np.append(np.quantile(guide.confidence, shares, method="lower"), 0)
    is_kept = guide.confidence >= thresholds[:, None]
    errors = (guide.is_wrong + 1 - guide.confidence) / 2  # those seen are few, and those expected may be too hopeful
    rates = is_kept @ errors / is_kept.sum(1)
    share = is_kept.mean(1)
    share_error = np.sqrt(share * (1 - share) * (1 / count + 1 / len(errors)))
    kept = (count * (share - 2 * share_error)).clip(min=0).round()  # fewer may be kept than the guide suggests
    tolerated = binom.ppf(1 - confidence, kept, risk) - 1
    chances = np.nan_to_num(binom.cdf(tolerated, kept, rates))
    return thresholds[chances.argmax() if chances.any() else -1 :]


def _p_value(patients: np.ndarray, is_wrong: np.ndarray, risk: float) -> float:
    """Of an error rate above `risk`, from the accepted images.

    A large patient who is wrong throughout is added, since the next one may be so. The rate under Dirichlet weights
    for the patients (Gaffke's bound) is taken as the beta distribution of the same mean and variance.
    """
    from scipy.special import betaincc

    if is_wrong.all():
        return 1.0
    kept, wrong = np.bincount(patients), np.bincount(patients, is_wrong)
    # Large patients are rare and decide the rate. The mean size breaks the promise if they are also the hard ones.
    large = np.average(kept, weights=np.square(kept))
    kept, wrong = np.append(kept, large), np.append(wrong, large)
    rate = wrong.sum() / kept.sum()
    variance = np.square(wrong - rate * kept).sum() / (kept.sum() ** 2 + kept @ kept)
    worth = rate * (1 - rate) / variance - 1
    return float(betaincc(rate * worth, (1 - rate) * worth, risk))


def risk_threshold(
    guide: Answers, held_out: Answers, risk: float, confidence: float, groups: ArrayLike | None = None
) -> float:
    """The least confidence to accept, so that at most `risk` of the accepted images are wrong.

    Args:
        guide: Answers that only choose which thresholds are tried. They must be of other patients than `held_out`.
        held_out: Answers that test the thresholds.
        risk: The error rate to stay within.
        confidence: The probability, over the draw of `held_out`, that the promise holds.
        groups: The patient of each answer in `held_out`, as an integer. With None, each image is its own patient.

    Returns:
        The threshold, which is infinite if `held_out` cannot support `risk`.
    """
    if not len(guide.confidence) or not len(held_out.confidence):
        return math.inf
    groups = np.arange(len(held_out.confidence)) if groups is None else np.asarray(groups)
    _, patients, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    least = math.inf
    for threshold in _candidates(guide, sizes.sum() ** 2 / (sizes @ sizes), risk, confidence):
        is_kept = held_out.confidence >= threshold
        if not _p_value(patients[is_kept], held_out.is_wrong[is_kept], risk) <= 1 - confidence:
            break
        least = float(threshold)
    return least
