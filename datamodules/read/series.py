"""DICOM slices as one volume or clip, whether they are the files of a series or the frames of one file."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, pixels

from datamodules.read.depth import Scaler, UnreadableImage
from datamodules.read.dicom import stored_values
from datamodules.read.dicom_display import aspect_of, display, has_display_rule, real_values, stated_of
from datamodules.read.frames import Stack, Volume, check_scan_size
from datamodules.read.slices import Arrangement, Slice, arrange, placement_of


def read_headers(files: Sequence[Path]) -> Sequence[Dataset]:
    headers = [pydicom.dcmread(file, force=True, stop_before_pixels=True) for file in files]
    if any("MOSAIC" in str(header.get("ImageType")) for header in headers):
        raise UnreadableImage(
            "its files are mosaics, each a whole volume; convert them to NIfTI, as dcm2niix does, and save the volume "
            "to classify as a 3-D file"
        )
    return headers


def _volume(origins: Sequence[tuple[Dataset, int]], read: Callable[[int], np.ndarray]) -> tuple[Volume, Arrangement]:
    """Each of the `origins` is a slice's header and its frame there. `read` gives a slice's real values."""
    slices = [Slice.of(*origin) for origin in origins]
    layout = arrange(slices, read)
    rows, columns, samples = slices[layout.order[0]].shape
    check_scan_size((len(layout.order), rows, columns))
    if samples > 1:
        raise UnreadableImage("its slices are in colour; export them in grey")
    voxels = np.empty((len(layout.order), *read(layout.order[0]).shape), np.float32)
    for position, index in enumerate(layout.order):
        voxels[position] = read(index)
    stated = statistics.mode(stated_of(*origins[index]) for index in layout.order)  # A window may change on the way.
    volume = Volume(voxels.T, layout.affine, layout.positions, stated, 2, is_parallel=layout.is_parallel)
    return replace(volume, placement=placement_of([slices[index] for index in layout.order], layout.affine)), layout


def read_series(files: Sequence[Path], headers: Sequence[Dataset]) -> tuple[Volume, Arrangement]:
    def read(index: int) -> np.ndarray:
        data = pydicom.dcmread(files[index], force=True)
        return real_values(data, stored_values(data))

    volume, layout = _volume([(header, 0) for header in headers], read)
    return replace(volume, files=layout.order), layout


def open_multiframe(path: Path) -> tuple[Dataset, np.ndarray]:
    """Returns the file, and the stored values of its frames."""
    data = pydicom.dcmread(path, force=True, defer_size="1 MB")
    count = int(data.NumberOfFrames)
    check_scan_size((count, data.Rows, data.Columns, data.get("SamplesPerPixel") or 1), count)
    return data, stored_values(data)


def has_positions(data: Dataset) -> bool:
    """The frames of a volume lie in different places, and those of a clip do not."""
    return len({Slice.of(data, frame).position.tobytes() for frame in range(int(data.NumberOfFrames))}) > 1


def volume_of_frames(data: Dataset, stored: np.ndarray) -> Volume:
    origins = [(data, frame) for frame in range(len(stored))]
    volume, layout = _volume(origins, lambda frame: real_values(data, stored[frame], frame))
    return replace(volume, pages=layout.order)


def read_label_map(path: Path) -> Volume | np.ndarray:
    """Returns a DICOM mask as a volume, or as [height, width] if it has one frame."""
    data = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if "PixelData" not in data or len(data.get("SegmentSequence") or ()) > 1:
        raise UnreadableImage("it holds contours or several segments; export it as a label map in NIfTI or NRRD")
    if int(data.get("NumberOfFrames") or 1) == 1:
        return stored_values(data)
    stored = open_multiframe(path)[1]
    return volume_of_frames(data, stored) if has_positions(data) else Stack(stored).as_volume()


def clip_of_frames(data: Dataset, stored: np.ndarray, has_window: bool) -> Stack:
    """Frames that say how to show them are shown as single frames are, unless the user `has_window`."""
    aspect = aspect_of(data)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        return Stack(pixels.apply_color_lut(stored, data)[..., :3], aspect, is_clip=True)
    if stored.ndim == 4:
        return Stack(stored, aspect, is_clip=True)
    is_shown = not has_window and (has_display_rule(data) or stored.dtype == np.uint8)
    pages = np.empty(stored.shape, np.uint8 if is_shown else np.float32)
    for frame, page in enumerate(stored):
        pages[frame] = display(data, page, 8, Scaler(), frame) if is_shown else real_values(data, page, frame)
    return Stack(pages, aspect, stated_of(data), is_clip=True)
