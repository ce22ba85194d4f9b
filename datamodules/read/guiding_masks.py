"""The masks of a set's frames. They are decoded into the cache only once a model asks for them."""

import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.options import DataOptions
from datamodules.progress import progress
from datamodules.read.cache import cache_entry
from datamodules.read.image import ImageReader, UnreadableImage
from datamodules.read.pictures import Packed, Pictures, append_packed
from datamodules.read.unread import UnreadScan, state_of_scans

_MASKS, _INDEX = "masks.zst", "index.npz"


class GuidingMasks(NamedTuple):
    store: Packed  # uint8 [size, size] for each frame id
    unusable: list[int]  # the rows whose masks do not fit them, or cannot be read

    def of_frames(self, ids: np.ndarray) -> np.ndarray:
        """Returns float32 [frames, size, size], with 1 inside any label, and NaN where the scan has no mask."""
        masks = self.store[ids] / np.float32(255)
        masks[np.ptp(self.store.spans[ids], axis=1) == 0] = np.nan
        return masks


def _write(folder: Path, scans: Mapping[int, UnreadScan], pictures: Pictures, reader: ImageReader) -> None:
    spans = np.zeros((len(pictures.digests) + (len(pictures.frames.pixels) if pictures.frames else 0), 2), np.int64)
    unusable = []
    with (folder / _MASKS).open("wb") as file:
        for row, unread in progress(scans.items(), "Reading masks", len(scans)):
            try:
                squares = reader.mask_squares(unread.read(reader), pictures.images.shape[-1])
            except UnreadableImage:
                unusable.append(row)
                continue
            assert squares is not None
            spans[pictures.frame_ids(np.array([row]))] = [append_packed(file, square) for square in squares]
    checksum = zlib.crc32((folder / _MASKS).read_bytes())
    np.savez(folder / _INDEX, spans=spans, unusable=np.array(unusable, int), checksum=checksum)


def _read(folder: Path, side: int) -> GuidingMasks:
    with (folder / _INDEX).open("rb") as file, np.load(file) as index:
        store = Packed.of_file(folder / _MASKS, index["spans"], (side, side))
        if zlib.crc32(store.content.data) != index["checksum"]:
            raise ValueError("The cached masks are damaged.")
        return GuidingMasks(store, index["unusable"].tolist())


def decode_masks(
    scans: Mapping[int, UnreadScan], pictures: Pictures, reader: ImageReader, options: DataOptions
) -> GuidingMasks:
    """`scans` are those rows of the `pictures` that have a mask."""
    side = pictures.images.shape[-1]

    def is_whole(folder: Path) -> bool:
        try:
            _read(folder, side)
        except Exception:  # Whatever is wrong with a cache, the cure is to build it again.
            return False
        return True

    identity = _MASKS, str(options.folder.resolve()), side, repr(reader)
    rows = hashlib.sha256(pictures.digests.tobytes() + np.array(list(scans)).tobytes()).hexdigest()
    state = rows + state_of_scans(list(scans.values()))
    with cache_entry(options, identity, state, lambda new: _write(new, scans, pictures, reader), is_whole) as folder:
        return _read(folder, side)
