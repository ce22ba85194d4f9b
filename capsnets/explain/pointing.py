"""Where a heat map looks, against regions that are known: masks, and the image's border."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.models.base import border_mask


class Focus(NamedTuple):
    images: int
    share: float  # of the relevance
    area: float
    pointing: float | None = None  # how often the peak is inside, among the images where the region is not empty


def _normalised(masks: Tensor) -> Tensor:
    """From 0 to 1, whether the file had 1 or 255 for inside."""
    masks = masks.float()
    return masks / masks.amax((1, 2), keepdim=True).clamp_min(1)


def share_inside(maps: Tensor, masks: Tensor) -> Tensor:
    """For each image, the share of its positive relevance. Both are [batch, height, width]."""
    relevance = maps.cpu().relu() + 1e-30
    return (relevance / relevance.sum((1, 2), keepdim=True) * _normalised(masks)).sum((1, 2))


def pointing(maps: Tensor, masks: Tensor) -> Tensor:
    """For each image, 1 if the map's peak is inside the mask, with no tolerance, and NaN if the mask is empty.

    Tied peaks share the point, so a flat map scores as chance does.
    """
    maps = maps.cpu()
    inside = _normalised(masks) >= 0.5
    peaks = maps == maps.amax((1, 2), keepdim=True)
    hits = (peaks & inside).sum((1, 2)) / peaks.sum((1, 2))
    return torch.where(inside.flatten(1).any(1), hits, torch.nan)


def mean_if_any(values: Tensor) -> float | None:
    return None if values.isnan().all() else float(values.nanmean())


class FocusTally:
    """Takes maps a batch at a time, and keeps three numbers of each."""

    def __init__(self) -> None:
        self._rows: dict[str, list[list[float]]] = defaultdict(list)

    def _count(self, region: str, maps: Tensor, masks: Tensor) -> None:
        columns = share_inside(maps, masks), _normalised(masks).mean((1, 2)), pointing(maps, masks)
        self._rows[region] += torch.stack(columns, dim=1).tolist()

    def add(self, maps: Tensor, masks: Mapping[int, Tensor]) -> None:
        """`masks` has [1, height, width] for each image that has one, by its place in `maps`."""
        self._count("border", maps, border_mask(maps.shape[-1]).expand_as(maps))
        if masks:
            self._count("mask", maps[list(masks)], torch.cat(list(masks.values())))

    def result(self) -> dict[str, Focus]:
        columns = {region: torch.tensor(rows).T for region, rows in self._rows.items()}
        return {
            region: Focus(len(shares), float(shares.mean()), float(areas.mean()), mean_if_any(hits))
            for region, (shares, areas, hits) in columns.items()
        }
