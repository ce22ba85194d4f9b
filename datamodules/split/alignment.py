"""Lays one thumbnail on another, and measures how well their fine detail agrees."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from datamodules.read.blur import gaussian_blur
from datamodules.read.signatures import SIDE, detail, gradients, standardise

_STEPS = 16
_STRIDE = 1.3  # a plain step falls short while the pictures are far apart
_INSIDE = 0.94  # blurs are untrue nearer to the border
_HOPELESS = 0.6  # the correlation of the coarse detail, below which the fine detail is not looked at


@cache
def _grid(side: int) -> Tensor:
    """[3, side * side]: each pixel's x and y from -1 to 1, and a one."""
    steps = (2 * torch.arange(side) + 1) / side - 1
    return torch.stack([*torch.meshgrid(steps, steps, indexing="xy"), torch.ones(side, side)]).flatten(1)


def _warp(images: Tensor, maps: Tensor, side: int, mode: str = "bilinear") -> tuple[Tensor, Tensor]:
    """The images as the maps see them [count, 1, side, side], and the pixels that both pictures show."""
    positions = maps @ _grid(side)
    grid = positions.mT.unflatten(1, (side, side))
    warped = functional.grid_sample(images, grid, mode, "border", align_corners=False)
    shared = positions.abs().amax(1).maximum(_grid(side)[:2].abs().amax(0)) < _INSIDE
    return warped, shared.float().view_as(warped)


def _refine(first: Tensor, second: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Better maps, by Lucas and Kanade's method at half the size, and the correlation that they reach."""
    side = SIDE // 2
    first, second = (gaussian_blur(detail(grey), 0.8) for grey in (first, second))
    first, dx, dy = (functional.avg_pool2d(image, 2).flatten(2) for image in (first, *gradients(first)))
    jacobian = torch.cat([dx * _grid(side), dy * _grid(side)], 1) * (SIDE / 4)  # [count, 6, pixels]
    for _ in range(_STEPS):
        warped, shared = (image.flatten(2) for image in _warp(second, maps, side))
        inside = jacobian * shared
        step = torch.linalg.solve(inside @ jacobian.mT + torch.eye(6), inside @ (warped - first).mT)
        maps = maps - _STRIDE * maps[..., :2] @ step.view(-1, 2, 3)
    return maps, functional.cosine_similarity(first * shared, warped * shared, dim=2)[:, 0]


def _texture_agreement(first: Tensor, second: Tensor, shared: Tensor) -> Tensor:
    """Only changes along the edges count. Any two ribs, or two strokes of a pen, agree across their edges."""
    first, second = (detail(grey, (0.8, 1.6), window=2) for grey in (first, second))
    x, y = gradients((first + second) / 2)
    angle = torch.atan2(gaussian_blur(2 * x * y, 2), gaussian_blur(x * x - y * y, 2)) / 2
    cos, sin = angle.cos(), angle.sin()
    common, differing = (
        ((dy * cos - dx * sin).square() * shared).mean((1, 2, 3))
        for dx, dy in ((x, y), gradients((first - second) / 2))
    )
    return torch.stack([(common - differing) / (common + differing + 1e-6), common - differing], 1)


def agreement(first: np.ndarray, second: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """How well pairs of thumbnails agree once they are aligned.

    Args:
        first: uint8 [count, SIDE, SIDE].
        second: Likewise.
        maps: float32 [count, 2, 3], rough affine maps from positions in `first` to those in `second`.

    Returns:
        [count, 2]: the correlation of their texture, and its covariance. The covariance is small for simple pictures
        and for a small overlap, where even a high correlation may be chance.
    """
    fixed, moving = standardise(first), standardise(second)
    refined, coarse = _refine(fixed, moving, torch.from_numpy(maps))
    scores = torch.zeros(len(maps), 2)
    if (hopeful := coarse > _HOPELESS).any():
        scores[hopeful] = _texture_agreement(fixed[hopeful], *_warp(moving[hopeful], refined[hopeful], SIDE, "bicubic"))
    return scores.numpy()
