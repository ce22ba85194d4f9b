"""What a class capsule's pose says for its class."""

import torch
from torch import Tensor, nn

_GAIN = 3.0  # poses are small, and a short run could not grow the weights to match


class PoseReadout(nn.Module):
    """A linear function of each class's own pose: [batch, classes, 16] to [batch, classes]."""

    def __init__(self, num_classes: int, init_scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_classes, 16).normal_(std=init_scale))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    @property
    def slopes(self) -> Tensor:
        return _GAIN * self.weight

    def forward(self, poses: Tensor) -> Tensor:
        return (poses * self.slopes).sum(-1) + self.bias
