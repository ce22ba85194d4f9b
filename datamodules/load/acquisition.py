"""Random changes of the kinds by which scanners and their software differ. Each image gets its own.

Shapes: images are [batch, channels, side, side]; a filter is a matrix [batch, 1, side, side] that acts on rows and on
columns, and a strength is [batch, 1, 1, 1]. Nothing here waits for the device.
"""

import torch
from torch import Tensor

from datamodules.load.sampling import Generators, normal_like, uniform
from datamodules.options import Augmentation
from datamodules.read.blur import gaussian_blur

_SHARE = 0.5  # of the images get each change, so that many stay near to how they were acquired
_DETAIL = 0.8  # pixels: sharpening amplifies what a Gaussian of this width removes


def _down_and_up(positions: Tensor, spacing: Tensor) -> Tensor:
    """Bilinear resampling to pixels `spacing` times as wide, and back."""
    centres = (positions[:, None] + 0.5) * spacing - 0.5
    weights = (1 - (centres - positions).abs() / spacing).clamp_min(0)  # [batch, 1, coarse, fine]
    down = weights / weights.sum(-1, keepdim=True).clamp_min(1e-6)
    up = (weights / weights.sum(-2, keepdim=True)).mT
    return up @ down


def vary_acquisition(images: Tensor, settings: Augmentation, generator: Generators) -> Tensor:
    if not any(
        (settings.resolution, settings.blur, settings.sharpen, settings.gamma, settings.contrast, settings.noise)
    ):
        return images

    def strength(largest: float, signed: bool = False) -> Tensor:
        chance, size = uniform(2, images, generator)[..., None, None, None]
        return largest * (chance < _SHARE) * (2 * size - 1 if signed else size)

    if settings.resolution:
        positions = torch.arange(images.shape[-1], dtype=images.dtype, device=images.device)
        matrix = _down_and_up(positions, 1 / (1 - strength(settings.resolution)))
        images = matrix @ images @ matrix.mT
    if settings.blur:
        images = gaussian_blur(images, strength(settings.blur))
    if settings.sharpen:
        images = images + strength(settings.sharpen) * (images - gaussian_blur(images, _DETAIL))
    if settings.gamma:
        images = images.clamp(0, 1) ** ((1 + settings.gamma) ** strength(1, signed=True))
    if settings.contrast:
        images = images + strength(settings.contrast, signed=True) * (images - images.mean((1, 2, 3), keepdim=True))
    if settings.noise:
        # The same in each channel, or a grey scan stored as RGB would gain colour.
        grain = normal_like(images[:, :1], generator)
        images = images + strength(settings.noise) * grain
    return images.clamp(0, 1)
