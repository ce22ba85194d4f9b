"""Telling a label map from a scan by its values."""

from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from datamodules.read.cache import file_state
from datamodules.read.image import ImageReader, quiet_decoders
from datamodules.read.volumes import channel_count, is_volume_file, read_volume, volume_shape

_FEW_LABELS = 8  # So few values are labels, however they are arranged.
_LEAST_REGION = 8  # Fewer pixels than this are specks, such as the last slice of a head has.
_MOST_VALUES = 2**18  # A larger picture is judged by some of its rows.
_FAINT = 32  # No label is this close to its background and survives JPEG.
_LARGE_FILE = 2**20
_MOST_BYTES_A_VOXEL = 0.15  # A large label map compresses to far less.


class Look(Enum):
    UNREADABLE = auto()
    BLANK = auto()
    LABELS = auto()  # It has regions of exactly one value.
    FAINT_LABELS = auto()  # It has a few of the darkest shades, as an empty slice's noise has too.
    BLURRED_LABELS = auto()  # It has them but for their edges, as after JPEG or resizing.
    MOSTLY_FLAT = auto()  # It may be a soft mask, or a small scan on a large background.
    SCAN = auto()


LABEL_LOOKS = Look.LABELS, Look.FAINT_LABELS, Look.BLURRED_LABELS


class Sight(NamedTuple):
    look: Look
    shape: tuple[int, ...] = ()


def size_of(path: Path) -> int:
    return next(iter(file_state(path)), 0)


def _has_plateaus(counts: np.ndarray) -> bool:
    """Whether a histogram of 256 shades is a few spikes. Tissue makes humps.

    A spike at black or white is sharper, since half of JPEG's ripples are clipped there.
    """
    span = int(np.ptp(np.flatnonzero(counts)))
    reach = max(_FAINT // 2, span // 10)
    rest, foreground = counts.copy(), 0
    for _ in range(_FEW_LABELS):
        spikes = np.convolve(rest, np.ones(3, int), "same")
        peak = int(spikes.argmax())
        around = slice(max(0, peak - reach), peak + reach + 1)
        if spikes[peak] < max((0.3 if 1 < peak < 254 else 0.4) * counts[around].sum(), 0.1 * rest.sum(), _LEAST_REGION):
            break
        rest[around] = 0
        foreground = foreground or int(rest.sum())
    return foreground > 0 and rest.sum() <= min(0.4 * foreground, 0.12 * counts.sum())


def _has_regions(rows: np.ndarray, next_rows: np.ndarray, levels: np.ndarray, is_inside: np.ndarray) -> bool:
    """An atlas has many labels, but neighbouring ones are unrelated numbers. A smooth scan steps to the next shade."""
    steps = np.abs(np.diff(np.searchsorted(levels, rows), axis=1))[is_inside[:, 1:] & is_inside[:, :-1]]
    is_level = len(steps) > 0 and (steps == 0).mean() >= 0.75 and (rows == next_rows)[is_inside].mean() >= 0.6
    return bool(is_level and (steps == 1).sum() <= 0.4 * (steps > 0).sum())


def _look_of(values: np.ndarray, grey: np.ndarray | None = None) -> Look:
    """`values` has a number for each pixel or voxel. A picture also comes in `grey`."""
    lines = values.reshape(-1, values.shape[-1])
    filled = np.flatnonzero((lines != lines[0, 0]).any(1))
    if not len(filled):
        return Look.BLANK
    step = len(filled) * lines.shape[1] // _MOST_VALUES + 1
    rows, blank_pixels = lines[filled[::step]], (len(lines) - len(filled)) * lines.shape[1] // step
    levels, counts = np.unique(rows, return_counts=True)
    is_inside = rows != (lines[0, 0] if blank_pixels else levels[counts.argmax()])
    if len(levels) <= _FEW_LABELS:
        if is_inside.sum() < _LEAST_REGION:
            return Look.BLANK
        return Look.FAINT_LABELS if grey is not None and np.ptp(grey) < _FAINT else Look.LABELS
    if _has_regions(rows, lines[filled[::step] - 1], levels, is_inside):
        return Look.LABELS if grey is None else Look.BLURRED_LABELS
    if grey is None:  # A volume is stored without loss, so its plateaus are exact, even after resampling.
        counts[counts.argmax()] += blank_pixels
        on_plateaus = np.sort(counts)[-_FEW_LABELS:].sum()
        has_plateaus = counts.sum() - on_plateaus <= min(0.5 * is_inside.sum(), 0.1 * counts.sum())
    else:
        counts = np.bincount(grey[:: grey.size // _MOST_VALUES + 1].ravel(), minlength=256)
        has_plateaus = _has_plateaus(counts)
    if has_plateaus:
        return Look.BLURRED_LABELS
    return Look.MOSTLY_FLAT if np.sort(counts)[-_FEW_LABELS:].sum() >= 0.7 * counts.sum() else Look.SCAN


def _see_volume(path: Path) -> Sight:
    shape, size = volume_shape(path), size_of(path)
    if channel_count(path) > 1:
        return Sight(Look.SCAN, shape[:3])
    if path.suffix.casefold() == ".gz" and size > max(_LARGE_FILE, _MOST_BYTES_A_VOXEL * np.prod(shape, dtype=float)):
        return Sight(Look.SCAN, shape)
    return Sight(_look_of(np.nan_to_num(read_volume(path).voxels.squeeze().T)), shape)


def _numbers(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 2 else pixels @ np.array([2**16, 2**8, 1], np.int32)


def _see_picture(path: Path) -> Sight:
    scan = ImageReader().scan(path)
    picture, shape = scan.picture, (*scan.picture.size, max(1, len(scan.frames)))
    if scan.frames:
        frames = [frame.pixels for frame in scan.frames if frame.pixels.shape == scan.frames[0].pixels.shape]
        picture = Image.fromarray(np.concatenate(frames[:: len(frames) // 32 + 1]))
    grey = np.asarray(picture.convert("L"))
    if path.suffix.casefold() in (".jpg", ".jpeg") and np.ptp(grey) < _FAINT // 4:
        return Sight(Look.BLANK, shape)
    look = _look_of(_numbers(np.asarray(picture)), grey)
    if look in LABEL_LOOKS and scan.stored_size and picture.mode == "L":  # A window or PET's scale may flatten tissue.
        from datamodules.read.dicom import open_single_frame, stored_values

        stored = stored_values(open_single_frame(path))
        if stored.itemsize > 1 and (as_stored := _look_of(stored)) not in LABEL_LOOKS:
            look = as_stored
    return Sight(look, shape)


def see(path: Path) -> Sight:
    try:
        with quiet_decoders():
            return _see_volume(path) if is_volume_file(path) else _see_picture(path)
    except MemoryError:
        raise
    except Exception:  # Decoders raise all kinds. If the file is a sample, reading it will say why.
        return Sight(Look.UNREADABLE)
