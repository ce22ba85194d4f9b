"""Confidence that falls as an image leaves the training data. Decisions and rankings do not use it.

The network is believed with a weight, the image's familiarity. With the rest of the weight nothing is known: any class
may be the certain one. That part adds no aleatoric uncertainty, so all the entropy that it brings is epistemic.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsnets.uncertainty.measures import Uncertainty

Ramp = tuple[float, float]  # the distances at which flattening starts, and at which it is complete

NLL_BUDGET = 0.01  # nats an image that flattening may cost on validation images
# An unsure model loses little NLL by flattening, but the images that go flat are still referred.
SHARE_BUDGET = 0.01  # of the validation images' familiarity
_LEAST_FAMILIARITY = 1e-3  # keeps the classes in their order
# In standard deviations above the median distance. The limits hold where a few validation images would mislead.
_STARTS = torch.linspace(2, 5, 61)
_WIDTH = 1.0
_QUARTILES_OF_A_NORMAL = 1.349


def familiarity_at(distances: Tensor, ramp: Ramp | None) -> Tensor:
    if ramp is None:
        return torch.ones_like(distances)
    start, end = ramp
    return ((end - distances) / (end - start)).clamp(_LEAST_FAMILIARITY, 1.0)


def flatten(probabilities: Tensor, familiarity: Tensor, prevalence: float | None = None) -> Tensor:
    """For probabilities [..., batch, classes]. A finding goes to its prevalence: one half would be an alarm."""
    weight = familiarity[:, None]
    if prevalence is None:
        return weight * probabilities + (1 - weight) / probabilities.shape[-1]
    return weight * probabilities + (1 - weight) * torch.tensor([1 - prevalence, prevalence])


def flatten_uncertainty(paper: Uncertainty, familiarity: Tensor, prevalence: float | None = None) -> Uncertainty:
    """The variance stays the paper's: that of the weights' draws."""
    probabilities = flatten(paper.probabilities, familiarity, prevalence)
    entropy = torch.special.entr(probabilities).sum(-1)
    aleatoric = familiarity * paper.aleatoric
    epistemic = torch.where(familiarity < 1, (entropy - aleatoric).clamp_min(0), paper.epistemic)
    return Uncertainty(probabilities, -probabilities.amax(-1).log(), entropy, aleatoric, epistemic, paper.variance)


def median_and_deviation(distances: Tensor) -> tuple[float, float]:
    """From the quartiles, which a few strange images do not move."""
    lower, median, upper = distances.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    return median, max((upper - lower) / _QUARTILES_OF_A_NORMAL, 1e-2)


def fit_ramp(distances: Tensor, questions: Sequence[tuple[Tensor, float | None]]) -> Ramp:
    """The nearest ramp that familiar images can afford. No unfamiliar image has a say.

    The cost is the NLL that the model itself expects to lose, which is steadier than a count of a few errors.
    `questions` has the probabilities of each and, for a finding, its prevalence. They share one budget.
    """
    median, deviation = median_and_deviation(distances)
    ramps = [(median + start * deviation, median + (start + _WIDTH) * deviation) for start in _STARTS.tolist()]

    def is_affordable(ramp: Ramp) -> bool:
        familiarity = familiarity_at(distances, ramp)
        losses = [(p.xlogy(p) - p.xlogy(flatten(p, familiarity, prevalence))).sum(1) for p, prevalence in questions]
        return bool(sum(loss.mean() for loss in losses) <= NLL_BUDGET and familiarity.mean() >= 1 - SHARE_BUDGET)

    return next(filter(is_affordable, ramps), ramps[-1])
