"""The terms of the objective. Those on class activations [batch, classes] return one value an image."""

import torch
from torch import Tensor, nn


def _is_true_class(activations: Tensor, labels: Tensor) -> Tensor:
    return labels[:, None] == torch.arange(activations.shape[1], device=labels.device)


def spread_loss(activations: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
    """Hinton, Sabour and Frosst (2018): the true class should lead every other by `margin`."""
    lead = activations.gather(1, labels[:, None]) - activations
    return (margin - lead).relu().square().masked_fill(_is_true_class(activations, labels), 0).sum(1)


def margin_loss(activations: Tensor, labels: Tensor) -> Tensor:
    """Sabour, Frosst and Hinton (2017): the true class should exceed 0.9, and the others stay below 0.1."""
    missed, excess = (0.9 - activations).relu().square(), (activations - 0.1).relu().square()
    return torch.where(_is_true_class(activations, labels), missed, 0.5 * excess).sum(1)


def nll_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, labels, reduction="none")
