"""Temperature scaling (Guo et al., 2017) and Platt scaling.

A high temperature leads to the prevalences, so a model that knows nothing can be scaled until it does no harm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_TEMPERATURE_LIMIT = 20.0
# These are the standard deviations of priors.
_LOG_TEMPERATURE = 2.0
_OWN_TEMPERATURE = 0.25  # of a finding's log temperature around the shared one
_SHIFT = 1.0  # of a finding's log-odds
_TILT = 0.5  # of the classes' logits, as a multiple of their log prevalences
_EARLIER_LOG_TEMPERATURE, _EARLIER_SHIFT = 1.0, 0.7


@dataclass(frozen=True)
class Scales:
    """A logit is divided by its question's temperature, and then gains its offset."""

    temperatures: Tensor  # one for each question
    offsets: Tensor  # one for each name
    prevalences: Tensor  # likewise


class Background(NamedTuple):
    """What is known of a model beside its answers for held-out samples."""

    labels: Tensor  # of all samples that say how common each name is
    class_weights: Tensor | None = None  # in its loss
    scales: Scales | None = None  # those that it had so far
    is_earlier: bool = False  # Formats 1 to 5 did not scale towards the prevalences.
    groups: Tensor | None = None  # the patient of each held-out sample


def most_probable(count: int, log_likelihood: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `count` parameters, each of which has a standard normal prior."""
    parameters = torch.zeros(count, dtype=torch.double, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = parameters.square().sum() / 2 - log_likelihood(parameters)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return parameters.detach()


def _smoothed_log_likelihoods(logits: Tensor, labels: Tensor) -> Tensor:
    """Labels are smoothed by one image's worth, or a small set with no errors would drive a temperature to zero."""
    smoothing = 1 / (len(labels) + 2)
    log_p = logits.log_softmax(-1).logsumexp(0) - math.log(len(logits))
    true = log_p.gather(1, labels[:, None])[:, 0]
    rival = log_p.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return (1 - smoothing) * true + smoothing * rival


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Returns the temperature that minimises the NLL of the mean probability, from logits [draws, images, classes]."""
    from scipy.optimize import minimize_scalar

    def nll(log_temperature: float) -> float:
        return -float(_smoothed_log_likelihoods(logits.double() / math.exp(log_temperature), labels).mean())

    limit = math.log(_TEMPERATURE_LIMIT)
    return math.exp(minimize_scalar(nll, bounds=(-limit, limit), method="bounded").x)


@torch.inference_mode(False)
@torch.enable_grad()
def fit_class_scales(logits: Tensor, labels: Tensor, prevalences: Tensor, class_weights: Tensor | None) -> Scales:
    """The offsets undo the class weights. Equally common classes get none, so only a temperature is fitted for them.

    A network that learns its images by heart hardly feels the weights. So one more number is fitted, which tilts the
    logits towards the common classes or away from them.
    """
    logits, labels, log_prior = logits.double().clone(), labels.clone(), prevalences.double().log()
    trained_prior = log_prior if class_weights is None else log_prior + class_weights.log()

    def scales(parameters: Tensor) -> tuple[Tensor, Tensor]:
        temperature = (_LOG_TEMPERATURE * parameters[:1]).exp()
        return temperature, (1 + _TILT * parameters[1]) * log_prior - trained_prior / temperature

    def log_likelihood(parameters: Tensor) -> Tensor:
        temperature, offsets = scales(parameters)
        return _smoothed_log_likelihoods(logits / temperature + offsets, labels).sum()

    temperature, offsets = scales(most_probable(2, log_likelihood))
    return Scales(temperature.float(), (offsets - offsets.mean()).float(), prevalences)


@torch.inference_mode(False)
@torch.enable_grad()
def fit_finding_scales(logits: Tensor, labels: Tensor, prevalences: Tensor, is_earlier: bool = False) -> Scales:
    """From logits [draws, images, findings]. A rare finding has few cases, so it leans on a shared temperature."""
    logits, labels = logits.double().clone(), labels.clone()
    centres = logits.mean((0, 1)) if is_earlier else prevalences.double().logit()
    spread, shift = (_EARLIER_LOG_TEMPERATURE, _EARLIER_SHIFT) if is_earlier else (_LOG_TEMPERATURE, _SHIFT)

    def scales(parameters: Tensor) -> tuple[Tensor, Tensor]:
        deviations, shifts = parameters[1:].chunk(2)
        temperatures = (spread * parameters[0] + _OWN_TEMPERATURE * deviations).exp()
        return temperatures, centres * (1 - 1 / temperatures) + shift * shifts

    def log_likelihood(parameters: Tensor) -> Tensor:
        temperatures, offsets = scales(parameters)
        log_p = torch.nn.functional.logsigmoid((2 * labels - 1) * (logits / temperatures + offsets)).logsumexp(0)
        return (log_p * (labels >= 0)).sum()

    temperatures, offsets = scales(most_probable(2 * len(centres) + 1, log_likelihood))
    return Scales(temperatures.float(), offsets.float(), prevalences)
