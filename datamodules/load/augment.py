"""Random changes to a whole batch at once, on its own device."""

import math

import torch
from torch import Tensor, nn

from datamodules.load.acquisition import vary_acquisition
from datamodules.load.sampling import Generators, uniform
from datamodules.options import Augmentation


def augment(images: Tensor, settings: Augmentation, generator: Generators) -> Tensor:
    if settings.shift or settings.rotate or settings.scale or settings.flip:
        images = _move(images, settings, generator)
    return vary_acquisition(images, settings, generator)


def _move(images: Tensor, settings: Augmentation, generator: Generators) -> Tensor:
    draws = uniform(5, images, generator)
    angle = math.radians(settings.rotate) * (2 * draws[0] - 1)
    zoom = 1 + settings.scale * (2 * draws[1] - 1)
    mirror = 1 - 2.0 * (draws[2] < 0.5 * settings.flip)
    # Whole pixels, so that a shift alone does not blur.
    across, down = ((draws[3:] * (2 * settings.shift + 1)).floor() - settings.shift) * 2 / images.shape[-1]
    cos, sin = angle.cos() / zoom, angle.sin() / zoom
    matrices = torch.stack([cos * mirror, -sin, across, sin * mirror, cos, down], dim=1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
