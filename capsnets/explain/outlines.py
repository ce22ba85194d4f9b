"""The masks that users have drawn, on the frames that a model saw."""

import logging
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnets.explain.surround import field_of_view
from datamodules.load.batch import as_floats
from datamodules.load.stream import ReadSample
from datamodules.manifest import Manifest
from datamodules.read.depth import UnreadableImage
from datamodules.read.files import mask_of
from datamodules.read.unread import UnreadScan

log = logging.getLogger(__name__)


class Outline(NamedTuple):
    inside: Tensor  # [size, size] of booleans, on the frame that is shown
    chance: float  # that a random point in the scan's field of view is inside; zero if no frame has anything marked


def with_masks(manifest: Manifest, row: int) -> UnreadScan:
    """A file that was named by itself may have a mask beside it that no listing has found."""
    scan = manifest.scan_at(row)
    return scan._replace(masks=[mask]) if scan.path and not scan.masks and (mask := mask_of(scan.path)) else scan


def _squares(manifest: Manifest, row: int, size: int) -> np.ndarray | None:
    if not (scan := with_masks(manifest, row)).masks:
        return None
    try:
        return manifest.reader.mask_squares(scan.read(manifest.reader), size)
    except UnreadableImage as error:
        log.warning(f"No heat map is compared with the mask of {scan.name}: {error}.")
        return None


def outline_of(sample: ReadSample, place: int) -> Outline | None:
    """`place` is the frame that is shown. Its scan is its own volume, or else all single pictures of the sample."""
    shown_row, within = sample.origins[place]
    counts = Counter(row for row, _ in sample.origins)
    rows = [shown_row] if counts[shown_row] > 1 else [row for row, count in counts.items() if count == 1]
    size = sample.pixels.shape[-1]
    masks = {row: squares > 127 for row in rows if (squares := _squares(sample.manifest, row, size)) is not None}
    if shown_row not in masks:
        return None
    inside = torch.from_numpy(np.concatenate(list(masks.values())))
    in_view = field_of_view(as_floats(sample.pixels[[row in masks for row, _ in sample.origins]])) | inside
    return Outline(torch.from_numpy(masks[shown_row][within]), float(inside.sum() / in_view.sum()))
