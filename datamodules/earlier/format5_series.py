"""DICOM series and multi-frame files as formats 4 and 5 read them: with their padding, and with no slice left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, pixels

from datamodules.earlier.format5_frames import Cutting
from datamodules.read.depth import UnreadableImage
from datamodules.read.dicom import ids_of, stored_values
from datamodules.read.dicom_display import holder, rescale_of
from datamodules.read.frames import Frame, Stack, Volume, check_scan_size
from datamodules.read.series import has_positions, open_multiframe, read_headers
from datamodules.read.slices import Slice, grid_of, placement_of, require_whole


def _rescale(data: Dataset, frame: int = 0) -> tuple[float, float]:
    return rescale_of(holder(data, "PixelValueTransformationSequence", frame))


def _frames(origins: Sequence[tuple[Dataset, int]], read: Callable[[int], np.ndarray], cutting: Cutting) -> list[Frame]:
    slices = [Slice.of(*origin) for origin in origins]
    if not all(one.is_parallel_to(slices[0]) for one in slices):
        raise UnreadableImage("its slices are not parallel, so they form no volume; keep those of one plane")
    heights = np.array([one.position @ slices[0].normal for one in slices])
    order = heights.argsort()
    require_whole(positions := heights[order])
    first = read(0)
    check_scan_size((len(slices), *first.shape))
    if first.ndim != 2:
        raise UnreadableImage("its slices are in colour; export them in grey")
    voxels = np.empty((len(slices), *first.shape), np.float32)
    for position, index in enumerate(order):
        if (values := read(index)).shape != first.shape:
            raise UnreadableImage("its slices differ in size, so they form no volume; keep those of one size")
        slope, intercept = _rescale(*origins[index])
        voxels[position] = values * slope + intercept
    volume = Volume(voxels.T, *grid_of(slices[0], positions), files=order.tolist())
    return cutting.frames(replace(volume, placement=placement_of([slices[at] for at in order], volume.affine)))


def _as_shown(frames: list[Frame], data: Dataset) -> tuple[list[Frame], tuple[str, ...]]:
    is_inverse = data.PhotometricInterpretation == "MONOCHROME1"
    return [frame._replace(pixels=255 - frame.pixels) for frame in frames] if is_inverse else frames, ids_of(data)


def read_series(files: Sequence[Path], cutting: Cutting) -> tuple[list[Frame], tuple[str, ...]]:
    def read(index: int) -> np.ndarray:
        return stored_values(pydicom.dcmread(files[index], force=True))

    headers = read_headers(files)
    return _as_shown(_frames([(header, 0) for header in headers], read, cutting), headers[0])


def read_multiframe(path: Path, cutting: Cutting) -> tuple[list[Frame], tuple[str, ...]]:
    data, pages = open_multiframe(path)
    if has_positions(data):
        frames = _frames([(data, frame) for frame in range(len(pages))], pages.__getitem__, cutting)
        has_stored_slices = len({frame.plane for frame in frames}) == 1 and len({frame.file for frame in frames}) > 1
        frames = [frame._replace(number=frame.file if has_stored_slices else frame.number, file=0) for frame in frames]
    elif data.PhotometricInterpretation == "PALETTE COLOR":
        frames = Cutting().frames(Stack(pixels.apply_color_lut(pages, data)[..., :3], is_clip=True))
    else:
        slope, intercept = _rescale(data)
        rescaled = pages if (slope, intercept) == (1, 0) else pages * np.float32(slope) + np.float32(intercept)
        frames = cutting.frames(Stack(rescaled, is_clip=True))
    return _as_shown(frames, data)
