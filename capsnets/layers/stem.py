"""Convolutions in front of the capsules."""

from torch import nn

from capsnets.norm import BatchNorm2d

LARGEST_SIDE = 40  # routing's cost grows with the area, so larger images are first halved down to this
_REDUCED_CHANNELS = 16


def conv_block(in_channels: int, out_channels: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def downsampler(channels: int, side: int) -> tuple[nn.Sequential, int, int]:
    """Strided convolutions for a large image, or none for a small one, with their output's channels and side."""
    blocks = nn.Sequential()
    while side > LARGEST_SIDE:
        blocks.append(conv_block(channels, _REDUCED_CHANNELS, 3, stride=2, padding=1))
        channels, side = _REDUCED_CHANNELS, (side + 1) // 2
    return blocks, channels, side
