"""Volumes and clips that share most of their slices, as a scan does with its shortened copy."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.manifest import Manifest
from datamodules.progress import progress
from datamodules.read.signatures import signatures_of, thumbnail
from datamodules.read.volumes import is_volume_file, read_volume

_ASKED = 7  # So many frames of each scan are looked for in the others.
_SAME = 0.9  # This is the least cosine of the signatures of one slice in two scans.
_CLEARLY = 0.25  # A copy is this much nearer than the scans that only look alike.
_LOOK_ALIKE = 8  # This is the rank of a scan that is taken to be no copy.
_MOST_PRODUCTS = 2**24
_MOST_SHARING = 20  # A slice that more scans have is padding or the like.

Scans = Sequence[tuple[Manifest, int]]  # Each is a row of a manifest.


def _signatures(manifest: Manifest, row: int) -> np.ndarray:
    """Returns a unit vector for each frame that is not blank."""
    frames = manifest.pictures.pixels(manifest.pictures.frame_ids(np.array([row]))).mean(1).astype(np.uint8)
    vectors = signatures_of(np.array([thumbnail(Image.fromarray(frame)) for frame in frames])).astype(np.float32)
    lengths = np.linalg.norm(vectors, axis=1)
    return vectors[lengths > 0] / lengths[lengths > 0, None]


def _by_frames(scans: Scans) -> Iterator[tuple[int, int]]:
    """Grey scales and slabs change with the slices that a scan has, so frames are compared by their detail."""
    signatures = {at: _signatures(*scan) for at, scan in enumerate(progress(scans, "Comparing slices"))}
    filled = [at for at, vectors in signatures.items() if len(vectors) > 1]
    if len(filled) < 2:
        return
    frames = np.concatenate([signatures[at] for at in filled])
    starts = np.cumsum([0, *(len(signatures[at]) for at in filled[:-1])])
    rank = min(_LOOK_ALIKE, len(filled) // 2)
    step = max(1, _MOST_PRODUCTS // (_ASKED * len(frames)))
    for first in range(0, len(filled), step):
        asked = [
            signatures[at][np.linspace(0, len(signatures[at]) - 1, _ASKED + 2)[1:-1].round().astype(int)]
            for at in filled[first : first + step]
        ]
        distances = 1 - np.maximum.reduceat(np.concatenate(asked) @ frames.T, starts, axis=1)
        ordinary = np.partition(distances, rank + 1)[:, [rank + 1]] if len(filled) > 3 else 1
        is_same = (distances <= 1 - _SAME) & (distances < _CLEARLY * ordinary - 1e-4)
        for asking, found in np.argwhere(2 * is_same.reshape(len(asked), _ASKED, -1).sum(1) > _ASKED):
            yield filled[first + asking], filled[found]


def _slices_of(path: Path) -> list[set[bytes]]:
    """Returns the digests of the slices along each axis. Ranks stand for the values, which may have been rescaled."""
    voxels = np.nan_to_num(read_volume(path).voxels)
    return [
        {
            hashlib.sha256(np.unique(plane, return_inverse=True)[1].tobytes()).digest()
            for plane in np.moveaxis(voxels, axis, 0)
            if plane.min() < plane.max()
        }
        for axis in range(3)
    ]


def _by_voxels(cubes: dict[int, Path]) -> Iterator[tuple[int, int]]:
    """The frames of a small cube are thick slabs, which all change with a slice. But it is quick to read again."""
    slices = {at: _slices_of(path) for at, path in cubes.items()}
    for axis in range(3):
        owners = defaultdict(list)
        for at in cubes:
            for digest in slices[at][axis]:
                owners[digest].append(at)
        for at in cubes:
            sharing = (owners[digest] for digest in slices[at][axis] if len(owners[digest]) <= _MOST_SHARING)
            for other, count in Counter(other for others in sharing for other in others).items():
                if count > max(2, len(slices[at][axis]) / 2):
                    yield at, other


def _is_cube(manifest: Manifest, row: int) -> bool:
    return len({plane for _, _, plane, _ in manifest.pictures.frame_facts(row)}) > 1


def shared_slices(scans: Scans) -> np.ndarray:
    """Returns the pairs [count, 2] of places in `scans` where most slices of the one are in the other."""
    cubes = {
        at: manifest.paths[row]
        for at, (manifest, row) in enumerate(scans)
        if manifest.paths and is_volume_file(manifest.paths[row]) and _is_cube(manifest, row)
    }
    pairs = np.array([*_by_frames(scans), *_by_voxels(cubes)], int).reshape(-1, 2)
    return pairs[pairs[:, 0] != pairs[:, 1]]
