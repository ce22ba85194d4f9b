"""Fused kernels for Gaussian routing."""

from typing import Protocol

from torch import Tensor

from capsnets.kernels.windows import Windows
from capsnets.routing.rule import Parents, Plan

BACKENDS = ("auto", "reference", "numba", "triton")


class Kernel(Protocol):
    def __call__(
        self,
        poses: Tensor,  # [batch, children of the grid, 16]
        activations: Tensor,  # [batch, children of the grid]
        weight: Tensor,  # [matrices, parents, 4, 4], which the children take in turn; draws may come first
        shift: Tensor | None,  # [children of a window, 4]: added to the last column of a child's votes
        windows: Windows,
        plan: Plan,
        with_responsibilities: bool = False,
    ) -> Parents: ...
