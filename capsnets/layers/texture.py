"""Texture layers: local binary patterns and learnable Gabor filters."""

import math

import torch
from torch import Tensor, nn

from capsnets.devices import full_precision


class LocalBinaryPatterns(nn.Module):
    """Compares each pixel with `points` neighbours on a circle, and returns one plane of bits for each neighbour."""

    stencils: Tensor

    def __init__(self, points: int = 8, radius: int = 1) -> None:
        super().__init__()
        self.radius = radius
        angle = 2 * math.pi * torch.arange(points, dtype=torch.float64)[:, None] / points
        taps = torch.arange(-radius, radius + 1)
        rows = (1 - (taps + (radius * angle.sin()).round(decimals=5)).abs()).clamp_min(0)
        columns = (1 - (taps - (radius * angle.cos()).round(decimals=5)).abs()).clamp_min(0)
        stencils = rows[:, None, :, None] * columns[:, None, None, :]  # bilinear interpolation
        stencils[..., radius, radius] -= 1
        self.register_buffer("stencils", stencils.float(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """[batch, channels, height, width] -> [batch, channels * points, height, width] of 0 and 1."""
        channels = images.shape[1]
        # Equal pixels set the bit; the margin keeps rounding from deciding that.
        with full_precision(images.device):
            stencils = self.stencils.repeat(channels, 1, 1, 1)
            rise = nn.functional.conv2d(images.to(stencils.dtype), stencils, padding=self.radius, groups=channels)
        return (rise >= -1e-6).to(images.dtype)


class GaborConv(nn.Module):
    """A convolution whose kernels are real Gabor functions with learned frequency, angle, widths and phase."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 7) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        index = torch.arange(out_channels)[:, None, None, None].expand(-1, in_channels, 1, 1)
        frequency = 0.35 / math.sqrt(2) ** (index // 8 % 4)  # eight angles at each of four scales
        self.log_frequency = nn.Parameter(frequency.log())
        self.angle = nn.Parameter(math.pi / 8 * (index % 8))
        self.log_sigma = nn.Parameter((0.3 / frequency).log().repeat(2, 1, 1, 1, 1))
        self.phase = nn.Parameter(math.pi * torch.rand(index.shape))

    def kernels(self) -> Tensor:
        x = torch.arange(self.kernel_size, device=self.angle.device) - self.kernel_size // 2
        y, (sigma_along, sigma_across) = x[:, None], self.log_sigma.exp()
        along, across = x * self.angle.cos() + y * self.angle.sin(), y * self.angle.cos() - x * self.angle.sin()
        envelope = (-((along / sigma_along) ** 2 + (across / sigma_across) ** 2) / 2).exp()
        wave = (2 * math.pi * self.log_frequency.exp() * along + self.phase).cos()
        return envelope * wave / (2 * math.pi * sigma_along * sigma_across)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.conv2d(images, self.kernels(), padding=self.kernel_size // 2)
