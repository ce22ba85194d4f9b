"""A view is an image as another scanner might have shown it. A seed fixes it, so that its features can be cached."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

_ZOOM = 0.7, 1.15
_ASPECT = 0.15  # as a logarithm
_TURN = 0.12  # radians
_GAMMA = 0.6, 1.35
_CONTRAST = 0.45, 1.0
_BRIGHTNESS = 0.7, 1.1
_RESOLUTION = 0.45, 1.0
_NOISE = 0.04


def _moved(image: Tensor, random: np.random.Generator) -> Tensor:
    zoom, aspect = np.exp([random.uniform(*np.log(_ZOOM)), random.uniform(-_ASPECT, _ASPECT)])
    turn = random.uniform(-_TURN, _TURN)
    across, down = 0.8 * abs(1 - 1 / zoom) * random.uniform(-1, 1, 2)  # What was in view stays there, or fills it.
    cos, sin = np.cos(turn) / zoom, np.sin(turn) / zoom
    matrix = torch.tensor([[[cos * aspect, -sin, across], [sin, cos / aspect, down]]]).to(image)
    grid = nn.functional.affine_grid(matrix, list(image.shape), align_corners=False)
    return nn.functional.grid_sample(image, grid, align_corners=False)


def _view(image: Tensor, random: np.random.Generator) -> Tensor:
    side = image.shape[-1]
    # The bars beside an oblong picture stay black.
    field = (image.amax((1, 2), keepdim=True) > 0) & (image.amax((1, 3), keepdim=True) > 0)
    moved = _moved(torch.cat([image, field.to(image)], 1), random)
    image, field = moved[:, :-1].clamp(0, 1) ** np.exp(random.uniform(*np.log(_GAMMA))), moved[:, -1:]
    mean = image.mean() / field.mean().clamp_min(1e-6)
    image = random.uniform(*_BRIGHTNESS) * mean + random.uniform(*_CONTRAST) * (image - mean)
    coarse = round(side * random.uniform(*_RESOLUTION))
    image = nn.functional.interpolate(image, coarse, mode="bilinear", antialias=True)
    grain = torch.from_numpy(random.normal(0, random.uniform(0, _NOISE), (coarse, coarse))).to(image)
    return (field * nn.functional.interpolate(image + grain, side, mode="bilinear")).clamp(0, 1)


def views_of(images: Tensor, seeds: Sequence[int]) -> Tensor:
    """Nothing is mirrored, since left and right may matter."""
    pairs = zip(images.cpu().split(1), map(np.random.default_rng, seeds), strict=True)
    return torch.cat([_view(*pair) for pair in pairs]).to(images.device)


def moved_as_in_view(mask: Tensor, seed: int) -> Tensor:
    """Takes and returns [1, 1, side, side]."""
    return _moved(mask, np.random.default_rng(seed))
