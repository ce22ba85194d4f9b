"""The steps of a head on a frozen backbone's cached features, with their views and masks."""

import logging
from dataclasses import replace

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
from datamodules.options import GUIDE, Augmentation, DataOptions

log = logging.getLogger(__name__)

_SHARE_OF_VIEWS = 0.4  # of the frames in a step


class FrozenSteps:
    def __init__(self, model: Classifier, cache: FeatureCache, recipe: Recipe, train: Subset) -> None:
        self.model, self.cache = model, cache
        self.views = recipe.views_for(train)
        self.draws_cells = isinstance(model, WithParts) and any(isinstance(part, Attention) for part in model.modules())
        is_guided = self.draws_cells and recipe.guide and train.manifest.offers_masks
        self.guide, self._guide_weight = Guide(cache) if is_guided else None, recipe.guide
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
        if not self.draws_cells:
            return model.classify(self.cache.of_filled(model, batch, views).float()), None
        cells = training_cells(count, self.cache.cells_a_side**2, batch.device)
        output = model.classify(self.cache.of_filled(model, batch, views, cells))
        if self.guide is None or batch.read_masks is None:
            return output, None
        assert isinstance(model, WithParts)
        return output, self._guide_weight * self.guide.loss(batch, views, cells, model.attention_shares(output))


def frozen_steps(model: Classifier, recipe: Recipe, train: Subset | None) -> FrozenSteps | None:
    """There are such steps if the backbone is frozen, and the datamodule's images come again in each epoch."""
    steps, backbone = None, frozen_backbone(model)
    if backbone is not None and train is not None:
        augment = train.manifest.options.augment or Augmentation()
        if replace(augment, flip=False) == Augmentation():
            recipe = replace(recipe, views=0, guide=0.0) if augment.flip else recipe
            steps = FrozenSteps(model, FeatureCache(backbone, train.manifest.options), recipe, train)
        else:
            log.warning("Augmented images need new features at each step. Without data.augment they are computed once.")
    return steps


def require_used(model: Classifier, recipe: Recipe, options: DataOptions) -> None:
    """Views and masks that the user asked for need a frozen backbone's cache, and images that stay as they are."""
    is_cached = frozen_backbone(model) is not None and (options.augment or Augmentation()) == Augmentation()
    needs = "vmg_pretrained or pretrained, with a frozen backbone and no data.augment"
    if recipe.views not in (0, "auto") and not is_cached:
        raise ValueError(f"recipe.views is for {needs}. Leave it out.")
    has_attention = any(isinstance(layer, Attention) for layer in model.modules())
    if options.masks == GUIDE and not (is_cached and has_attention and recipe.guide):
        raise ValueError(f"data.masks=guide teaches the attention of {needs}. Use such a model, or data.masks=crop.")
