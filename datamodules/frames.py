"""Where the frames of a set's volumes and clips are kept, and how a scan becomes frames of one size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datamodules.read.image import Scan, picture_of, resize

FRAME_FACTS = np.dtype([("number", "<i4"), ("slices", "<i4"), ("plane", "u1"), ("file", "<i4")])


class FrameStore(NamedTuple):
    """A row that is one picture has no frames here."""

    pixels: np.ndarray  # uint8 [frames, channels, size, size]
    facts: np.ndarray  # a record of `FRAME_FACTS` for each
    starts: np.ndarray  # [rows + 1]: where each row's frames begin


def resized_frames(scan: Scan, size: int, mode: str) -> Iterator[np.ndarray]:
    """uint8 [1 or 3, size, size] for each."""
    return (resize(picture_of(frame), size, mode) for frame in scan.frames)


def facts_of(scan: Scan) -> list[tuple[int, int, int, int]]:
    return [(frame.number, frame.slices, frame.plane, frame.file) for frame in scan.frames]
