"""The steps of a head on a frozen backbone's cached features, with their views and masks."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnets.layers.attention import Attention, training_cells
from capsnets.models import Classifier, Output
from capsnets.models.with_parts import WithParts
from capsnets.training.features import FeatureCache, frozen_backbone
from capsnets.training.guide import Guide
from capsnets.training.recipe import Recipe
from datamodules.load.batch import Batch
from datamodules.load.subset import Subset
from datamodules.options import GUIDE, Augmentation

log = logging.getLogger(__name__)

_SHARE_OF_VIEWS = 0.4  # of the frames in a step


class Aids(NamedTuple):
    """What a head learns from, beside the images and their labels."""

    views: int
    is_guided: bool


def _attention_of(model: Classifier) -> Attention | None:
    layers = model.modules() if isinstance(model, WithParts) else ()
    return next((layer for layer in layers if isinstance(layer, Attention)), None)


def aids_for(model: Classifier, recipe: Recipe, train: Subset) -> Aids:
    """Both need a frozen backbone's cache, and images that stay as they are. One that was asked for must be used."""
    manifest, options = train.manifest, train.manifest.options
    is_cached = frozen_backbone(model) is not None and (options.augment or Augmentation()) == Augmentation()
    can_be_guided = bool(is_cached and _attention_of(model) and recipe.guide)
    needs = "vmg_pretrained or pretrained, with a frozen backbone and no data.augment"
    if recipe.views not in (0, "auto") and not is_cached:
        raise ValueError(f"recipe.views is for {needs}. Leave it out.")
    if recipe.guide and not isinstance(model, WithParts):
        raise ValueError(f"recipe.guide is for {needs}. Leave it out.")
    if options.masks == GUIDE and not can_be_guided:
        raise ValueError(f"data.masks=guide teaches the attention of {needs}. Use such a model, or data.masks=crop.")
    return Aids(recipe.views_for(train) if is_cached else 0, can_be_guided and manifest.offers_masks)


class FrozenSteps:
    def __init__(self, model: Classifier, cache: FeatureCache, recipe: Recipe, train: Subset) -> None:
        self.model, self.cache, self._attention = model, cache, _attention_of(model)
        self.views, is_guided = aids_for(model, recipe, train)
        self._guide, self._guide_weight = Guide(cache) if is_guided else None, recipe.guide
        cache.fill(model, train, self.views)

    def features(self, batch: Batch, view: int = 0) -> Tensor:
        features = self.cache.of_filled(self.model, batch, np.full(len(batch.ids), view))
        return features if self.model.takes_half_precision else features.float()

    def step(self, batch: Batch) -> tuple[Output, Tensor | None]:
        """Returns the output for a random view of each frame, and any loss for looking beside the masks."""
        model, count, views = self.model, len(batch.ids), np.zeros(len(batch.ids), int)
        if self.views:
            is_view = torch.rand(count, device="cpu") < _SHARE_OF_VIEWS
            views = (is_view * torch.randint(1, 1 + self.views, (count,), device="cpu")).numpy()
        if self._attention is None:
            return model.classify(self.cache.of_filled(model, batch, views).float()), None
        cells = training_cells(count, self.cache.cells_a_side**2, batch.device)
        output = model.classify(self.cache.of_cells(model, batch, views, cells, self._attention.training_dtype))
        if self._guide is None or batch.read_masks is None:
            return output, None
        assert isinstance(model, WithParts)
        return output, self._guide_weight * self._guide.loss(batch, views, cells, model.attention_shares(output))


def frozen_steps(model: Classifier, recipe: Recipe, train: Subset | None) -> FrozenSteps | None:
    """There are such steps if the backbone is frozen, and the datamodule's images come again in each epoch."""
    if (backbone := frozen_backbone(model)) is None or train is None:
        return None
    if replace(train.manifest.options.augment or Augmentation(), flip=False) != Augmentation():
        log.warning("Augmented images need new features at each step. Without data.augment they are computed once.")
        return None
    return FrozenSteps(model, FeatureCache(backbone, train.manifest.options), recipe, train)
