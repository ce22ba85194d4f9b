"""Every attribution method behind one call."""

from functools import partial

import torch
from torch import Tensor, nn

from capsnets.checks import require_choice
from capsnets.explain.integrated_gradients import integrate_effects, smooth_effects
from capsnets.explain.relevance import DEFAULT_RULE, relevance_path, target_classes
from capsnets.explain.surround import field_of_view
from capsnets.explain.trace import device_of, require_explainable
from capsnets.models import Classifier
from capsnets.models.cnn import ConvNet
from capsnets.models.wrapped import WrappedModule
from capsnets.targets import target_of

METHODS = ("relevance_path", "random", "edges", "intensity", "integrated_gradients", "grad_cam", "occlusion")
EVERY_METHOD = (*METHODS, "integrated_gradients_blur", "layer_integrated_gradients")
MODEL_FREE = ("random", "edges", "intensity")
_INTEGRATION_STEPS = 50


def _edges(images: Tensor) -> Tensor:
    """The Sobel gradient's magnitude."""
    kernel = images.new_tensor([[1, 2, 1], [0, 0, 0], [-1, -2, -1]])
    grey = nn.functional.pad(images.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    return nn.functional.conv2d(grey, torch.stack([kernel, kernel.T])[:, None]).norm(dim=1)


def within_view(model: Classifier, images: Tensor, maps: Tensor) -> Tensor:
    """Takes back what smoothing has carried from a backbone's cells into the black surround."""
    if not model.has_grid:
        return maps
    inside = maps * field_of_view(images)
    total, kept = (part.abs().sum((1, 2), keepdim=True) for part in (maps, inside))
    return inside * total / kept.clamp_min(1e-20)


def explained_values(model: Classifier, images: Tensor) -> Tensor:
    """Returns [batch, names]: the probability that each name's map is about, or a number on the model's own scale."""
    target = target_of(model)
    odds = target.explained_odds(model(images))
    return odds if target.is_signed else odds.sigmoid()


@torch.no_grad()
def _signed_effects(model: Classifier, images: Tensor, classes: Tensor | int | None, by_cells: bool) -> Tensor:
    """These have the relevance path's own baseline and smoothing, and need no capsules."""
    if by_cells and isinstance(model, WrappedModule):
        raise ValueError("A plain module shows no layer's cells. Use integrated_gradients.")
    pixels = images.to(device_of(model))
    effects = integrate_effects(model, pixels, model.encode(pixels), target_classes(model, pixels, classes), by_cells)
    return within_view(model, pixels, smooth_effects(model, effects.pixels)).to(images.device, torch.float32)


def _captum(method: str, model: Classifier, images: Tensor, classes: Tensor) -> Tensor:
    from captum.attr import IntegratedGradients, LayerGradCam, Occlusion

    probabilities = partial(explained_values, model)
    channels, size = model.input
    batch = max(64 if size <= 64 else 16, len(images))
    if method == "integrated_gradients":
        return IntegratedGradients(probabilities).attribute(
            images, target=classes, n_steps=_INTEGRATION_STEPS, internal_batch_size=batch
        )
    if method == "occlusion":
        patch, stride = size // 8, max(1, size // 16)
        return Occlusion(probabilities).attribute(
            images, (channels, patch, patch), (channels, stride, stride), 0, classes, None, batch // len(images)
        )
    last_convolution = model.hidden if isinstance(model, ConvNet) else model.stem
    if isinstance(model, WrappedModule):
        last_convolution = model.last_convolution()
    coarse = LayerGradCam(model, last_convolution).attribute(
        images, classes, relu_attributions=not target_of(model).is_signed
    )
    return nn.functional.interpolate(coarse, (size, size), mode="bilinear")


def attribute(
    model: Classifier,
    images: Tensor,
    classes: Tensor | int | None = None,
    method: str = "relevance_path",
    rule: str = DEFAULT_RULE,
) -> Tensor:
    """Compute heat maps, which show how much each pixel counts in favour of a class.

    Args:
        model: Any model in evaluation mode. Only `relevance_path` needs capsules.
        images: Floats in [0, 1], of shape [batch, channels, size, size], on any device.
        classes: The number of the class to explain, for all images or for each. The default is the predicted class.
        method: `relevance_path`, `integrated_gradients`, `integrated_gradients_blur`, `layer_integrated_gradients`,
            `grad_cam` or `occlusion`. `random`, `edges` and `intensity` are controls that do not use the model.
        rule: The rule of `relevance_path`.

    Returns:
        Heat maps of shape [batch, size, size], on the images' device. For a number, positive values raise the answer
        and negative ones lower it.
    """
    require_choice("method", method, EVERY_METHOD)
    if method in MODEL_FREE:
        grey = images.mean(1)
        return _edges(images) if method == "edges" else grey if method == "intensity" else torch.rand_like(grey)
    is_signed = target_of(model).is_signed
    classes = 0 if is_signed and classes is None else classes
    if method == "relevance_path" and is_signed:  # The path's own map keeps only what raises the answer.
        require_explainable(model)
        if rule != DEFAULT_RULE:
            raise ValueError(f"The rule {rule} cannot show what lowers a number. Leave the rule out.")
        return _signed_effects(model, images, classes, model.has_grid)
    if method in ("integrated_gradients_blur", "layer_integrated_gradients"):
        return _signed_effects(model, images, classes, by_cells=method == "layer_integrated_gradients")
    if method == "relevance_path":
        return within_view(model, images, relevance_path(model, images, classes, rule).heatmap)
    with torch.inference_mode(False):  # as inside Lightning's test_step, where gradients would fail
        pixels = images.detach().to(device_of(model), copy=True)
        maps = _captum(method, model, pixels, target_classes(model, pixels, classes).clone())
        return maps.detach().sum(1).to(images.device, torch.float32)
