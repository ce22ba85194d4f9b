"""The pixels of a manifest's rows, and where the frames of its volumes and clips are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from datamodules.read.scan import Scan

FRAME_FACTS = np.dtype([("number", "<i4"), ("slices", "<i4"), ("plane", "u1"), ("file", "<i4")])


def append_packed(file: BinaryIO, pixels: np.ndarray) -> tuple[int, int]:
    """Returns the span of this item of a `Packed`."""
    import imagecodecs

    start = file.tell()
    return start, start + file.write(imagecodecs.zstd_encode(pixels.tobytes(), level=1))


@dataclass(frozen=True, eq=False)
class Packed:
    """This stands for a uint8 array whose items are compressed one by one. Scans are mostly black."""

    content: np.ndarray  # the bytes that `append_packed` wrote
    spans: np.ndarray  # [items, 2]: where each begins and ends; an item with no bytes is black
    item_shape: tuple[int, ...]

    @classmethod
    def of_file(cls, path: Path, spans: np.ndarray, item_shape: tuple[int, ...]) -> "Packed":
        size = int(spans.max(initial=0))
        return cls(np.memmap(path, np.uint8, "r", shape=(size,)) if size else np.empty(0, np.uint8), spans, item_shape)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, items: np.ndarray | slice) -> np.ndarray:
        import imagecodecs

        spans, content = self.spans[items].tolist(), np.asarray(self.content)
        pixels = np.zeros((len(spans), *self.item_shape), np.uint8)
        for item, (start, stop) in zip(pixels, spans, strict=True):
            if stop > start:
                imagecodecs.zstd_decode(content[start:stop].tobytes(), out=item.reshape(-1))
        return pixels


class FrameStore(NamedTuple):
    """A row that is one picture has no frames here."""

    pixels: Packed  # uint8 [frames, channels, size, size]
    facts: np.ndarray  # a record of `FRAME_FACTS` for each
    starts: np.ndarray  # [rows + 1]: where each row's frames begin
    positions: np.ndarray  # of each frame along its stack, from 0 to 1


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
    sizes: Sequence[tuple[str, dict[int, float]] | None] = ()  # a unit and each label's size, where masks were read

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

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Returns how far along its stack each frame lies, from 0 to 1, and NaN for a picture."""
        positions, is_frame = np.full(len(ids), np.nan, np.float32), ids >= len(self.digests)
        if self.frames is not None:
            positions[is_frame] = self.frames.positions[ids[is_frame] - len(self.digests)]
        return positions

    def frame_facts(self, row: int) -> list[tuple[int, int, int, int]]:
        """Returns nothing for a row that is one picture."""
        return [] if self.frames is None else self.frames.facts[slice(*self.frames.starts[row : row + 2])].tolist()


def facts_of(scan: Scan) -> list[tuple[int, int, int, int]]:
    return [(frame.number, frame.slices, frame.plane, frame.file) for frame in scan.frames]
