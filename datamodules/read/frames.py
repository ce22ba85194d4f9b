"""Volumes and stacks, and the 2-D frames that show a part of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from datamodules.read.depth import UnreadableImage

PLANES = "", "sagittal", "coronal", "axial"  # across a volume's first, second and third axis; a clip has none
MOST_FRAMES = 4096  # in a sample
MOST_VALUES = 2**30  # in a scan
MOST_SLABS = 64
SMALL_SIDE = 64  # voxels
STACK_AFFINE = np.diag([-1.0, -1, -1, 1])  # Pages that state no place run from the head to the feet.
FROM_DICOM_AXES = np.diag([-1.0, -1, 1, 1])  # DICOM and ITK count towards the left and the back
_EQUAL_SPACING = 2.25  # the largest ratio that counts as equal; rounding must not decide a ratio of 2

Region = tuple[slice, ...]  # of an upright volume


class Stated(NamedTuple):
    """What a scan's header says about its values."""

    modality: str = ""
    is_hounsfield: bool = False
    window: Sequence[float] = ()  # the values that are black and white
    is_inverse: bool = False
    to_suv: float = 0  # the factor for PET, if it is known


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray  # [i, j, k], in the scanner's units; NaN lies outside the scanned field
    affine: np.ndarray  # [4, 4], from indices to millimetres towards the right, the front and the head
    positions: np.ndarray | None = None  # of the slices along k, where they are unevenly spaced
    stated: Stated = field(default_factory=Stated)
    slice_axis: int | None = None  # the axis that the scanner sliced along, if the header says
    is_oriented: bool = True  # Otherwise the directions in `affine` are only assumed.
    is_parallel: bool = True  # Otherwise it can be cut only along k.
    has_spacing: bool = True  # A stack has none.
    is_clip: bool = False
    placement: np.ndarray | None = None  # the affine that a viewer uses, where that is not `affine`
    header: Any = None  # of a NIfTI file
    files: Sequence[int] = ()  # of each slice along k, in a series
    pages: Sequence[int] = ()  # of each slice along k, in a DICOM file of several frames

    @property
    def world(self) -> np.ndarray:
        return self.affine if self.placement is None else self.placement

    @property
    def voxel_sizes(self) -> np.ndarray:
        """A voxel of each slice along k holds so many cubic millimetres."""
        steps = np.linalg.norm(self.affine[:3, 2]) if self.positions is None else np.gradient(self.positions)
        return np.asarray(np.linalg.norm(np.cross(*self.affine[:3, :2].T)) * steps)


@dataclass(frozen=True)
class Stack:
    """Pages that say nothing of their place."""

    pages: np.ndarray  # [pages, height, width] or [pages, height, width, 3]
    aspect: float = 1.0
    stated: Stated = field(default_factory=Stated)
    is_clip: bool = False  # Its pages follow each other in time, so they form no volume.

    def as_volume(self) -> Volume:
        volume = Volume(self.pages.T, STACK_AFFINE, stated=self.stated, has_spacing=False, is_clip=self.is_clip)
        return replace(volume, placement=FROM_DICOM_AXES)


class Upright(NamedTuple):
    """A volume whose axes run to the patient's left, back and feet, as the rows and columns of a picture do."""

    volume: Volume
    voxels: np.ndarray
    spacing: np.ndarray
    stored_axis: np.ndarray  # of each upright axis
    direction: np.ndarray  # 1 or -1 for each upright axis: whether the stored indices rise along it
    colours: Sequence[Callable[[], np.ndarray]] = ()  # One or three give uint8 voxels. A large CT holds one at a time.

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

    def as_upright(self, stored: np.ndarray) -> np.ndarray:
        return np.flip(stored.transpose(self.stored_axis), tuple(np.flatnonzero(self.direction < 0)))

    def as_stored(self, upright: np.ndarray) -> np.ndarray:
        return np.flip(upright, tuple(np.flatnonzero(self.direction < 0))).transpose(self.stored_axis.argsort())

    def with_greys(self, greys: np.ndarray) -> "Upright":
        """Returns a copy of one colour whose voxels are the greys, so that the values can be freed."""
        volume = replace(self.volume, voxels=self.as_stored(greys))
        return self._replace(volume=volume, voxels=greys, colours=[greys.view])

    @property
    def whole(self) -> Region:
        return tuple(slice(0, side) for side in self.voxels.shape)

    @property
    def has_thick_slices(self) -> bool:
        return bool(self.spacing.max() > _EQUAL_SPACING * self.spacing.min())

    @property
    def is_small_cube(self) -> bool:
        return is_small_cube(self.voxels.shape) and not self.has_thick_slices


class Source(NamedTuple):
    """The voxels that a frame shows. Slices, rows and columns count from the corner of `region`."""

    upright: Upright
    region: Region
    axis: int
    slices: slice
    rows: range  # These and the columns may reach beyond the region, where the frame is black.
    columns: range

    @property
    def position(self) -> float:
        along = self.region[self.axis]
        return float((self.slices.start + self.slices.stop) / 2 / (along.stop - along.start))


class Frame(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width] or [height, width, 3]
    number: int  # from 0, as stored: the page, or the middle one of the slices that it shows
    slices: int = 1
    plane: int = 0  # in PLANES
    aspect: float = 1.0  # a pixel's height over its width
    file: int = 0  # among the files of a series
    source: Source | None = None

    @property
    def size(self) -> tuple[int, int]:
        return size_in_square_pixels(self.pixels.shape[1], self.pixels.shape[0], self.aspect)


def size_in_square_pixels(width: int, height: int, aspect: float) -> tuple[int, int]:
    return round(width * max(1, 1 / aspect)), round(height * max(1, aspect))


def slices_across(upright: np.ndarray, axis: int) -> np.ndarray:
    """Returns a view [slices, rows, columns] of upright voxels."""
    return np.moveaxis(upright, axis, 0).transpose(0, 2, 1)


def check_scan_size(shape: Sequence[int], frames: int = 1) -> None:
    if np.prod(shape, dtype=float) > MOST_VALUES:
        raise UnreadableImage(f"{'x'.join(map(str, shape))} is over the limit of {MOST_VALUES:,} values; crop it")
    if frames > MOST_FRAMES:
        raise UnreadableImage(f"it has {frames:,} frames, and the limit is {MOST_FRAMES:,}; shorten it")


def is_small_cube(shape: Sequence[int]) -> bool:
    """Such a volume is a crop around one object, whose shape matters from every side."""
    return len(shape) == 3 and min(shape) > 4 and max(shape) <= min(SMALL_SIDE, 1.5 * min(shape))
