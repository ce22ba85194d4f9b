"""Temperature scaling (Guo et al., 2017) and, for findings, Platt scaling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_TEMPERATURE_LIMIT = 20.0
# Standard deviations of priors: of a finding's log temperature around the shared one, and of its change in log-odds.
_OWN_TEMPERATURE, _OWN_SHIFT = 0.25, 0.7


@dataclass(frozen=True)
class Scales:
    """Each has a value for each question. Its logit is divided by its temperature, and then gains its offset."""

    temperatures: Tensor
    offsets: Tensor
    prevalences: Tensor


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature that minimises the NLL of the mean probability, from logits [samples, images, classes].

    Labels are smoothed by one image's worth, or a small set with no errors would drive it to zero.
    """
    from scipy.optimize import minimize_scalar

    logits, smoothing = logits.double(), 1 / (len(labels) + 2)

    def nll(log_temperature: float) -> float:
        log_p = (logits / math.exp(log_temperature)).log_softmax(-1).logsumexp(0) - math.log(len(logits))
        true = log_p.gather(1, labels[:, None])[:, 0]
        rival = log_p.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
        return -float(((1 - smoothing) * true + smoothing * rival).mean())

    limit = math.log(_TEMPERATURE_LIMIT)
    return math.exp(minimize_scalar(nll, bounds=(-limit, limit), method="bounded").x)


def fit_finding_scales(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each finding's temperature and offset, from logits [samples, images, findings].

    A rare finding has a case or two among the validation images, so it leans on the temperature that all share.
    """
    with torch.inference_mode(False), torch.enable_grad():
        logits, labels = logits.double().clone(), labels.clone()
        centres = logits.mean((0, 1))
        parameters = torch.zeros(2 * len(centres) + 1, dtype=torch.double, requires_grad=True)
        optimizer = torch.optim.LBFGS([parameters], max_iter=200, line_search_fn="strong_wolfe")

        def scales() -> tuple[Tensor, Tensor]:
            own, shifts = parameters[1:].chunk(2)
            temperatures = (parameters[0] + _OWN_TEMPERATURE * own).exp()
            return temperatures, centres * (1 - 1 / temperatures) + _OWN_SHIFT * shifts

        def objective() -> Tensor:
            optimizer.zero_grad()
            temperatures, offsets = scales()
            log_p = torch.nn.functional.logsigmoid((2 * labels - 1) * (logits / temperatures + offsets)).logsumexp(0)
            loss = parameters.square().sum() / 2 - (log_p * (labels >= 0)).sum()
            loss.backward()
            return loss.detach()

        optimizer.step(objective)
        temperatures, offsets = scales()
    return temperatures.detach().float(), offsets.detach().float()
