"""The scale that a number is learned on, and the calibration of its estimates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnets.questions.estimates import DEVIATION, negative_log_likelihood
from capsnets.questions.scaling import Background, Scales, most_probable

_EXPLAINED = 0.1  # A covariate matters if it explains so much of the variance.
_CLEARLY = 0.05  # nats for each sample, by which a scale must fit better to displace the expected one
# These are the standard deviations of priors.
_SLOPE = 0.3
_SHIFT = 0.5  # in standard deviations of the labels
_LOG_FACTOR = 3.0
_LOG_POWER = 0.5

_POWER = 0.7  # A network's spreads come from its training rows, so they are not wholly believed.
_LINE_HELPS = 3.0  # nats, which chance gains one time in twenty


def _deviation_left(values: np.ndarray, columns: Sequence[np.ndarray]) -> float:
    """Returns what a linear regression on the columns leaves. A missing value counts as its column's mean."""
    design = np.column_stack(
        [np.ones(len(values)), *(np.nan_to_num(column - np.nanmean(column)) for column in columns)]
    )
    return float((values - design @ np.linalg.lstsq(design, values)[0]).std()) + 1e-12


def prefers_logarithm(values: np.ndarray, covariates: Sequence[np.ndarray]) -> bool:
    """Compares the likelihoods of a regression on the covariates, on both scales (Box and Cox, 1964).

    Where a positive covariate matters, the logarithm is expected: only there can it multiply what the image shows, as
    a pixel's size does. On the plain scale, no sum of the two terms could.
    """
    if values.min() <= 0 or not np.ptp(values):
        return False
    covariates = [column for column in covariates if not np.isnan(column).all()]
    logs, are_positive = np.log(values), [np.nanmin(column) > 0 for column in covariates]
    logged = [
        np.log(column) if is_positive else column for column, is_positive in zip(covariates, are_positive, strict=True)
    ]
    left = _deviation_left(logs, logged)
    gain = math.log(_deviation_left(values, covariates) / left) - logs.mean()
    others = [column for column, is_positive in zip(logged, are_positive, strict=True) if not is_positive]
    may_multiply = left**2 < (1 - _EXPLAINED) * _deviation_left(logs, others) ** 2
    return bool(gain > (-_CLEARLY if may_multiply else _CLEARLY))


class Known(NamedTuple):
    """What a calibration keeps of the labels that the model knew, in the place of a class's prevalence."""

    mean: float = math.nan
    deviation: float = math.nan
    least: float = -math.inf  # No answer goes below zero if no label did.

    @classmethod
    def of(cls, scales: Scales | None) -> "Known":
        return cls() if scales is None else cls(*scales.prevalences.tolist())


def scaled(logits: Tensor, scales: Scales | None) -> Tensor:
    """Takes comparable logits [..., 2]: the value and the log of its spread. Each has its own temperature."""
    return logits if scales is None else logits / scales.temperatures + scales.offsets


def pooled(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean value of the draws [draws, samples, 2], and the variances within and between the draws."""
    # About the first draw, so that equal draws have no variance between them.
    value = logits[0, :, 0] + (logits[..., 0] - logits[0, :, 0]).mean(0)
    return value, (DEVIATION * logits[..., 1].exp()).square().mean(0), (logits[..., 0] - value).square().mean(0)


@torch.inference_mode(False)
@torch.enable_grad()
def fit_number_scales(logits: Tensor, labels: Tensor, background: Background) -> tuple[float, Scales]:
    """Fits a factor and a power for the spreads, and a line for the values. Returns that factor too.

    Each patient counts once. The line is kept only if it clearly helps, since a few patients would bend it by chance.
    """
    logits, labels, known = logits.double().clone(), labels.double().clone(), background.labels.double()
    mean, deviation = float(known.mean()), float(known.std(correction=0)) or 1.0
    facts = torch.tensor(Known(mean, deviation, 0.0 if known.min() >= 0 else -math.inf))
    typical = float(logits[..., 1].mean())
    groups = torch.arange(len(labels)) if background.groups is None else background.groups
    _, patients, sizes = groups.unique(return_inverse=True, return_counts=True)
    weights = 1 / sizes[patients].double()

    def scales(parameters: Tensor) -> Scales:
        factor, power, slope, shift = torch.nn.functional.pad(parameters, (0, 4 - len(parameters)))
        slope, power = (_SLOPE * slope).exp(), _POWER * (_LOG_POWER * power).exp()
        offsets = (1 - slope) * mean + _SHIFT * deviation * shift, (1 - power) * typical + _LOG_FACTOR * factor
        return Scales(1 / torch.stack([slope, power]), torch.stack(offsets), facts)

    def log_likelihood(parameters: Tensor) -> Tensor:
        value, within, between = pooled(scaled(logits, scales(parameters)))
        return -weights @ negative_log_likelihood(value - labels, ((within + between).sqrt() / DEVIATION).log())

    plain, with_line = (most_probable(count, log_likelihood) for count in (2, 4))
    best = with_line if log_likelihood(with_line) > log_likelihood(plain) + _LINE_HELPS else plain
    return math.exp(_LOG_FACTOR * float(best[0])), Scales(*(part.float() for part in vars(scales(best)).values()))
