"""The features of a frozen backbone, computed once for a fit."""

import hashlib
import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from capsnets.layers.backbone import Backbone
from capsnets.models import Classifier, Output
from datamodules.options import Augmentation

log = logging.getLogger(__name__)

_MOST_BYTES = 2 * 2**30


def _keys(images: Tensor) -> list[bytes]:
    """Of the grey levels, since a GPU rounds their division by 255 otherwise than a CPU."""
    levels = (255 * images).round().to(torch.uint8).cpu().numpy()
    return [hashlib.sha1(image.tobytes(), usedforsecurity=False).digest() for image in levels]


class FeatureCache:
    """Finds an image by its pixels, since a batch does not say which images it holds.

    It is filled beforehand and in order, so that a resumed run has the same features to the last bit.
    """

    def __init__(self, model: Classifier) -> None:
        self.model = model
        self.features: dict[bytes, Tensor] = {}

    @torch.no_grad()
    def fill(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        device = next(self.model.parameters()).device
        for images, _ in batches:
            features = self.model.encode(images.to(device))
            if len(self.features) * features[0].nbytes > _MOST_BYTES:
                log.info(f"The features of {len(self.features):,} images are kept. The rest are computed at each step.")
                return
            self.features.update(zip(_keys(images), features, strict=True))

    def run(self, images: Tensor) -> Output:
        keys = _keys(images)
        if not all(key in self.features for key in keys):
            return self.model.run(images)
        return self.model.classify(torch.stack([self.features[key] for key in keys]))


def cache_features(model: Classifier, data: Any) -> FeatureCache | None:
    """If the backbone is frozen, and the datamodule's images are the same in each epoch."""
    if not (isinstance(model.stem, Backbone) and model.stem.is_frozen and hasattr(data, "splits")):
        return None
    if data.options.augment not in (None, Augmentation()):
        log.warning("Augmented images need new features at each step. With experiment=frozen they are computed once.")
        return None
    log.info("Computing the frozen backbone's features, once.")
    cache = FeatureCache(model)
    cache.fill(data.splits["train"])
    cache.fill(data.splits["val"])
    return cache
