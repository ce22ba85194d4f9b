"""Whether each attribution method is true to the model, and what it costs."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.explain.faithfulness import (
    DEFAULT_BASELINE,
    area,
    deletion_curve,
    insertion_curve,
    rank_correlation,
    shuffle_weights,
)
from capsnets.explain.methods import MODEL_FREE, attribute
from capsnets.explain.pointing import mean_if_any, pointing
from capsnets.explain.trace import has_capsules
from capsnets.models import Classifier
from capsnets.models.wrapped import WrappedModule
from datamodules.progress import progress

log = logging.getLogger(__name__)

BATCH = 16
RANDOMISED_IMAGES = 64


class Removal(NamedTuple):
    """How the deletion and insertion curves take an image apart."""

    steps: int = 16
    baseline: str = DEFAULT_BASELINE
    patches: int = 8  # along each side


class Faithfulness(NamedTuple):
    maps: Tensor  # [images, height, width]
    curves: dict[str, Tensor]  # [images, steps + 1]: deletion, insertion, patch_deletion and patch_insertion
    metrics: dict[str, float | None]


def main_method(model: Classifier) -> str:
    if has_capsules(model):
        return "relevance_path"
    return "layer_integrated_gradients" if model.has_grid else "integrated_gradients_blur"


def methods_for(model: Classifier, methods: Iterable[str]) -> list[str]:
    """A model without capsules has no relevance path, and its own main method is measured in that place."""
    chosen = list(dict.fromkeys(main_method(model) if method == "relevance_path" else method for method in methods))
    if "grad_cam" in chosen and isinstance(model, WrappedModule) and not model.convolutions:
        log.warning("grad_cam is left out, since this model has no convolution.")
        chosen.remove("grad_cam")
    return chosen


@torch.no_grad()
def predicted_classes(model: Classifier, images: Tensor) -> Tensor:
    return torch.cat([model(part).argmax(1) for part in images.split(BATCH)])


def _maps(model: Classifier, images: Tensor, classes: Tensor, method: str, rule: str) -> Tensor:
    batches = zip(images.split(BATCH), classes.split(BATCH), strict=True)
    return torch.cat([attribute(model, part, targets, method, rule) for part, targets in batches])


def timed_maps(model: Classifier, images: Tensor, classes: Tensor, method: str, rule: str) -> tuple[Tensor, float]:
    """The maps, and the seconds that one took."""
    log.info(f"Measuring {method} on {len(images):,} images.")
    _maps(model, images[:1], classes[:1], method, rule)  # imports and compiles
    start = time.perf_counter()
    maps = _maps(model, images, classes, method, rule)
    maps.cpu()  # waits for a GPU
    return maps, (time.perf_counter() - start) / len(images)


def _curves(model: Classifier, images: Tensor, maps: Tensor, classes: Tensor, removal: Removal) -> dict[str, Tensor]:
    batches = list(zip(*(part.split(2 * BATCH) for part in (images, maps, classes)), strict=True))
    curves = {}
    for prefix, patches in ("", None), ("patch_", removal.patches):
        for name, curve in ("deletion", deletion_curve), ("insertion", insertion_curve):
            parts = [curve(model, x, heat, y, removal.steps, removal.baseline, patches) for x, heat, y in batches]
            curves[prefix + name] = torch.cat(parts).cpu()
    return curves


def measure_faithfulness(
    model: Classifier,
    images: Tensor,
    methods: Sequence[str],
    rule: str,
    removal: Removal,
    seed: int,
    masks: Mapping[int, Tensor],
) -> dict[str, Faithfulness]:
    """For the predicted classes. `masks` has [height, width] for each image that has one."""
    classes = predicted_classes(model, images)
    scrambled = shuffle_weights(model)
    few = slice(RANDOMISED_IMAGES)
    results = {}
    torch.manual_seed(seed)
    for method in progress(methods_for(model, methods), "Testing faithfulness", unit="method"):
        maps, seconds = timed_maps(model, images, classes, method, rule)
        curves = _curves(model, images, maps, classes, removal)
        metrics: dict[str, float | None] = {"seconds_per_image": seconds}
        metrics |= {f"{name}_auc": float(area(curve).mean()) for name, curve in curves.items()}
        if masks:
            metrics["pointing"] = mean_if_any(pointing(maps[list(masks)], torch.stack(list(masks.values()))))
        if method not in MODEL_FREE:
            unlearned = _maps(scrambled, images[few], classes[few], method, rule)
            blind = deletion_curve(model, images[few], unlearned, classes[few], removal.steps, removal.baseline).cpu()
            metrics["randomised_deletion_rise"] = float((area(blind) - area(curves["deletion"][few])).mean())
            metrics["randomised_correlation"] = mean_if_any(rank_correlation(maps[few], unlearned, images[few]))
        results[method] = Faithfulness(maps, curves, metrics)
    return results
