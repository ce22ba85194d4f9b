"""Fitting a few numbers by a target's own loss, on all samples at once."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from capsnets.targets import Target


def total_loss(target: Target, logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
    """Returns the negative log-likelihood, summed over the samples."""
    logits, weights = target.weighted(None if class_weights is None else class_weights.to(logits), logits, labels)
    losses = target.losses({"nll": 1}, logits, logits, labels, 0)
    return (losses if weights is None else losses * weights).sum()


def minimise(objective: Callable[[], Tensor], parameters: Iterable[Tensor], iterations: int) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=iterations, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        (loss := objective()).backward()
        return loss.detach()

    optimizer.step(evaluate)
    optimizer.zero_grad()
