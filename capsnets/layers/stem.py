"""Convolutions in front of the capsules."""

from typing import Any

import torch
from torch import Tensor, nn

from capsnets.checks import require_number
from capsnets.norm import BatchNorm2d

LARGEST_SIDE = 40  # routing's cost grows with the area, so larger images are first halved down to this
_REDUCED_CHANNELS = 16


class NoisyStem(nn.Sequential):
    """In training, each image first gets pixel noise, whose deviation is drawn from zero to `noise`."""

    def __init__(self, *blocks: Any, noise: float = 0.0) -> None:
        super().__init__(*blocks)
        require_number("noise", noise, least=0, below=1)
        self.noise = noise

    def forward(self, images: Tensor) -> Tensor:
        if self.training and self.noise:
            deviations = self.noise * torch.rand(len(images), 1, 1, 1, dtype=torch.float32, device=images.device)
            grain = torch.randn(images.shape, dtype=torch.float32, device=images.device)
            images = images.clone().addcmul_(deviations, grain)  # a clone keeps the channels last
        return super().forward(images)


def conv_block(in_channels: int, out_channels: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, BatchNorm2d(out_channels), nn.ReLU(inplace=True))


@torch.no_grad()
def first_block(in_channels: int, out_channels: int, kernel: int, stride: int, padding: int = 0) -> nn.Sequential:
    """A block that starts as edge detectors, with a quarter of its channels left to threshold the brightness.

    Neighbouring pixels are so alike that small random filters would all measure brightness.
    """
    block, plain = conv_block(in_channels, out_channels, kernel, stride, padding), out_channels // 4
    filters, _, thresholds = block.parameters()
    if kernel > 1:
        filters[plain:] -= filters[plain:].mean((1, 2, 3), keepdim=True)
    thresholds[:plain].uniform_(-1, 1)
    return block


def quadrant_means(grid: int) -> nn.Sequential:
    """Four numbers a channel, from a grid of that side."""
    return nn.Sequential(nn.AvgPool2d((grid + 1) // 2, stride=grid // 2), nn.Flatten())


def reduced_side(side: int) -> int:
    return side if side <= LARGEST_SIDE else reduced_side((side + 1) // 2)


def downsampler(channels: int, side: int) -> tuple[nn.Sequential, int, int]:
    """Strided convolutions for a large image, or none for a small one, with their output's channels and side."""
    blocks = nn.Sequential()
    while side > LARGEST_SIDE:
        blocks.append(conv_block(channels, _REDUCED_CHANNELS, 3, stride=2, padding=1))
        channels, side = _REDUCED_CHANNELS, (side + 1) // 2
    return blocks, channels, side
