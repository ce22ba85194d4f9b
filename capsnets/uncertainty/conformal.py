"""Conformal bounds: prediction sets, by the score 1 - p of the true class, and operating points.

`groups` gives each score's patient as an integer. A patient's images are alike, so each patient counts once
(hierarchical conformal prediction; Lee, Barber and Willett, 2023). Calibrations that recorded no patients pass None:
each image then counts once, and a bound that has too few of them stops at their largest score.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SETS = "both", "marginal", "per_class"
STRAY_CONFIDENCE = 0.95

Groups = Tensor | np.ndarray | None


class OperatingPoint(NamedTuple):
    threshold: float  # the least probability at which the positive class is predicted
    patients: int  # on the side that the target concerns: positive for a sensitivity, negative for a specificity
    level: float  # what those patients alone can promise: the target, or less if they are too few


def _sizes(groups: Tensor | np.ndarray) -> Tensor:
    """For each image, the number of images of its patient."""
    _, patient, counts = torch.as_tensor(groups).cpu().unique(return_inverse=True, return_counts=True)
    return counts[patient].double()


def effective_count(count: int, groups: Groups) -> float:
    """Kish's count of patients, which is lower if some have more images than others."""
    return count if groups is None or not count else count / float(_sizes(groups).mean())


def _of(groups: Groups, chosen: Tensor) -> Groups:
    return None if groups is None else torch.as_tensor(groups).cpu()[chosen.cpu()]


def _rank(count: float, coverage: float) -> int:
    return max(1, math.ceil((count + 1) * coverage - 1e-9))


def conformal_quantile(scores: Tensor, coverage: float, groups: Groups = None) -> float:
    """A bound that the score of a new patient's image stays within with probability `coverage`.

    Args:
        scores: Of held-out images.
        coverage: Between 0 and 1.
        groups: Each score's patient.

    Returns:
        The bound, which is infinite if the patients are too few to tell.
    """
    if groups is None or not len(scores):
        rank = _rank(len(scores), coverage)
        return float(scores.kthvalue(rank).values) if len(scores) >= rank else math.inf
    ordered, order = scores.cpu().sort()
    sizes = _sizes(groups)[order]
    # The new patient is assumed to lie beyond all others. The bound must hold for the average patient, and also for
    # the average image, or it would fail on a test set whose hard patients have more images.
    by_patient, by_image = (1 / sizes).cumsum(0), torch.ones_like(sizes).cumsum(0) / sizes.mean()
    is_enough = torch.stack([seen >= (seen[-1] + 1) * coverage - 1e-9 for seen in (by_patient, by_image)]).all(0)
    return float(ordered[is_enough][0]) if is_enough.any() else math.inf


def tight_quantile(scores: Tensor, coverage: float, groups: Groups = None) -> float:
    """Is `conformal_quantile` without rounding its rank up, which would cover 95% in place of 90% with 18 patients."""
    if (bound := conformal_quantile(scores, coverage, groups)) == math.inf:
        return bound
    ordered, order = scores.cpu().double().sort()
    sizes = torch.ones_like(ordered) if groups is None else _sizes(groups)[order]
    counts = (1 / sizes).cumsum(0), torch.ones_like(sizes).cumsum(0) / sizes.mean()
    return max(float(np.interp((seen[-1] + 1) * coverage, seen, ordered)) for seen in counts)


def images_needed(coverage: float) -> int:
    """The fewest independent scores, or patients of one size, that give a finite `conformal_quantile`."""
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def least_coverage(count: int, coverage: float, groups: Groups = None, is_rounded: bool = True) -> float:
    """How far coverage may fall by the luck of the calibration patients.

    Args:
        count: The number of scores.
        coverage: The target.
        groups: Each score's patient.
        is_rounded: Whether the bound is `conformal_quantile`, and not `tight_quantile`.

    Returns:
        What the bound covers at least, for 95% of draws. With too few patients, it is what their largest score covers.
    """
    from scipy.special import betaincinv

    patients = effective_count(count, groups)
    is_one_each = is_rounded and patients == count  # Otherwise the bound falls between patients.
    rank = min(_rank(count, coverage) if is_one_each else (patients + 1) * coverage, patients)
    return float(betaincinv(rank, patients + 1 - rank, 1 - STRAY_CONFIDENCE)) if count else 0.0


