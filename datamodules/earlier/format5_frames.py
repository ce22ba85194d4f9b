"""Up to format 5, each scan picked its own grey scale and plane."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.read.cutting import Slabbing, cut, frames_of_pages, mean_slabs
from datamodules.read.depth import UnreadableImage, to_bytes
from datamodules.read.frames import Frame, Stack, Upright, Volume, is_small_cube
from datamodules.read.greys import ct_curve

MEAN_SLABS = Slabbing(1e-9, mean_slabs, keeps_blanks=True)  # Up to format 6, there were always 64 plain means.
_AIR = -900  # Hounsfield units
_MOST_LABELS = 16
_VALUES_FOR_A_PERCENTILE = 2**22


def _grey_levels(values: np.ndarray, window: Sequence[float]) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise UnreadableImage("it has NaN or infinite values; replace them")
    if window:
        return to_bytes(values, *window)
    if low <= _AIR:
        return ct_curve(values)
    step = int(np.ceil((values.size / _VALUES_FOR_A_PERCENTILE) ** (1 / 3)))
    some = values[::step, ::step, ::step].astype(np.float32)
    if low >= 0 and high <= 1:
        return to_bytes(values, 0, 1)
    if low >= 0 and high <= 255 and (some == np.rint(some)).all():
        return to_bytes(values, 0, high if high < _MOST_LABELS else 255)
    black, white = np.quantile(some, [0.001, 0.999]).tolist()
    return to_bytes(values, *((black, white) if white > black else (low, high)))


def _main_axis(upright: Upright) -> int:
    if upright.has_thick_slices:
        return int(upright.spacing.argmax())
    shape = upright.voxels.shape
    return int(np.argmin(shape)) if 2 * min(shape) <= np.median(shape) else 2


class Cutting(NamedTuple):
    window: Sequence[float] = ()
    planes: int | None = None
    centres_crops: bool = True  # Format 4 showed all of a crop in detail.

    def frames(self, scan: Volume | Stack) -> list[Frame]:
        if isinstance(scan, Volume):
            upright = Upright.of(scan)
            planes = self.planes or (3 if upright.is_small_cube else 1)
            axes = range(3) if planes == 3 else [_main_axis(upright)]
            greys = _grey_levels(upright.voxels, self.window)
            return cut(upright.with_greys(greys), axes, self.centres_crops and upright.is_small_cube, MEAN_SLABS)
        pages = scan.pages
        is_volume = self.planes == 3 or (self.planes is None and is_small_cube(pages.shape))
        if is_volume and pages.ndim == 3 and not scan.is_clip:
            return self._replace(planes=3).frames(scan.as_volume())
        is_shown = pages.dtype == np.uint8 and not self.window
        return frames_of_pages(replace(scan, aspect=1.0), pages if is_shown else _grey_levels(pages, self.window))
