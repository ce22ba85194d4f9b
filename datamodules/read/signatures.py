"""Thumbnails of pictures, and their fine detail, which rescaling, recompression and brightening leave alone."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from datamodules.read.blur import gaussian_blur

SIDE = 48
_NOISE = 0.01  # detail below this share of the picture's contrast stays faint


def thumbnail(picture: Image.Image) -> np.ndarray:
    """uint8 [SIDE, SIDE]. It is squashed, so that a stretched copy has the same one."""
    grey = picture if picture.mode == "L" else picture.convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.LANCZOS))


def standardise(thumbnails: np.ndarray) -> Tensor:
    """float32 [count, 1, SIDE, SIDE], each with a mean of zero and a standard deviation of one."""
    grey = torch.from_numpy(np.array(thumbnails, np.float32).reshape(-1, 1, SIDE, SIDE))
    grey -= grey.mean((2, 3), keepdim=True)
    return grey / (grey.square().mean((2, 3), keepdim=True).sqrt() + 1e-3)


def detail(grey: Tensor, band: tuple[float, float] = (0.7, 1.6), window: float = 3) -> Tensor:
    """The difference of two blurs, divided by its strength in a `window` around each pixel.

    All chest X-rays share their coarse shapes, so only fine detail tells them apart. After the division, a frame or
    a caption counts for no more than its area.
    """
    fine = gaussian_blur(grey, band[0]) - gaussian_blur(grey, band[1])
    return fine * (gaussian_blur(fine.square(), window) + _NOISE**2).rsqrt()


def gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """The change from each pixel's left neighbour to its right one, and from its upper to its lower one."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    return padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]


def signatures_of(thumbnails: np.ndarray) -> np.ndarray:
    """int8 [count, 256], to be compared by their cosine. A blank picture's is zero."""
    pooled = functional.avg_pool2d(detail(standardise(thumbnails)), SIDE // 16).flatten(1).numpy()
    pooled -= pooled.mean(1, keepdims=True)
    return np.rint(127 * pooled / (np.abs(pooled).max(1, keepdims=True) + 1e-6)).astype(np.int8)