def _class_bound(scores: Tensor, is_of_class: Tensor, coverage: float, groups: Groups) -> float:
    """A bound for the scores of one class, from those of all images. Other classes' scores tend to be larger.

    Of new patients, 1 in n + 1 lies beyond all n that were seen. If that is too many, the bound goes further. It
    assumes the worst that is plausible: that such patients score like the other classes' images out there.
    """
    class_scores = scores[is_of_class]
    bound = conformal_quantile(class_scores, coverage, _of(groups, is_of_class))
    if bound < math.inf:
        return bound
    largest = float(class_scores.max()) if len(class_scores) else -math.inf
    if groups is None:
        return largest
    may_miss = (1 - coverage) * (effective_count(len(class_scores), _of(groups, is_of_class)) + 1)
    is_beyond = scores > largest
    return conformal_quantile(scores[is_beyond], 1 - may_miss, _of(groups, is_beyond))


def operating_point(
    probabilities: Tensor, is_positive: Tensor, kind: str, target: float, groups: Groups = None
) -> OperatingPoint:
    """The threshold that reaches a sensitivity or a specificity on new patients, on average over calibrations.

    Args:
        probabilities: Of the positive class, for all held-out images.
        is_positive: Which of those images are of that class.
        kind: `sensitivity` or `specificity`.
        target: Between 0 and 1.
        groups: Each image's patient.

    Returns:
        The threshold, the patients behind it and the level that they can promise. If that is below the target and
        there are `groups`, the threshold was moved into the other class's scores to make up the rest.
    """
    sign, is_of_class = (-1, is_positive) if kind == "sensitivity" else (1, ~is_positive)
    if not is_of_class.any():
        raise ValueError("The validation images lack a class that the operating point needs. Add such images.")
    threshold = sign * _class_bound(sign * probabilities, is_of_class, target, groups)
    if math.isinf(threshold):
        threshold = float(threshold > 0)
    if kind != "sensitivity":
        threshold = float(torch.tensor(threshold).nextafter(torch.tensor(2.0)))
    images, class_groups = int(is_of_class.sum()), _of(groups, is_of_class)
    worth = effective_count(images, class_groups)
    level = min(target, worth / (worth + 1))
    return OperatingPoint(threshold, images if class_groups is None else len(np.unique(class_groups)), level)


def set_bounds(
    scores: Tensor,
    labels: Tensor,
    classes: int,
    coverage: float,
    kind: str,
    groups: Groups = None,
    probabilities: Tensor | None = None,
    is_earlier: bool = False,
) -> Tensor:
    """For each class, the largest 1 - p at which it is in the set.

    Args:
        scores: 1 - p of each held-out image's true class.
        labels: Those classes.
        classes: The number of classes.
        coverage: The target.
        kind: One of `SETS`.
        groups: Each image's patient.
        probabilities: [images, classes], which `scores` come from. With `groups` and the kind `both`, they bound a
            class that has too few patients. Without them, such a class is in every set.
        is_earlier: As in formats 1 to 5: ranks are rounded up, and no class's bound lies below the marginal one.

    Returns:
        [classes].
    """
    quantile = conformal_quantile if is_earlier else tight_quantile
    marginal = torch.full((classes,), quantile(scores, coverage, groups))
    if kind == "marginal":
        return marginal

    def bound_of(label: int) -> float:
        is_of_class = labels == label
        if (
            bound := quantile(scores[is_of_class], coverage, _of(groups, is_of_class))
        ) < math.inf or kind == "per_class":
            return bound
        # A class that is in every set would have every other class's images referred.
        if groups is None:
            return max(0.0, _class_bound(scores, is_of_class, coverage, None))
        return (
            bound if probabilities is None else _class_bound(1 - probabilities[:, label], is_of_class, coverage, groups)
        )

    class_bounds = torch.tensor([bound_of(label) for label in range(classes)])
    if kind == "per_class":
        return class_bounds
    if is_earlier:
        return marginal.maximum(class_bounds)
    # Sets that cover each class cover the whole too. Among sure answers, a shared bound guards against bad luck.
    return class_bounds.clamp_min(min(quantile(scores, coverage**2, groups), 1 - coverage))


def filled_sets(probabilities: Tensor, predicted: Tensor, bounds: Tensor, coverage: float) -> Tensor:
    """Returns bool [batch, classes]. Classes are only ever added to the conformal set, so it covers more than asked.

    Each set holds the predicted class. Where no class is probable enough, the set takes the most probable ones, at
    least two, until they add up to `coverage`: a single class there would pass for a sure answer.
    """
    members = 1 - probabilities <= bounds
    places = torch.arange(probabilities.shape[1])
    ordered = probabilities.topk(probabilities.shape[1]).values
    is_needed = (ordered.cumsum(1) - ordered < coverage) | (places < 2)
    least = torch.where(is_needed, ordered, 1.0).amin(1, keepdim=True)
    is_empty = members.sum(1, keepdim=True) == 0
    return members | (is_empty & (probabilities >= least)) | (places == predicted[:, None])
