"""Integrated gradients of a class's log-odds, for the capsules and then through the stem for the pixels.

The baseline is a blurred copy of the image. A dark spot or a gap differs from it as much as a bright spot does.
On a backbone's fine grid they stop at the cells: a transformer's gradients for the pixels are noisy, and slow.
There the baseline is the image's mean cell, which needs no second pass of the backbone.
"""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsnets.explain.sample_slopes import FrameSlopes
from capsnets.explain.surround import field_of_view
from capsnets.explain.trace import has_capsules
from capsnets.layers.backbone import Backbone, padded_to
from capsnets.models import Classifier, Output
from capsnets.targets import target_of
from datamodules.read.blur import gaussian_blur

_BLUR = 1 / 8  # of the side: the copy keeps the anatomy's outline, and loses findings
_SMOOTHING = 1 / 20  # of the side: the two flanks of an edge cancel, and a finding's edges merge
_ROUTING_STEPS = 4
_STEM_STEPS = 3
_CELL_STEPS = 1  # Halfway, the head is not saturated yet, and more steps find no more lesions.


class Effects(NamedTuple):
    """On the log-odds of the class; negative where something speaks against it."""

    capsules: dict[str, Tensor]  # by layer: [batch, height, width, types]
    pixels: Tensor  # [batch, height, width]


def blurred_baseline(model: Classifier, images: Tensor) -> Tensor:
    """The blurred copy, made only of pixels that the model sees."""
    sigma = _BLUR * images.shape[-1]
    if model.visible is None:
        return gaussian_blur(images, sigma)
    return gaussian_blur(model.mask(images), sigma) / gaussian_blur(
        model.mask(torch.ones_like(images[:1])), sigma
    ).clamp_min(1e-6)


def smooth_effects(model: Classifier, effects: Tensor) -> Tensor:
    """Blur signed effects [batch, height, width].

    Zeros lie beyond the image. A mean over the pixels inside would double an effect at an edge, and again in a corner.
    """
    sigma = _SMOOTHING * effects.shape[-1]
    margin = math.ceil(3 * sigma)
    blurred = gaussian_blur(nn.functional.pad(effects, (margin,) * 4)[:, None], sigma)
    return model.mask(blurred[:, 0, margin:-margin, margin:-margin])


def _midpoints(start: Tensor, end: Tensor, steps: int) -> Iterator[Tensor]:
    """The midpoints of equal stretches. The slope at the end alone says little: a sure model is saturated there."""
    return (start.lerp(end, (step + 0.5) / steps).requires_grad_() for step in range(steps))


def _capsule_parts(model: Classifier, output: Output) -> list[tuple[str, Tensor]]:
    layers = output.layers if has_capsules(model) else {}
    return [(name, part) for name, parts in layers.items() if name != "stem" for part in parts]


def _through_routing(
    model: Classifier, start: Tensor, end: Tensor, classes: Tensor, steps: int, in_sample: FrameSlopes | None
) -> tuple[dict[str, Tensor], Tensor]:
    """Each capsule's effect as the stem's features go from `start` to `end`, and the features' mean slope."""
    by_step = []
    for features in _midpoints(start, end, steps):
        output = model.classify(features)
        parts = [part for _, part in _capsule_parts(model, output)]
        if in_sample:
            log_odds = in_sample.log_odds(output)
        else:
            log_odds = target_of(model).explained_odds(output.logits).gather(1, classes[:, None])
        by_step.append(torch.autograd.grad(log_odds.sum(), [features, *parts]))
    of_features, *of_parts = (torch.stack(slopes).mean(0) for slopes in zip(*by_step, strict=True))

    effects: dict[str, Tensor] = {}
    if not of_parts:
        return effects, of_features
    with torch.no_grad():
        before, after = (_capsule_parts(model, model.classify(features)) for features in (start, end))
    for (name, old), (_, new), slope in zip(before, after, of_parts, strict=True):
        effect = (slope * (new - old)).reshape(*new.shape[:4], -1).sum(-1)
        effects[name] = effects.get(name, 0) + effect
    return effects, of_features


def _through_stem(model: Classifier, start: Tensor, end: Tensor, slopes: Tensor) -> Tensor:
    """Autograd follows the stem's own weights, so shortcuts and attention need no rule of their own."""
    total = torch.zeros_like(end)
    for pixels in _midpoints(start, end, _STEM_STEPS):
        features = model.encode(pixels)
        (slope,) = torch.autograd.grad(features, pixels, slopes, allow_unused=True) if features.grad_fn else (None,)
        if slope is None:
            raise ValueError("No gradient passes through this model's stem. Explain it with the rule contribution.")
        total += slope
    return (total / _STEM_STEPS * (end - start)).sum(1)


def side_of_grid(model: Classifier) -> int:
    """A backbone pads its images to a whole number of cells."""
    return model.stem.side if isinstance(model.stem, Backbone) else model.input.size


def cells_in_view(model: Classifier, images: Tensor, features: Tensor) -> Tensor:
    """Returns [batch, 1, height, width], false for the cells that lie wholly in the black surround."""
    in_view = padded_to(field_of_view(model.mask(images)).to(features), side_of_grid(model))
    return nn.functional.adaptive_max_pool2d(in_view[:, None], features.shape[-1]) > 0


def _mean_cell_baseline(model: Classifier, images: Tensor, features: Tensor) -> Tensor:
    """Cells in the black surround stay as they are, and so have no effect.

    A transformer keeps notes on the whole image in its empty cells, but there is nothing to see in them.
    """
    is_seen = cells_in_view(model, images, features)
    mean = (features * is_seen).sum((2, 3), keepdim=True) / is_seen.sum((2, 3), keepdim=True)
    return torch.where(is_seen, mean, features)


def _spread(model: Classifier, cells: Tensor) -> Tensor:
    """Each cell's effect over the pixels around it."""
    size, side = model.input.size, side_of_grid(model)
    pixels = nn.functional.interpolate(cells[:, None], side, mode="bilinear")[:, 0] * cells[0].numel() / side**2
    inside = slice((side - size) // 2, (side - size) // 2 + size)
    return model.mask(pixels[:, inside, inside])


def integrate_effects(
    model: Classifier,
    images: Tensor,
    features: Tensor,
    classes: Tensor,
    by_cells: bool = False,
    in_sample: FrameSlopes | None = None,
) -> Effects:
    """`features` are `model.encode(images)`. A layer's effects, or the pixels', sum to about the whole change.

    With `in_sample`, the effects are on the log-odds of the samples that the images are frames of.
    """
    with torch.inference_mode(False), torch.enable_grad():  # callers often run without gradients
        images, features, classes = (tensor.detach().clone() for tensor in (images, features, classes))
        if next(model.parameters()).is_inference():
            model = copy.deepcopy(model)
        if by_cells:
            baseline = _mean_cell_baseline(model, images, features)
            capsules, slopes = _through_routing(model, baseline, features, classes, _CELL_STEPS, in_sample)
            return Effects(capsules, _spread(model, (slopes * (features - baseline)).sum(1)))
        with torch.no_grad():
            blurred = blurred_baseline(model, images)
            baseline = model.encode(blurred)
        capsules, slopes = _through_routing(model, baseline, features, classes, _ROUTING_STEPS, in_sample)
        return Effects(capsules, _through_stem(model, blurred, images, slopes))
