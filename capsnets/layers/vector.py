"""Layers of vector capsules, whose length is their activation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from capsnets.routing.dynamic import VectorFit, squash


def to_vector_capsules(features: Tensor, dimensions: int) -> Tensor:
    """[batch, types * dimensions, height, width] -> squashed [batch, height, width, types, dimensions]."""
    return squash(features.permute(0, 2, 3, 1).unflatten(-1, (-1, dimensions)))


class VectorClassCapsules(nn.Module):
    """Routes every child to one capsule a class, with a matrix for each pair."""

    def __init__(
        self,
        children: int,
        in_dimensions: int,
        num_classes: int,
        dimensions: int,
        routing: Callable[[Tensor], VectorFit],
        init_scale: float,
    ) -> None:
        super().__init__()
        self.routing = routing
        self.weight = nn.Parameter(init_scale * torch.randn(children, num_classes, dimensions, in_dimensions))

    def votes(self, children: Tensor) -> Tensor:
        """[batch, height, width, types, in_dimensions] -> [batch, children, classes, dimensions]."""
        return torch.einsum("bni,nkdi->bnkd", children.flatten(1, 3), self.weight)

    def forward(self, children: Tensor) -> Tensor:
        return self.routing(self.votes(children)).poses
