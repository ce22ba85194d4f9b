"""Convolutions in front of the capsules."""

import torch
from torch import nn

from capsnets.norm import BatchNorm2d

LARGEST_SIDE = 40  # routing's cost grows with the area, so larger images are first halved down to this
_REDUCED_CHANNELS = 16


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
