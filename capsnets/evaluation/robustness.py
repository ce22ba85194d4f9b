"""Accuracy and uncertainty as images are distorted more and more."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsnets.uncertainty.predictor import Predictor
from datamodules.load.batch import Batch
from datamodules.load.subset import Subset
from datamodules.read.blur import gaussian_blur

Robustness = dict[str, dict[float, dict[str, float]]]  # by distortion, level and measure


def _warp(images: Tensor, matrices: Tensor) -> Tensor:
    grid = nn.functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, align_corners=False)


def rotate(images: Tensor, degrees: float, generator: torch.Generator) -> Tensor:
    """Turns each image one way or the other."""
    angle = math.radians(degrees) * (2 * torch.randint(2, (len(images),), generator=generator) - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros(len(images))
    return _warp(images, torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3))


def distort(images: Tensor, amount: float, generator: torch.Generator) -> Tensor:
    """Moves each entry of the affine matrix by up to `amount`: scale, shear, rotation and shift at once."""
    return _warp(images, torch.eye(2, 3) + amount * (2 * torch.rand(len(images), 2, 3, generator=generator) - 1))


def add_noise(images: Tensor, sigma: float, generator: torch.Generator) -> Tensor:
    return (images + sigma * torch.randn(images.shape, generator=generator)).clamp(0, 1)


def resample(images: Tensor, loss: float, generator: torch.Generator) -> Tensor:
    """Shrinks the side by the fraction `loss` and restores it, as other software might have stored the scan."""
    side = images.shape[-1]
    smaller = nn.functional.interpolate(images, round(side * (1 - loss)), mode="bicubic", antialias=True)
    return nn.functional.interpolate(smaller, side, mode="bicubic", antialias=True).clamp(0, 1)


def change_gamma(images: Tensor, amount: float, generator: torch.Generator) -> Tensor:
    """Raises each image to the power 1 + `amount`, or to its inverse."""
    direction = 2 * torch.randint(2, (len(images), 1, 1, 1), generator=generator) - 1
    return images ** ((1.0 + amount) ** direction)


class Distortion(NamedTuple):
    apply: Callable[[Tensor, float, torch.Generator], Tensor]
    levels: tuple[float, ...]
    unit: str


DISTORTIONS = {
    "rotation": Distortion(rotate, (10, 20, 30, 45, 90), "degrees"),
    "affine": Distortion(distort, (0.1, 0.2, 0.3, 0.45), "largest change to the matrix"),
    "noise": Distortion(add_noise, (0.025, 0.05, 0.1, 0.2), "standard deviation"),
    "blur": Distortion(
        lambda x, sigma, _: gaussian_blur(x, sigma * x.shape[-1] / 32), (0.5, 1, 2, 3), "sigma, in 1/32 of the side"
    ),
    "resampling": Distortion(resample, (0.1, 0.25, 0.5), "fraction of the side lost"),
    "gamma": Distortion(change_gamma, (0.25, 0.5, 1), "power, less one"),
}
# Changes that two scanners differ by, with the augmentations that teach a model to ignore them.
_OF_SCANNERS = {"resampling": ("blur", "sharpen", "resolution"), "gamma": ("gamma", "contrast")}
_TOLERATED_FALL = 0.02
_FEWEST_LOST_IMAGES = 5  # fewer may be chance


def measure_robustness(predictor: Predictor, test: Subset) -> Robustness:
    """`test` is gone through once for each level."""

    def measure(distortion: Distortion | None = None, level: float = 0) -> dict[str, float]:
        generator = torch.Generator().manual_seed(0)
        batches = (
            batch.altered(lambda x: distortion.apply(x, level, generator)) if distortion else batch
            for batch in map(Batch.of, test)
        )
        draws, labels = predictor.draw_all(batches)
        prediction = predictor.interpret(draws)
        values = {"flagged": prediction.ood}
        values |= {"aleatoric": prediction.uncertainty.aleatoric, "epistemic": prediction.uncertainty.epistemic}
        score = dict([predictor.target.decision_score(prediction.classes, labels)])
        return score | {name: float(value.double().mean()) for name, value in values.items()}

    clean = measure()
    return {
        kind: {0.0: clean} | {level: measure(distortion, level) for level in distortion.levels}
        for kind, distortion in DISTORTIONS.items()
    }


def scanner_warnings(results: Robustness, images: int) -> list[str]:
    """Warns where accuracy hangs on the mildest resampling or change of gamma. `images` is how many were scored."""
    warnings = []
    for kind, cures in _OF_SCANNERS.items():
        score, clean = next(iter(results[kind][0.0].items()))
        changed = results[kind][DISTORTIONS[kind].levels[0]][score]
        if clean - changed > _TOLERATED_FALL and round((clean - changed) * images) >= _FEWEST_LOST_IMAGES:
            settings = ", ".join(f"data.augment.{cure}" for cure in cures)
            warnings.append(
                f"{score.replace('_', ' ').capitalize()} falls from {clean:.1%} to {changed:.1%} under a slight "
                f"change of {kind}, so it may not hold on another scanner's images. "
                f"Train with more of {settings}."
            )
    return warnings
