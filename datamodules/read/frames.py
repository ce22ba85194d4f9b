"""The 2-D pictures that a volume, a stack or a clip is shown to a model as."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datamodules.read.depth import UnreadableImage, in_strips, to_bytes

PLANES = "", "sagittal", "coronal", "axial"  # across a volume's first, second and third axis; a clip has none
MOST_FRAMES = 4096  # in a sample
MOST_VALUES = 2**30  # in a scan
MOST_SLABS = 64
SMALL_SIDE = 64  # voxels
_SLICES_IN_A_SLAB = 3  # of a small volume
_EQUAL_SPACING = 2.25  # the largest ratio that counts as equal; rounding must not decide a ratio of 2
_AIR = -900  # Hounsfield units
# Lung, soft tissue and bone in one picture. Soft tissue gets the most grey levels.
_HOUNSFIELD, _GREY = (-1000, -160, 240, 1000), (0, 60, 215, 255)
_MOST_LABELS = 16
_VALUES_FOR_A_PERCENTILE = 2**22


class Frame(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width] or [height, width, 3]
    number: int  # from 0, as stored: the page, or the middle one of the slices that it shows
    slices: int = 1
    plane: int = 0  # in PLANES
    aspect: float = 1.0  # a pixel's height over its width
    file: int = 0  # among the files of a series


class Cutting(NamedTuple):
    """The options that decide a scan's frames."""

    window: Sequence[float] = ()
    planes: int | None = None
    format4_frames: bool = False

    @classmethod
    def of(cls, options: object) -> "Cutting":
        return cls(*(getattr(options, name) for name in cls._fields))


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray  # [i, j, k], in the scanner's units
    affine: np.ndarray  # [4, 4], from indices to millimetres towards the right, the front and the head
    positions: np.ndarray | None = None  # of the slices along k, where they are unevenly spaced


def check_scan_size(shape: Sequence[int], frames: int = 1) -> None:
    if np.prod(shape, dtype=float) > MOST_VALUES:
        raise UnreadableImage(f"{'x'.join(map(str, shape))} is over the limit of {MOST_VALUES:,} values; crop it")
    if frames > MOST_FRAMES:
        raise UnreadableImage(f"it has {frames:,} frames, and the limit is {MOST_FRAMES:,}; shorten it")


def is_small_cube(shape: Sequence[int]) -> bool:
    """Such a volume is a crop around one object, whose shape matters from every side."""
    return len(shape) == 3 and min(shape) > 4 and max(shape) <= min(SMALL_SIDE, 1.5 * min(shape))


def grey_levels(values: np.ndarray, window: Sequence[float] = ()) -> np.ndarray:
    """One scale for the whole scan, from its values alone: NIfTI keeps neither DICOM's modality nor its window."""
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise UnreadableImage("it has NaN or infinite values; replace them")
    if window:
        return to_bytes(values, *window)
    if low <= _AIR:
        return in_strips(lambda strip: np.rint(np.interp(strip, _HOUNSFIELD, _GREY)), values)
    step = int(np.ceil((values.size / _VALUES_FOR_A_PERCENTILE) ** (1 / 3)))
    some = values[::step, ::step, ::step].astype(np.float32)
    if low >= 0 and high <= 1:
        return to_bytes(values, 0, 1)
    if low >= 0 and high <= 255 and (some == np.rint(some)).all():
        return to_bytes(values, 0, high if high < _MOST_LABELS else 255)
    black, white = np.quantile(some, [0.001, 0.999]).tolist()
    return to_bytes(values, *((black, white) if white > black else (low, high)))


def _runs(positions: np.ndarray, count: int) -> list[np.ndarray]:
    """The slices of each of `count` slabs of one thickness. A slab between two slices takes the nearer."""
    step = (positions[-1] - positions[0]) / max(1, len(positions) - 1) or 1.0
    places = (positions - positions[0] + step / 2) / (step * len(positions)) * count
    return [
        own if len(own := np.flatnonzero(places.astype(int) == slab)) else np.abs(places - slab - 0.5).argmin()[None]
        for slab in range(count)
    ]


