"""The heat maps that a user sees: of a model or an ensemble, for single frames and for all frames of a sample."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capsnets.explain.assessment import BATCH, main_method
from capsnets.explain.methods import attribute, within_view
from capsnets.explain.relevance import DEFAULT_RULE, RelevancePath
from capsnets.models import Classifier
from capsnets.targets import target_of
from datamodules.load.batch import as_floats

_SHARE_POWER = 0.25  # Shares follow the odds, and those of a sure model would leave all slices but one dark.


def heatmaps_of(
    models: Sequence[Classifier],
    images: Tensor,
    classes: Tensor,
    method: str | None = None,
    rule: str = DEFAULT_RULE,
    first: RelevancePath | None = None,
) -> Tensor:
    """An ensemble's map is the mean of its members' maps, each scaled alike. The `first` one's path may be at hand."""
    known = [within_view(models[0], images, first.heatmap)] if first else []
    others = (attribute(model, images, classes, method or main_method(model), rule) for model in models[len(known) :])
    maps = torch.stack([*known, *others])
    scales = maps.abs().mean((2, 3), keepdim=True).clamp_min(1e-20)
    return maps[0] if len(maps) == 1 else (maps / scales * scales.mean(0)).mean(0)


def scaled_to_shares(maps: Tensor, shares: Tensor, is_signed: bool) -> Tensor:
    """Each frame's peak rises with its share, so a sample's peak is in the frame that decided.

    An even map says that nothing in its frame speaks for the class, and stays dark.
    """
    maps = maps if is_signed else maps.relu()
    peaks = maps.abs().amax((1, 2))
    is_even = maps.abs().masked_fill(maps == 0, torch.inf).amin((1, 2)) >= peaks
    return maps * torch.where(is_even, 0, (shares / shares.max()) ** _SHARE_POWER / peaks)[:, None, None]


def frame_heatmaps(
    models: Sequence[Classifier],
    pixels: np.ndarray,
    shares: np.ndarray,
    explained: int,
    method: str | None = None,
    rule: str = DEFAULT_RULE,
) -> Tensor:
    """Returns [frames, size, size] for a sample's uint8 frames and their shares in the class that is explained."""
    chunks = (as_floats(pixels[start : start + BATCH]) for start in range(0, len(pixels), BATCH))
    maps = [heatmaps_of(models, chunk, torch.full((len(chunk),), explained), method, rule) for chunk in chunks]
    return scaled_to_shares(torch.cat(maps), torch.tensor(shares).float(), target_of(models[0]).is_signed)
