"""DICOM slices as one volume, whether they are the files of a series or the frames of one file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset, pixels

from datamodules.read.depth import UnreadableImage
from datamodules.read.dicom import ids_of, stored_values
from datamodules.read.frames import Cutting, Frame, Volume, check_scan_size, frames_of_clip, frames_of_volume
from datamodules.read.volumes import FROM_DICOM_AXES

_SAME_PLACE = 0.01  # millimetres
_EVEN = 0.05  # of a step
_GAP = 1.75  # steps


class _Slice(NamedTuple):
    position: np.ndarray
    orientation: np.ndarray  # [2, 3]: along a row, and down a column
    spacing: np.ndarray  # between rows, and between columns
    slope: float
    intercept: float


def _holder(data: Dataset, frame: int, sequence: str) -> Dataset:
    """Enhanced images keep a frame's attributes in functional groups."""
    for groups, item in ("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0):
        if data.get(groups) and (items := data[groups][item].get(sequence)):
            return items[0]
    return data


def _slice(data: Dataset, frame: int = 0) -> _Slice:
    rescale = _holder(data, frame, "PixelValueTransformationSequence")
    return _Slice(
        np.array(_holder(data, frame, "PlanePositionSequence").get("ImagePositionPatient") or [], float),
        np.array(_holder(data, frame, "PlaneOrientationSequence").get("ImageOrientationPatient") or [], float),
        np.array(_holder(data, frame, "PixelMeasuresSequence").get("PixelSpacing") or [1, 1], float),
        float(rescale.get("RescaleSlope") or 1),
        float(rescale.get("RescaleIntercept") or 0),
    )


def _require_whole(positions: np.ndarray) -> None:
    """A scanner may change its step within a series. One long step among equal ones is a missing slice."""
    steps = np.diff(positions)
    if repeats := np.count_nonzero(steps < _SAME_PLACE):
        raise UnreadableImage(
            f"{repeats:,} of its slices repeat the position of another, so it is 4-D or has duplicate files; keep one "
            "time point, echo or copy"
        )
    for place, step in enumerate(steps):
        around = np.concatenate([steps[max(0, place - 1) : place], steps[place + 1 : place + 2]])
        usual = np.median(steps) if len(steps) > 2 else steps.min()
        is_multiple = step >= _GAP * usual and abs(step / usual - round(step / usual)) < 2 * _EVEN
        is_in_thicker_part = len(around) and np.abs(around / step - 1).min() < _EVEN
        if is_multiple and not is_in_thicker_part:
            raise UnreadableImage(
                f"a slice is missing: after slice {place + 1} of {len(positions)} there is a step of {step:.3g} mm, "
                f"where {usual:.3g} mm is usual; copy the series again"
            )


def _frames(slices: Sequence[_Slice], read: Callable[[int], np.ndarray], cutting: Cutting) -> list[Frame]:
    """`Frame.file` is the slice's place in `slices`. A tilted gantry's slices are taken as they are."""
    along, down = slices[0].orientation.reshape(2, 3)
    if any(not np.allclose(own.orientation, slices[0].orientation, atol=0.01) for own in slices):
        raise UnreadableImage("its slices are not parallel, so they form no volume; keep those of one plane")
    normal = np.cross(along, down)
    heights = np.array([own.position @ normal for own in slices])
    order = heights.argsort()
    _require_whole(positions := heights[order])
    first = read(0)
    check_scan_size((len(slices), *first.shape))
    if first.ndim != 2:
        raise UnreadableImage("its slices are in colour; export them in grey")
    voxels = np.empty((len(slices), *first.shape), np.float32)
    for place, index in enumerate(order):
        if (values := read(index)).shape != first.shape:
            raise UnreadableImage("its slices differ in size, so they form no volume; keep those of one size")
        voxels[place] = values * slices[index].slope + slices[index].intercept
    steps = np.diff(positions)
    affine = np.eye(4)
    affine[:3, :3] = np.stack([along * slices[0].spacing[1], down * slices[0].spacing[0], normal * steps.mean()], 1)
    volume = Volume(voxels.T, FROM_DICOM_AXES @ affine, positions if np.ptp(steps) > _EVEN * steps.mean() else None)
    return [frame._replace(file=int(order[frame.file])) for frame in frames_of_volume(volume, cutting)]


def _as_shown(frames: list[Frame], data: Dataset) -> list[Frame]:
    is_inverse = data.PhotometricInterpretation == "MONOCHROME1"
    return [frame._replace(pixels=255 - frame.pixels) for frame in frames] if is_inverse else frames


def read_series(files: Sequence[Path], cutting: Cutting) -> tuple[list[Frame], tuple[str, ...]]:
    """The frames, numbered in the order of their positions, and the ids of the patient, study and series."""
    headers = [pydicom.dcmread(file, force=True, stop_before_pixels=True) for file in files]
    if any("MOSAIC" in str(header.get("ImageType")) for header in headers):
        raise UnreadableImage("its files are mosaics, each a whole volume; convert them to NIfTI, as dcm2niix does")

    def read(index: int) -> np.ndarray:
        return stored_values(pydicom.dcmread(files[index], force=True))

    return _as_shown(_frames(list(map(_slice, headers)), read, cutting), headers[0]), ids_of(headers[0])


def read_multiframe(path: Path, cutting: Cutting) -> tuple[list[Frame], tuple[str, ...]]:
    """A volume if its frames have different positions, and else a clip."""
    data = pydicom.dcmread(path, force=True, defer_size="1 MB")
    count = int(data.NumberOfFrames)
    check_scan_size((count, data.Rows, data.Columns, data.get("SamplesPerPixel") or 1), count)
    slices = [_slice(data, frame) for frame in range(count)]
    pages = stored_values(data)
    if len({own.position.tobytes() for own in slices}) > 1:
        frames = _frames(slices, pages.__getitem__, cutting)
        has_stored_slices = len({frame.plane for frame in frames}) == 1 and len({own.file for own in frames}) > 1
        frames = [own._replace(number=own.file if has_stored_slices else own.number, file=0) for own in frames]
    elif data.PhotometricInterpretation == "PALETTE COLOR":
        frames = frames_of_clip(pixels.apply_color_lut(pages, data)[..., :3])
    else:
        slope, intercept = slices[0].slope, slices[0].intercept
        rescaled = pages if (slope, intercept) == (1, 0) else pages * np.float32(slope) + np.float32(intercept)
        frames = frames_of_clip(rescaled, cutting.window)
    return _as_shown(frames, data), ids_of(data)
