"""What a capsule's pose says for its own presence."""

import torch
from torch import Tensor, nn

_GAIN = 3.0  # class poses are small, and a short run could not grow the weights to match


class PoseReadout(nn.Module):
    """A linear function of each capsule's own pose: [..., types, 16] to [..., types]."""

    def __init__(self, types: int, init_scale: float, gain: float = _GAIN) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(types, 16).normal_(std=init_scale))
        self.bias = nn.Parameter(torch.zeros(types))
        self.gain = gain

    @property
    def slopes(self) -> Tensor:
        return self.gain * self.weight

    def forward(self, poses: Tensor) -> Tensor:
        return (poses * self.slopes).sum(-1) + self.bias
