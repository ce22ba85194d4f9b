"""Volumes and stacks, and the 2-D frames that they are cut into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from datamodules.read.depth import UnreadableImage

PLANES = "", "sagittal", "coronal", "axial"  # across a volume's first, second and third axis; a clip has none
MOST_FRAMES = 4096  # in a sample
MOST_VALUES = 2**30  # in a scan
MOST_SLABS = 64
SMALL_SIDE = 64  # voxels
STACK_AFFINE = np.diag([-1.0, -1, -1, 1])  # Pages that state no place run from the head to the feet.
_SLICES_IN_A_SLAB = 3  # of a small volume
_EQUAL_SPACING = 2.25  # the largest ratio that counts as equal; rounding must not decide a ratio of 2


class Frame(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width] or [height, width, 3]
    number: int  # from 0, as stored: the page, or the middle one of the slices that it shows
    slices: int = 1
    plane: int = 0  # in PLANES
    aspect: float = 1.0  # a pixel's height over its width
    file: int = 0  # among the files of a series


class Stated(NamedTuple):
    """What a scan's header says about its values."""

    modality: str = ""
    is_hounsfield: bool = False
    window: Sequence[float] = ()  # the values that are black and white
    is_inverse: bool = False


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray  # [i, j, k], in the scanner's units; NaN lies outside the scanned field
    affine: np.ndarray  # [4, 4], from indices to millimetres towards the right, the front and the head
    positions: np.ndarray | None = None  # of the slices along k, where they are unevenly spaced
    stated: Stated = field(default_factory=Stated)
    slice_axis: int | None = None  # the axis that the scanner sliced along, if the header says
    is_oriented: bool = True  # Otherwise the directions in `affine` are only assumed.
    is_parallel: bool = True  # Otherwise it can be cut only along k.


@dataclass(frozen=True)
class Stack:
    """Pages that say nothing of their place."""

    pages: np.ndarray  # [pages, height, width] or [pages, height, width, 3]
    aspect: float = 1.0
    stated: Stated = field(default_factory=Stated)
    is_clip: bool = False  # Its pages follow each other in time, so they form no volume.

    def as_volume(self) -> Volume:
        return Volume(self.pages.T, STACK_AFFINE, stated=self.stated)


class Upright(NamedTuple):
    """A volume whose axes run to the patient's left, back and feet, as the rows and columns of a picture do."""

    volume: Volume
    voxels: np.ndarray
    spacing: np.ndarray
    stored_axis: np.ndarray  # of each upright axis
    direction: np.ndarray  # 1 or -1 for each upright axis: whether the stored indices rise along it

    @classmethod
    def of(cls, volume: Volume) -> "Upright":
        from nibabel import orientations

        turn = orientations.io_orientation(volume.affine)
        if np.isnan(turn).any():
            raise UnreadableImage("its header gives a spacing of zero; export it again")
        stored_axis = turn[:, 0].argsort()
        spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)[stored_axis]
        voxels = orientations.apply_orientation(volume.voxels, turn * [1, -1])
        return cls(volume, voxels, spacing, stored_axis, -turn[stored_axis, 1].astype(int))

    @property
    def has_thick_slices(self) -> bool:
        return bool(self.spacing.max() > _EQUAL_SPACING * self.spacing.min())

    @property
    def is_small_cube(self) -> bool:
        return is_small_cube(self.voxels.shape) and not self.has_thick_slices


def check_scan_size(shape: Sequence[int], frames: int = 1) -> None:
    if np.prod(shape, dtype=float) > MOST_VALUES:
        raise UnreadableImage(f"{'x'.join(map(str, shape))} is over the limit of {MOST_VALUES:,} values; crop it")
    if frames > MOST_FRAMES:
        raise UnreadableImage(f"it has {frames:,} frames, and the limit is {MOST_FRAMES:,}; shorten it")


def is_small_cube(shape: Sequence[int]) -> bool:
    """Such a volume is a crop around one object, whose shape matters from every side."""
    return len(shape) == 3 and min(shape) > 4 and max(shape) <= min(SMALL_SIDE, 1.5 * min(shape))


def _runs(positions: np.ndarray, count: int) -> list[np.ndarray]:
    """Returns the slices of each of `count` slabs of one thickness. A slab between two slices takes the nearer."""
    step = (positions[-1] - positions[0]) / max(1, len(positions) - 1) or 1.0
    depths = (positions - positions[0] + step / 2) / (step * len(positions)) * count
    return [
        run if len(run := np.flatnonzero(depths.astype(int) == slab)) else np.abs(depths - slab - 0.5).argmin()[None]
        for slab in range(count)
    ]


def _mean(slices: np.ndarray, run: np.ndarray) -> np.ndarray:
    return np.rint(slices[run[0] : run[-1] + 1].mean(0, dtype=np.float32)).astype(np.uint8)


def _colour_runs(positions: np.ndarray, is_centred: bool) -> list[list[np.ndarray]]:
    """Returns three slabs for each frame. The first frame holds the whole depth, and the others show more detail."""
    frames = min(len(positions) // (3 * _SLICES_IN_A_SLAB), MOST_SLABS // 4)
    parts = _runs(positions, 3 * frames) if frames > 1 else []
    outer = 3 * (frames // 3) if is_centred else 0
    return [_runs(positions, 3), *(parts[start : start + 3] for start in range(outer, len(parts) - outer, 3))]


def cut(upright: Upright, greys: np.ndarray, axes: Sequence[int], is_centred: bool) -> list[Frame]:
    """Cuts a volume as a radiologist sees it, however it was stored.

    Args:
        upright: The volume.
        greys: Its upright voxels as uint8.
        axes: The upright axis to cut along, or all three. With three, three slabs are the colours of each frame.
        is_centred: Whether its object is in the middle, so that only the middle needs detail.

    Returns:
        The frames. `Frame.file` is the slice along k.
    """
    volume, in_colour = upright.volume, len(axes) == 3
    frames = []
    for axis in axes:
        slices = np.moveaxis(greys, axis, 0).transpose(0, 2, 1)
        width, height = np.delete(upright.spacing, axis)
        count, is_k = len(slices), upright.stored_axis[axis] == 2
        numbers = np.arange(count)[:: upright.direction[axis]]
        positions = np.arange(count, dtype=float)
        if is_k and volume.positions is not None:
            positions = np.abs(volume.positions[numbers] - volume.positions[numbers[0]])
        single = _runs(positions, MOST_SLABS) if count > MOST_SLABS else np.arange(count)[:, None]
        for runs in _colour_runs(positions, is_centred) if in_colour else ([run] for run in single):
            pixels = np.stack([_mean(slices, run) for run in runs], -1)
            shown = numbers[runs[0][0] : runs[-1][-1] + 1]
            middle = int(np.sort(shown)[len(shown) // 2])
            aspect = round(float(height / width), 3)
            file = middle if is_k else volume.voxels.shape[2] // 2
            frames.append(Frame(pixels if in_colour else pixels[..., 0], middle, len(shown), axis + 1, aspect, file))
    return frames


def frames_of_pages(greys: np.ndarray, aspect: float = 1.0) -> list[Frame]:
    check_scan_size(greys.shape, len(greys))
    return [Frame(page, number, aspect=aspect) for number, page in enumerate(greys)]
