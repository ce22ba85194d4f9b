"""Removed pixels filled in from those around them, so that a gap shows neither its content nor a colour of its own."""

import torch
from torch import Tensor, nn

_RELAXATIONS = 4


def _neighbours_mean(images: Tensor) -> Tensor:
    return nn.functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def _filled(values: Tensor, is_known: Tensor, mean: Tensor) -> Tensor:
    """Fills a copy of half the size first, since relaxing alone would take many steps to cross a wide gap."""
    if values.shape[-2:] == (1, 1):
        return torch.where(is_known, values, mean)
    known = is_known.to(values.dtype)
    totals, shares = (nn.functional.avg_pool2d(part, 2, ceil_mode=True) for part in (values * known, known))
    coarse = _filled(totals / shares.clamp_min(1e-6), shares > 0, mean)
    filled = torch.where(is_known, values, nn.functional.interpolate(coarse, values.shape[-2:], mode="bilinear"))
    for _ in range(_RELAXATIONS):
        filled = torch.where(is_known, values, _neighbours_mean(filled))
    return filled


def fill_from_neighbours(images: Tensor, is_kept: Tensor) -> Tensor:
    """Each pixel outside `is_kept` [batch, 1, height, width] becomes about the mean of its neighbours.

    An image of which nothing is kept becomes its mean colour.
    """
    return _filled(images, is_kept, images.mean((2, 3), keepdim=True))
