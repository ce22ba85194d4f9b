"""Keypoints of thumbnails, each described in a way that mirroring, turning and cropping leave alone.

Positions are (x, y) from -1 to 1, as `grid_sample` takes them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from datamodules.progress import progress
from datamodules.read.blur import gaussian_blur
from datamodules.read.signatures import detail, gradients, standardise

_SIDES = 48, 40, 33  # a cropped copy at a small side has the scale of its original at a large one
_POINTS = 16  # at each side
_MARGIN = 4  # pixels
_RADIUS = 5.5  # pixels
_BLOCK = 64
_SQUARE = torch.cartesian_prod(*2 * [torch.linspace(-1, 1, 8)])
_DISC = functional.pad(_SQUARE[_SQUARE.norm(dim=1) < 1.1], (0, 1), value=1)  # [samples, 3]


class Keypoints(NamedTuple):
    descriptors: np.ndarray  # int8 [count, points, samples], of length 127, or zero where a picture has too few points
    poses: np.ndarray  # float32 [count, points, 2, 3]: the affine map from the unit disc to the patch


def _hessian(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    xx = padded[..., 1:-1, 2:] + padded[..., 1:-1, :-2] - 2 * images
    yy = padded[..., 2:, 1:-1] + padded[..., :-2, 1:-1] - 2 * images
    across = padded[..., 2:] - padded[..., :-2]
    return xx, yy, (across[..., 2:, :] - across[..., :-2, :]) / 4


def _peaks(fine: Tensor) -> tuple[Tensor, Tensor]:
    """The positions [count, points, 2] of the strongest blobs and saddles, and which of them are real."""
    xx, yy, xy = _hessian(gaussian_blur(fine, 1.5))
    response = (xx * yy - xy * xy).abs()[:, 0]
    side = response.shape[-1]
    inner = response[:, _MARGIN - 1 : 1 - _MARGIN, _MARGIN - 1 : 1 - _MARGIN]
    highest = inner[:, 2:].maximum(inner[:, 1:-1]).maximum(inner[:, :-2])
    highest = highest[..., 2:].maximum(highest[..., 1:-1]).maximum(highest[..., :-2])
    strength, place = (highest * (highest == inner[:, 1:-1, 1:-1])).flatten(1).topk(_POINTS)
    image = torch.arange(len(fine))[:, None]
    y, x = place // highest.shape[-1] + _MARGIN, place % highest.shape[-1] + _MARGIN

    def offset(dy: int, dx: int) -> Tensor:  # of the top of a parabola through three pixels
        before, after = response[image, y - dy, x - dx], response[image, y + dy, x + dx]
        return ((after - before) / (2 * (2 * strength - before - after).abs() + 1e-12)).clamp(-0.5, 0.5)

    return (2 * torch.stack([x + offset(0, 1), y + offset(1, 0)], -1) + 1) / side - 1, strength > 1e-6


def _axes(grey: Tensor, positions: Tensor) -> Tensor:
    """[count, points, 2, 2]. The first axis points uphill, and the second to the side where the slope grows."""
    coarse = gaussian_blur(grey, 3)
    derivatives = torch.cat([*gradients(coarse), *_hessian(coarse)], 1)
    x, y, xx, yy, xy = functional.grid_sample(derivatives, positions[:, None], align_corners=False)[:, :, 0].unbind(1)
    angle = torch.atan2(y, x)
    x, y = angle.cos(), angle.sin()
    hand = torch.where(x * y * (yy - xx) + (x * x - y * y) * xy > 0, 1, -1)
    return torch.stack([x, -y * hand, y, x * hand], -1).unflatten(-1, (2, 2))


def _describe(grey: Tensor, side: int) -> tuple[Tensor, Tensor]:
    grey = functional.interpolate(grey, (side, side), mode="bilinear", antialias=True)
    fine = detail(grey)
    positions, is_real = _peaks(fine)
    poses = torch.cat([_axes(grey, positions) * (2 * _RADIUS / side), positions[..., None]], -1)
    patches = functional.grid_sample(gaussian_blur(fine, 0.6), (poses @ _DISC.T).mT, align_corners=False)[:, 0]
    return (127 * functional.normalize(patches, dim=-1) * is_real[..., None]).round(), poses


def find_keypoints(thumbnails: np.ndarray, rows: np.ndarray) -> Keypoints:
    """The keypoints of `thumbnails[rows]`, which are read a block at a time."""
    shape = len(rows), len(_SIDES) * _POINTS
    found = Keypoints(np.empty((*shape, len(_DISC)), np.int8), np.empty((*shape, 2, 3), np.float32))
    for start in progress(range(0, len(rows), _BLOCK), "Looking for copies"):
        grey = standardise(thumbnails[rows[start : start + _BLOCK]])
        levels = [_describe(grey, side) for side in _SIDES]
        for whole, parts in zip(found, zip(*levels, strict=True), strict=True):
            whole[start : start + _BLOCK] = torch.cat(parts, 1).numpy()
    return found
