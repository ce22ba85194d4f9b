"""Readers that give a stored model the pixels that its release gave it.

Each one undoes what the next format changed. A file that a stored run could not read stays out of it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from datamodules.earlier.format5_frames import MEAN_SLABS, Cutting
from datamodules.options import READING_SETTINGS, DataOptions
from datamodules.read.cutting import Slabbing
from datamodules.read.deep import read_deep_page
from datamodules.read.depth import Scaler, UnreadableImage
from datamodules.read.frames import Stack, Volume
from datamodules.read.greys import GreyScale, Values
from datamodules.read.image import ImageReader, Scan
from datamodules.read.showing import Evidence
from datamodules.read.stacks import read_animation
from datamodules.read.storage import META_IMAGE, NRRD, has_suffix
from datamodules.read.volumes import NIFTI, nibabel_affine, read_volume
from datamodules.remarks import Remarks


class _Format5Scaler(Scaler):
    def __call__(self, values: np.ndarray, stated: int | None = None) -> np.ndarray:
        if not np.isfinite([values.min(), values.max()]).all():
            raise UnreadableImage("it has NaN or infinite pixels; replace them")
        return super().__call__(values, stated)


class _Format2Scaler(_Format5Scaler):
    def white(self, values: np.ndarray, low: float, high: float) -> float:
        return high


class Format6Reader(ImageReader):
    """A scan filled its frames with all its detail, CT was grey, and PET followed its percentiles."""

    @property
    def _slabbing(self) -> Slabbing:
        return MEAN_SLABS

    @property
    def _keeps_sizes(self) -> bool:
        return False

    def _with_scale_of_volumes(self, scale: GreyScale, values: Sequence[Values]) -> Self:
        return replace(self, grey_scale=scale.name, grey_range=scale.range)

    def detail_for(self, shapes: Sequence[tuple[int, int]], size: int) -> Sequence[int]:
        return ()

    def resize_for(self, margins: Sequence[bool | None]) -> str:
        return self.resize

    def scaler(self) -> Scaler:
        return Scaler(self.bit_depth, self.guessed_depth, self.window)


class Format5Reader(Format6Reader):
    """Nothing but the depth was decided for the set. `window` was only for volumes, and DICOM's pixels were square."""

    @property
    def _cutting(self) -> Cutting:
        return Cutting(self.window, self.planes)

    @property
    def description(self) -> str:
        return ""

    def decided(self, evidence: Sequence[Evidence]) -> Self:
        return self

    def greys_of_picture(self, values: np.ndarray) -> tuple[np.ndarray | None, Evidence]:
        return None, Evidence()

    def unused(self, evidence: Sequence[Evidence], has_deep_pictures: bool) -> dict[str, str]:
        return {}

    def scaler(self) -> Scaler:
        return _Format5Scaler(self.bit_depth, self.guessed_depth)

    def scan_of(self, content: Volume | Stack) -> Scan:
        return Scan.of(self._cutting.frames(content))

    def _aspect(self, data: Any) -> float:
        return 1

    def _hidden_pages(self, tiff: Any) -> int:
        return 0

    def _animation(self, path: Path) -> Scan:
        return Scan.of(Cutting().frames(Stack(read_animation(path), is_clip=True)))

    def _is_volume(self, path: Path) -> bool:
        return has_suffix(path, NIFTI + NRRD + META_IMAGE)

    def _volume(self, path: Path) -> Scan:
        volume = read_volume(path)
        return self.scan_of(volume if volume.is_oriented else replace(volume, affine=nibabel_affine(path)))

    def _series(self, files: Sequence[Path]) -> Scan:
        from datamodules.earlier.format5_series import read_series

        return Scan.of(*read_series(files, self._cutting))

    def _multiframe(self, path: Path) -> Scan:
        from datamodules.earlier.format5_series import read_multiframe

        return Scan.of(*read_multiframe(path, self._cutting))


class Format4Reader(Format5Reader):
    """It serves format 3 too."""

    @property
    def _cutting(self) -> Cutting:
        return Cutting(self.window, self.planes, centres_crops=False)


class Format2Reader(Format4Reader):
    """Hot pixels and a few deeper files counted towards the depth."""

    def scaler(self) -> Scaler:
        return _Format2Scaler(self.bit_depth, self.guessed_depth)

    def depth_for(self, needed: Iterable[int]) -> int | None:
        return self.guessed_depth or max(map(int, needed), default=0) or None

    def report_darkness(self, fault: str, remarks: Remarks) -> None:
        remarks.warn(fault)  # A stored run must still open.


class Format1Reader(Format2Reader):
    """Each file had its own depth, and no file of several frames was read."""

    def depth_for(self, needed: Iterable[int]) -> int | None:
        return self.guessed_depth

    def _dicom_samples(self, data: Any, scale: Scaler) -> np.ndarray:
        from datamodules.earlier.format1_dicom import samples

        return samples(data, scale)

    def _deep_tiff(self, tiff: Any, scale: Scaler) -> tuple[np.ndarray, int] | None:
        return read_deep_page(tiff, scale)

    def _several_frames(self, path: Path, fault: UnreadableImage) -> Scan:
        raise fault


_READERS = {1: Format1Reader, 2: Format2Reader, 3: Format4Reader, 4: Format4Reader, 5: Format5Reader, 6: Format6Reader}


def reader_for(options: DataOptions) -> ImageReader:
    settings = {name: getattr(options, name) for name in READING_SETTINGS if name != "read_as"}
    settings["resize"] = options.resize or "pad"
    return _READERS.get(options.read_as or 0, ImageReader)(**settings)
