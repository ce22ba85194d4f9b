"""Teaching attention where to look, from the masks of the training images."""

import numpy as np
import torch
from torch import Tensor, nn

from capsnets.layers.backbone import padded_to
from capsnets.training.features import FeatureCache
from datamodules.load.batch import Batch
from datamodules.load.views import moved_as_in_view

_LEAST_CELLS = 0.3  # A step that drew less of the mask than this has nothing to point at.


class Guide:
    """A quarter of the heads are drawn to the mask. The others stay free, since what surrounds a lesion counts too."""

    def __init__(self, cache: FeatureCache) -> None:
        self._cache = cache
        self._known: dict[tuple[int, int], Tensor] = {}

    def _on_cells(self, mask: Tensor, frame: int, view: int) -> Tensor:
        mask = mask.nan_to_num()[None, None]
        if view:
            mask = moved_as_in_view(mask, self._cache.seed_of_view(frame, view))
        mask = padded_to(mask, self._cache.backbone.side)
        return nn.functional.adaptive_avg_pool2d(mask, self._cache.cells_a_side).flatten()

    def loss(self, batch: Batch, views: np.ndarray, cells: Tensor, shares: Tensor) -> Tensor:
        """`cells` [frames, drawn] are those that the step saw, and `shares` [frames, drawn, heads] their attention."""
        assert batch.read_masks is not None
        keys = list(zip(batch.ids.tolist(), views.tolist(), strict=True))
        if new := [key for key in keys if key not in self._known]:
            masks = batch.read_masks(np.array([frame for frame, _ in new]))
            self._known |= {key: self._on_cells(mask, *key) for key, mask in zip(new, masks, strict=True)}
        inside = torch.stack([self._known[key] for key in keys]).to(shares).gather(1, cells)
        found = (shares[..., : max(1, shares.shape[-1] // 4)] * inside[..., None]).sum(1)
        counts = (inside.sum(1) > _LEAST_CELLS).to(shares)
        return -(counts * (found + 1e-3).log().mean(1)).sum() / counts.sum().clamp_min(1)
