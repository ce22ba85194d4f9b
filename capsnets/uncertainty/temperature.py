"""Temperature scaling (Guo et al., 2017)."""

import math

import torch
from torch import Tensor

_TEMPERATURE_LIMIT = 20.0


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
