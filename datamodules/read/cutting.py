"""How a volume's greys are cut into frames: into slabs along one axis, and into windows of one size across it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.read.frames import MOST_SLABS, Frame, Region, Source, Stack, Upright, check_scan_size, slices_across

_SLICES_IN_A_SLAB = 3  # of a small volume
_FEWEST_SLABS, _SLAB_MM = 32, 5
_NOISE = 3  # standard deviations
_BLACK = 16  # Air, and the noise around a patient, are darker than this grey.
_SAME_SIZE = 0.01
_MOST_TILES = 3  # along a side
_MOST_MARGIN = 4  # A window is at most so many times as wide as its scan.


def runs_of(positions: np.ndarray, count: int) -> list[np.ndarray]:
    """Returns the slices of each of `count` slabs of one thickness. A slab between two slices takes the nearer."""
    step = (positions[-1] - positions[0]) / max(1, len(positions) - 1) or 1.0
    depths = (positions - positions[0] + step / 2) / (step * len(positions)) * count
    return [
        run if len(run := np.flatnonzero(depths.astype(int) == slab)) else np.abs(depths - slab - 0.5).argmin()[None]
        for slab in range(count)
    ]


def mean_slabs(slices: np.ndarray, runs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.rint(slices[run[0] : run[-1] + 1].mean(0, dtype=np.float32)).astype(np.uint8) for run in runs]


def _extremes(slices: np.ndarray, run: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns a slab's darkest and brightest means over a few slices, and the noise in such a mean."""
    few = min(3, max(1, len(run) // 2))
    near = slices[max(0, run[0] - few // 2) : run[-1] + 1 + (few - 1) // 2].astype(np.int16)
    count = max(1, len(near) - few + 1)
    sums = sum((near[start : start + count] for start in range(1, min(few, len(near)))), near[:count])
    some = near[:, ::4, ::4]
    steps = np.abs(np.diff(some, axis=0))[some[1:] > _BLACK]
    noise = float(np.median(steps)) / math.sqrt(few) if steps.size else 0.0  # The median step is about one deviation.
    return sums.min(0) / np.float32(few), sums.max(0) / np.float32(few), noise


def slabs_with_spots(slices: np.ndarray, runs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns each slab's mean, in which whatever is thinner than the slab keeps its own grey.

    A plain mean dilutes a small lesion. Such a spot is brighter or darker than both neighbouring slabs, which the
    edge of an organ is not.
    """
    slabs, means = [], mean_slabs(slices, runs)
    for at, (run, mean) in enumerate(zip(runs, means, strict=True)):
        darkest, brightest, noise = _extremes(slices, run)
        before, after = means[at - 1] if at else mean, means[min(at + 1, len(means) - 1)]
        rise = (2 * (brightest - np.maximum(before, after) - _NOISE * noise)).clip(0, (brightest - mean).clip(0))
        fall = (2 * (np.minimum(before, after) - darkest - _NOISE * noise)).clip(0, (mean - darkest).clip(0))
        slabs.append(np.rint(mean + np.where(rise >= fall, rise, -fall)).astype(np.uint8))
    return slabs


class Slabbing(NamedTuple):
    """This says what becomes of a volume with more than `MOST_SLABS` slices."""

    thickness: float = _SLAB_MM
    project: Callable[[np.ndarray, Sequence[np.ndarray]], list[np.ndarray]] = slabs_with_spots
    keeps_blanks: bool = False


def _colour_runs(positions: np.ndarray, is_centred: bool) -> list[list[np.ndarray]]:
    """Returns three slabs for each frame. The first frame holds the whole depth, and the others show more detail."""
    frames = min(len(positions) // (3 * _SLICES_IN_A_SLAB), MOST_SLABS // 4)
    parts = runs_of(positions, 3 * frames) if frames > 1 else []
    outer = 3 * (frames // 3) if is_centred else 0
    return [runs_of(positions, 3), *(parts[start : start + 3] for start in range(outer, len(parts) - outer, 3))]


def _slabs(
    slices: np.ndarray, positions: np.ndarray, spacing: float, slabbing: Slabbing
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the slices and the pixels of each frame of one plane, in one colour."""
    if (count := len(positions)) <= MOST_SLABS:
        return list(np.arange(count)[:, None]), list(slices)
    runs = runs_of(positions, int(np.clip(count * spacing / slabbing.thickness, _FEWEST_SLABS, MOST_SLABS)))
    return runs, slabbing.project(slices, runs)


def _without_blanks(slabs: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[np.ndarray, np.ndarray]]:
    filled = [(run, pixels) for run, pixels in slabs if (pixels != pixels[0, 0]).any()]
    return filled if len(filled) > 1 else slabs


def _spans(is_filled: np.ndarray, width: int) -> list[range]:
    """Returns windows of one `width` that cover all that is filled, as near to the middle as they can be."""
    filled, middle = np.flatnonzero(is_filled), (len(is_filled) - width) // 2
    if middle <= 0 or not len(filled):
        return [range(middle, middle + width)]
    first, last = int(filled[0]), int(filled[-1]) + 1 - width  # the starts that reach each end
    if last <= first:
        starts = [min(max(middle, last), first)]
    else:
        starts = np.linspace(first, last, 1 + math.ceil((last - first) / width)).round().astype(int).tolist()
    return [range(start, start + width) for start in starts]


def shown_width(width: float, field: float) -> float:
    """Returns the millimetres that a frame spans. Only a scan of quite another size than its set has its own scale."""
    return min(max(field, width / _MOST_TILES), _MOST_MARGIN * width)


def _windows(slices: np.ndarray, spacing: np.ndarray, field: float | None) -> list[tuple[range, range]]:
    """Returns the rows and columns of each frame of a slab. A scan that is wider than the `field` is tiled."""
    width = float((spacing * slices.shape[1:]).max())
    if not field or abs(width / field - 1) < _SAME_SIZE:
        return [(range(slices.shape[1]), range(slices.shape[2]))]
    rows, columns = np.rint(shown_width(width, field) / spacing).clip(1).astype(int).tolist()
    is_filled = slices.max(0) > _BLACK
    return list(itertools.product(_spans(is_filled.any(1), rows), _spans(is_filled.any(0), columns)))


def window_of(pixels: np.ndarray, rows: range, columns: range) -> np.ndarray:
    """Returns these rows and columns. Those that lie outside the pixels are black."""
    inside = pixels[max(0, rows.start) : rows.stop, max(0, columns.start) : columns.stop]
    if inside.shape[:2] == (len(rows), len(columns)):
        return inside
    window = np.zeros((len(rows), len(columns), *pixels.shape[2:]), pixels.dtype)
    top, left = max(0, -rows.start), max(0, -columns.start)
    window[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    return window


def cut(
    upright: Upright,
    axes: Sequence[int],
    is_centred: bool,
    slabbing: Slabbing,
    field: float | None = None,
    region: Region | None = None,
) -> list[Frame]:
    """Cuts a volume as a radiologist sees it, however it was stored.

    Args:
        upright: The volume, with its greys.
        axes: The upright axis to cut along, or all three. With three, three slabs are the colours of each frame.
        is_centred: Whether its object is in the middle, so that only the middle needs detail.
        slabbing: What becomes of many slices.
        field: The millimetres that a frame spans, if not the volume's own width.
        region: The part to cut, if not all.

    Returns:
        The frames, in anatomical order.
    """
    volume, region, frames = upright.volume, region or upright.whole, []
    for axis in axes:
        spacing, is_k = np.delete(upright.spacing, axis)[::-1], upright.stored_axis[axis] == 2
        numbers = np.arange(upright.voxels.shape[axis])[:: upright.direction[axis]][region[axis]]
        positions = np.arange(len(numbers), dtype=float)
        if is_k and volume.positions is not None:
            positions = np.abs(volume.positions[numbers] - volume.positions[numbers[0]])
        colours = (slices_across(colour()[region], axis) for colour in upright.colours)
        windows, depth = _windows(slices := next(colours), spacing, field), upright.spacing[axis]
        if len(axes) == 3:
            triples = _colour_runs(positions, is_centred)
            slabs = [(np.concatenate(runs), np.stack(mean_slabs(slices, runs), -1)) for runs in triples]
        else:
            runs, first = _slabs(slices, positions, depth, slabbing)
            del slices  # Each colour is freed before the next is made.
            others = [_slabs(next(colours), positions, depth, slabbing)[1] for _ in upright.colours[1:]]
            slabs = [
                (run, np.stack(parts, -1) if others else parts[0].copy())
                for run, *parts in zip(runs, first, *others, strict=True)
            ]
            slabs = slabs if len(positions) <= MOST_SLABS or slabbing.keeps_blanks else _without_blanks(slabs)
        aspect = round(float(spacing[0] / spacing[1]), 3)
        for (run, pixels), window in itertools.product(slabs, windows):
            shown = numbers[run[0] : run[-1] + 1]
            number = int(np.sort(shown)[len(shown) // 2])
            file = number if is_k else volume.voxels.shape[2] // 2
            if volume.files:
                file = volume.files[file]
            elif volume.pages:
                number, file = volume.pages[file] if is_k and len(axes) == 1 else number, 0
            source = Source(upright, region, axis, slice(int(run[0]), int(run[-1]) + 1), *window)
            frames.append(Frame(window_of(pixels, *window), number, len(shown), axis + 1, aspect, file, source))
    return frames


def cut_pages(upright: Upright, region: Region | None = None) -> list[Frame]:
    """Makes a frame of each page of a stack."""
    region = region or upright.whole
    colours = [slices_across(colour()[region], 2) for colour in upright.colours]
    window, aspect = (range(colours[0].shape[1]), range(colours[0].shape[2])), float(upright.spacing[1])
    return [
        Frame(
            np.stack(page, -1) if len(page) > 1 else page[0],
            region[2].start + at,
            aspect=aspect,
            source=Source(upright, region, 2, slice(at, at + 1), *window),
        )
        for at, page in enumerate(zip(*colours, strict=True))
    ]


def frames_of_pages(stack: Stack, greys: np.ndarray) -> list[Frame]:
    """`greys` are uint8 [pages, height, width] or [pages, height, width, 3]."""
    check_scan_size(greys.shape, len(greys))
    colours = list(greys.T) if greys.ndim == 4 else [greys.T]
    volume = replace(stack, pages=colours[0].T).as_volume()
    spacing = np.array([1, stack.aspect, 1])
    upright = Upright(volume, colours[0], spacing, np.arange(3), np.ones(3, int), [part.view for part in colours])
    return cut_pages(upright)
