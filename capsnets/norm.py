"""Batch normalisation that suits small sets: short runs, and batches of one."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


class BatchNorm2d(nn.modules.batchnorm._BatchNorm):
    """Normalises axis 1. A single value has no spread, so it gets the running statistics.

    Those begin as a plain average of the batches. PyTorch's begin at a variance of one, and votes vary so
    little that it would take hundreds of steps to forget that.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def _centre(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        return values, None

    def forward(self, values: Tensor) -> Tensor:
        running_mean, running_var = self.running_mean, self.running_var
        if not self.training or values.numel() <= values.shape[1]:
            return nn.functional.batch_norm(values, running_mean, running_var, self.weight, self.bias, eps=self.eps)
        values, offset = self._centre(values)
        mean, var = torch.zeros_like(running_mean), torch.zeros_like(running_var)
        result = nn.functional.batch_norm(values, mean, var, self.weight, self.bias, True, 1.0, self.eps)
        self.track(mean if offset is None else mean + offset, var)
        return result

    @torch.no_grad()
    def track(self, mean: Tensor, var: Tensor) -> None:
        """Take a batch's mean and unbiased variance into the running statistics."""
        batches, least = self.num_batches_tracked.add_(1), self.momentum or 0
        # Reading the count saves three operations, but it would stall a GPU and break a compiled graph.
        may_read = batches.is_cpu and not torch.compiler.is_compiling()
        rate: Any = max(1 / batches.item(), least) if may_read else batches.reciprocal().clamp_min(least).to(mean.dtype)
        self.running_mean.lerp_(mean, rate)
        self.running_var.lerp_(var, rate)


class BatchNorm(BatchNorm2d):
    """The same for the last axis."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.reshape(-1, values.shape[-1])).view_as(values)


class ScoreNorm(BatchNorm):
    """For scores [rows, types] whose mean is thousands of times their spread: it is taken out first, or digits go."""

    def _centre(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        first = values.detach()[0]
        return values - first, first


@torch.no_grad()
def refresh_statistics(model: nn.Module, batches: Iterable[Any], run: Callable[[Any], object] | None = None) -> None:
    """Replace the running statistics of a model in evaluation mode by their average over `batches`.

    A class's score varies far less between images than between steps, so statistics that trail the weights by a few
    steps can cost tens of points of accuracy. `run` stands in for the model's forward pass.
    """
    momenta = {module: module.momentum for module in model.modules() if isinstance(module, BatchNorm2d)}
    if not momenta:
        return
    for norm in momenta:
        norm.train().momentum = None
        norm.get_buffer("num_batches_tracked").zero_()
    try:
        for images in batches:
            (run or model)(images)
    finally:
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum
