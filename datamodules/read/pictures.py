"""The pixels of a manifest's rows, and where the frames of its volumes and clips are kept."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.read.image import Scan, picture_of, resize

FRAME_FACTS = np.dtype([("number", "<i4"), ("slices", "<i4"), ("plane", "u1"), ("file", "<i4")])


class FrameStore(NamedTuple):
    """A row that is one picture has no frames here."""

    pixels: np.ndarray  # uint8 [frames, channels, size, size]
    facts: np.ndarray  # a record of `FRAME_FACTS` for each
    starts: np.ndarray  # [rows + 1]: where each row's frames begin


@dataclass(frozen=True, eq=False)
class Pictures:
    """A frame's id is its row if that is one picture, and else lies beyond the rows, in the order of `frames`."""

    images: np.ndarray  # uint8 [rows, channels, size, size]; of a volume or a clip, the middle frame
    digests: np.ndarray  # uint64 [rows]: equal for equal pictures, however stored and whatever the image_size
    thumbnails: np.ndarray | None = None  # of the pictures as stored; else copies are looked for in `images`
    signatures: np.ndarray | None = None  # int8 [rows, length], of the pictures as stored; compared by their cosine
    stored_as: np.ndarray | None = None  # a record for each row: `width`, `height` and `bits`
    frames: FrameStore | None = None
    in_memory: Any = None  # a caller's own images by row, where they are read only as they are needed

    @classmethod
    def unidentified(cls, images: Any, count: int, in_memory: Any = None) -> "Pictures":
        """No two of these count as the same picture."""
        return cls(images, np.arange(count, dtype=np.uint64), in_memory=in_memory)

    @property
    def frame_counts(self) -> np.ndarray:
        return np.ones(len(self.digests), int) if self.frames is None else np.diff(self.frames.starts).clip(min=1)

    def frame_ids(self, rows: np.ndarray) -> np.ndarray:
        if self.frames is None:
            return rows
        spans = (len(self.digests) + np.arange(*self.frames.starts[row : row + 2]) for row in rows)
        return np.concatenate([ids if len(ids) else [row] for row, ids in zip(rows, spans, strict=True)])

    def pixels(self, ids: np.ndarray) -> np.ndarray:
        if self.frames is None:
            return np.asarray(self.images[ids])
        pixels = np.empty((len(ids), *self.images.shape[1:]), np.uint8)
        is_row = ids < len(self.images)
        pixels[is_row] = self.images[ids[is_row]]
        pixels[~is_row] = self.frames.pixels[ids[~is_row] - len(self.images)]
        return pixels

    def frame_facts(self, row: int) -> list[tuple[int, int, int, int]]:
        """Returns nothing for a row that is one picture."""
        return [] if self.frames is None else self.frames.facts[slice(*self.frames.starts[row : row + 2])].tolist()


def resized_frames(scan: Scan, size: int, mode: str) -> Iterator[np.ndarray]:
    """Yields uint8 [1 or 3, size, size] for each frame."""
    return (resize(picture_of(frame), size, mode) for frame in scan.frames)


def facts_of(scan: Scan) -> list[tuple[int, int, int, int]]:
    return [(frame.number, frame.slices, frame.plane, frame.file) for frame in scan.frames]