def _mean(slices: np.ndarray, run: np.ndarray) -> np.ndarray:
    return np.rint(slices[run[0] : run[-1] + 1].mean(0, dtype=np.float32)).astype(np.uint8)


def _colour_runs(positions: np.ndarray, everywhere: bool) -> list[list[np.ndarray]]:
    """Three slabs for each frame. The first frame holds the whole depth, and the others the middle in more detail."""
    frames = min(len(positions) // (3 * _SLICES_IN_A_SLAB), MOST_SLABS // 4)
    parts = _runs(positions, 3 * frames) if frames > 1 else []
    outer = 0 if everywhere else 3 * (frames // 3)
    return [_runs(positions, 3), *(parts[start : start + 3] for start in range(outer, len(parts) - outer, 3))]


def _main_axis(shape: Sequence[int], spacing: np.ndarray) -> int:
    """The one that the scanner sliced along, where that shows, and else from the feet to the head."""
    if spacing.max() > _EQUAL_SPACING * spacing.min():
        return int(spacing.argmax())
    return int(np.argmin(shape)) if 2 * min(shape) <= np.median(shape) else 2


def frames_of_volume(volume: Volume, cutting: Cutting) -> list[Frame]:
    """As a radiologist sees it, however it was stored. `Frame.file` is the slice along k."""
    from nibabel import orientations

    window, planes, _ = cutting
    turn = orientations.io_orientation(volume.affine)
    if np.isnan(turn).any():
        raise UnreadableImage("its header gives a spacing of zero; export it again")
    stored_axis = turn[:, 0].argsort()
    spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)[stored_axis]
    # Every axis runs to the patient's left, back or feet, as the rows and columns of a picture do.
    voxels = grey_levels(orientations.apply_orientation(volume.voxels, turn * [1, -1]), window)
    is_crop = is_small_cube(voxels.shape) and spacing.max() <= _EQUAL_SPACING * spacing.min()
    planes = planes or (3 if is_crop else 1)
    everywhere = cutting.format4_frames or not is_crop  # a crop has its object in the middle

    frames = []
    for axis in range(3) if planes == 3 else [_main_axis(voxels.shape, spacing)]:
        slices = np.moveaxis(voxels, axis, 0).transpose(0, 2, 1)
        width, height = np.delete(spacing, axis)
        count, is_k = len(slices), stored_axis[axis] == 2
        numbers = np.arange(count)[:: -int(turn[stored_axis[axis], 1])]
        positions = np.arange(count, dtype=float)
        if is_k and volume.positions is not None:
            positions = np.abs(volume.positions[numbers] - volume.positions[numbers[0]])
        single = _runs(positions, MOST_SLABS) if count > MOST_SLABS else np.arange(count)[:, None]
        for runs in _colour_runs(positions, everywhere) if planes == 3 else ([run] for run in single):
            pixels = np.stack([_mean(slices, run) for run in runs], -1)
            shown = numbers[runs[0][0] : runs[-1][-1] + 1]
            middle = int(np.sort(shown)[len(shown) // 2])
            aspect = round(float(height / width), 3)
            file = middle if is_k else volume.voxels.shape[2] // 2
            frames.append(Frame(pixels if planes == 3 else pixels[..., 0], middle, len(shown), axis + 1, aspect, file))
    return frames


def frames_of_clip(pages: np.ndarray, window: Sequence[float] = ()) -> list[Frame]:
    """From [pages, height, width] or [pages, height, width, 3]. Each page is a frame."""
    check_scan_size(pages.shape, len(pages))
    pages = pages if pages.dtype == np.uint8 and not window else grey_levels(pages, window)
    return [Frame(page, number) for number, page in enumerate(pages)]


def frames_of_stack(pages: np.ndarray, cutting: Cutting) -> list[Frame]:
    """Pages that say nothing of their place. A small cube of them is a volume, with the pages from top to bottom."""
    if pages.ndim == 3 and (cutting.planes == 3 or (cutting.planes is None and is_small_cube(pages.shape))):
        return frames_of_volume(Volume(pages.T, np.diag([-1.0, -1, -1, 1])), cutting._replace(planes=3))
    return frames_of_clip(pages, cutting.window)
