"""Whether heat maps find planted lesions, in a model that has learned to tell their kinds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.explain.assessment import BATCH, RANDOMISED_IMAGES, methods_for, predicted_classes, timed_maps
from capsnets.explain.faithfulness import rank_correlation, shuffle_weights
from capsnets.explain.lesions import KINDS, Planted
from capsnets.explain.methods import MODEL_FREE, attribute
from capsnets.explain.pointing import mean_if_any, pointing, share_inside
from capsnets.explain.trace import device_of
from capsnets.models import Classifier


class Localisation(NamedTuple):
    lesions: Planted  # the images that have one
    accuracy: dict[str, float]  # the model's, on each kind
    maps: dict[str, Tensor]  # by method
    metrics: dict[str, dict[str, float | None]]  # by method


def _by_kind(values: Tensor, kinds: Tensor) -> dict[str, float]:
    return {KINDS[kind]: float(values[kinds == kind].float().mean()) for kind in kinds.unique().tolist()}


def _shuffled_correlation(
    model: Classifier, images: Tensor, kinds: Tensor, maps: Tensor, method: str, rule: str
) -> float | None:
    """Each batch has a shuffle of its own, since one alone may agree or disagree with the model by chance."""
    batches = zip(*(part[:RANDOMISED_IMAGES].split(BATCH) for part in (images, kinds, maps)), strict=True)
    correlations = [
        rank_correlation(learned, attribute(shuffle_weights(model, seed), part, classes, method, rule), part)
        for seed, (part, classes, learned) in enumerate(batches)
    ]
    return mean_if_any(torch.cat(correlations))


def measure_localisation(
    model: Classifier, planted: Planted, methods: Sequence[str], rule: str, seed: int = 0
) -> Localisation:
    """Each map is for the lesion's own kind, and every lesion counts, whether the model saw it or not."""
    device = device_of(model)
    is_right = predicted_classes(model, planted.images.to(device)).cpu() == planted.kinds
    lesions = Planted(*(part[planted.kinds > 0] for part in planted))
    images = lesions.images.to(device)
    kinds = lesions.kinds.to(device)
    result = Localisation(lesions, _by_kind(is_right, planted.kinds), {}, {})
    torch.manual_seed(seed)
    for method in methods_for(model, methods):
        maps, seconds = timed_maps(model, images, kinds, method, rule)
        hits = _by_kind(pointing(maps, lesions.masks), lesions.kinds)
        metrics: dict[str, float | None] = {f"pointing/{kind}": share for kind, share in hits.items()}
        metrics["lesion_share"] = float(share_inside(maps, lesions.masks).mean())
        if method not in MODEL_FREE:
            metrics["randomised_correlation"] = _shuffled_correlation(model, images, kinds, maps, method, rule)
        result.maps[method] = maps.cpu()
        result.metrics[method] = metrics | {"seconds_per_image": seconds}
    return result
