"""Where a heat map looks, against regions that are known: masks, and the image's border."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.explain.outlines import Outline
from capsnets.models.base import border_mask
from capsnets.targets.base import Target


class Focus(NamedTuple):
    images: int
    share: float  # of the relevance
    area: float
    marked: int  # the images in which the region is not empty
    pointing: float | None  # how often the peak is inside, among those
    chance: float | None  # how often a random point would be

    def metrics(self, region: str) -> dict[str, float | None]:
        scores = {"share": self.share, "area": self.area, "pointing": self.pointing, "chance": self.chance}
        return {f"explain/{region}_{name}": value for name, value in (scores | {"images": self.marked}).items()}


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


def strengths(maps: Tensor, target: Target) -> Tensor:
    """What lowers a number counts as much as what raises it."""
    return maps.abs() if target.is_signed else maps


def mean_if_any(values: Tensor) -> float | None:
    return None if values.isnan().all() else float(values.nanmean())


class FocusTally:
    """Takes maps a batch at a time, and keeps four numbers of each."""

    def __init__(self) -> None:
        self._rows: dict[str, list[list[float]]] = defaultdict(list)

    def _count(self, region: str, maps: Tensor, masks: Tensor, chances: Tensor) -> None:
        # A peak in a slice with nothing marked is a miss, if another slice has something.
        hits = pointing(maps, masks).nan_to_num().masked_fill(chances == 0, torch.nan)
        columns = share_inside(maps, masks), masks.float().mean((1, 2)), hits, chances + 0 * hits
        self._rows[region] += torch.stack(columns, dim=1).tolist()

    def add(self, maps: Tensor, outlines: Mapping[int, Outline]) -> None:
        """`outlines` are known by their places in `maps`."""
        border = border_mask(maps.shape[-1]).expand_as(maps)
        self._count("border", maps, border, border.float().mean((1, 2)))
        if outlines:
            masks, chances = zip(*outlines.values(), strict=True)
            self._count("mask", maps[list(outlines)], torch.stack(masks), torch.tensor(chances))

    def result(self) -> dict[str, Focus]:
        found = {}
        for region, rows in self._rows.items():
            shares, areas, hits, chances = torch.tensor(rows).T
            means = mean_if_any(hits), mean_if_any(chances)
            found[region] = Focus(
                len(rows), float(shares.mean()), float(areas.mean()), int(hits.isfinite().sum()), *means
            )
        return found
