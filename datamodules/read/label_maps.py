"""A scan's mask, from label maps or boxes, as labels on the scan's own grid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from datamodules.read.depth import UnreadableImage, check_size
from datamodules.read.frames import Stack, Upright, Volume
from datamodules.read.opening import FORMATS, plain_reasons, sniff
from datamodules.read.stacks import hidden_pages, read_tiff_pages
from datamodules.read.storage import has_suffix
from datamodules.read.volumes import ARRAY, is_volume_file, read_volume

_MOST_GREYS = 16  # A picture with more has been smoothed or compressed, and shows one label.
_MARGIN = 0.2  # of a region's longest side
_LEAST_MARGIN = 2  # of the finest pixels
_SAME_SHAPE = 0.02


class Box(NamedTuple):
    """A box in stored pixels. `right` and `bottom` lie outside it, and the slices `first` and `last` inside.

    The slices of a DICOM series are counted in the order of its files.
    """

    left: float
    top: float
    right: float
    bottom: float
    first: int | None = None
    last: int | None = None
    label: int = 1
    drawn_on: tuple[int, ...] = ()  # the width and the height of its picture then, if the table says


Masks = Sequence[Path | Box]


def _as_labels(values: np.ndarray) -> np.ndarray:
    """Fractions are probabilities. White is the first label, so that masks of 1 and of 255 agree."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        is_whole = np.abs(values - np.rint(values)).max() < 0.01
        values = np.rint(values).astype(np.int32) if is_whole or values.max() > 1.5 else values >= 0.5
    values = values.astype(np.uint8) if values.dtype == bool else values.clip(0)
    white = values.max()
    return np.where(values == white, 1, values) if white in (255, 65535) and not (values == 1).any() else values


def _read_picture(path: Path) -> np.ndarray:
    with Image.open(path, formats=FORMATS) as opened:
        check_size(*opened.size)
        picture, is_lossy = ImageOps.exif_transpose(opened), opened.format == "JPEG"
    if len(picture.getbands()) == 1:
        values = brightness = np.asarray(picture)
    else:
        *colours, alpha = np.asarray(picture.convert("RGBA"), np.int32).transpose(2, 0, 1)
        red, green, blue = colours = colours * (alpha > 0)
        brightness = np.max(colours, 0) if np.any(colours) or alpha.all() else alpha
        values = brightness if (red == green).all() and (red == blue).all() else red << 16 | green << 8 | blue
    if is_lossy or (brightness.max() > 127 and len(np.unique(values)) > _MOST_GREYS):
        return brightness > max(_MOST_GREYS, brightness.max() / 2)
    return values


def _read(path: Path) -> Volume | np.ndarray:
    """Returns a picture as [height, width], and an array as it is stored."""
    if has_suffix(path, ARRAY):
        return np.load(path, allow_pickle=False).squeeze()
    if is_volume_file(path):
        return read_volume(path)
    if (kind := sniff(path)) == "dicom":
        from datamodules.read.series import read_label_map

        return read_label_map(path)
    if kind == "tiff":
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            if (hidden := hidden_pages(tiff)) or sum(page.shape == tiff.pages.first.shape for page in tiff.pages) > 1:
                pages = read_tiff_pages(tiff, hidden)
                return Stack(pages.max(-1) if pages.ndim == 4 else pages).as_volume()
    return _read_picture(path)


def _misfit(mask: Sequence[int], scan: Sequence[int]) -> UnreadableImage:
    sizes = ("x".join(map(str, shape)) for shape in (mask, scan))
    return UnreadableImage("it is {}, and does not lie on its scan of {}; save it on the scan's grid".format(*sizes))


def _on_picture(mask: Volume | np.ndarray, width: int, height: int) -> np.ndarray:
    """Returns [width, height]. A mask of the picture's shape may have another resolution."""
    values = mask.voxels if isinstance(mask, Volume) else mask.T
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.ndim != 2 or abs(values.shape[0] * height / (values.shape[1] * width) - 1) > _SAME_SHAPE:
        raise _misfit(values.shape, (width, height))
    return resampled(values, (width, height))


def resampled(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns the nearest values on a grid of this shape."""
    if values.shape == tuple(shape):
        return values
    nearest = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(values.shape, shape, strict=True))
    return values[np.ix_(*nearest)]


def _centre(volume: Volume) -> np.ndarray:
    return volume.world @ [*(np.array(volume.voxels.shape) - 1) / 2, 1]


def _states_its_place(volume: Volume) -> bool:
    """A mask that was saved without its scan's header has unit voxels at the origin."""
    return volume.has_spacing and volume.is_oriented and not np.array_equal(np.abs(volume.world), np.eye(4))


def _by_place(mask: Volume, scan: Upright) -> np.ndarray | None:
    """Returns None if most of what is marked lies outside the scan."""
    upright, volume = Upright.of(mask), scan.volume
    is_alike = upright.voxels.shape == scan.voxels.shape and np.allclose(upright.spacing, scan.spacing, rtol=0.05)
    if is_alike and np.linalg.norm(_centre(mask) - _centre(volume)) < scan.spacing.min() / 2:
        return scan.as_stored(upright.voxels)
    if upright.voxels.shape == scan.voxels.shape and (volume.positions is not None or not volume.is_parallel):
        return scan.as_stored(upright.voxels)  # No affine describes such slices.
    from scipy import ndimage

    to_mask = np.linalg.inv(mask.world) @ volume.world
    values = ndimage.affine_transform(mask.voxels, to_mask, 0, volume.voxels.shape, order=0, mode="grid-constant")
    kept = np.count_nonzero(values) * abs(np.linalg.det(to_mask))
    return values if 2 * kept >= np.count_nonzero(mask.voxels) else None


def _on_volume(mask: Volume | np.ndarray, scan: Upright) -> np.ndarray:
    volume, shape = scan.volume, scan.volume.voxels.shape
    if isinstance(mask, np.ndarray):
        if mask.ndim == 2 and (volume.is_clip or shape[2] == 1):
            return np.broadcast_to(_on_picture(mask, *shape[:2])[..., None], shape)
        # An array is stored as nibabel or as ITK gives its scan. A stack's slices come first or last.
        slices_last = mask if volume.has_spacing or mask.ndim != 3 else mask.transpose(1, 0, 2)
        orders = [slices_last, mask.T] if volume.has_spacing and not volume.files else [mask.T, slices_last]
    else:
        is_placed = volume.has_spacing and volume.is_oriented and mask.has_spacing and mask.is_oriented
        is_headless = mask.voxels.shape == shape and _states_its_place(volume) != _states_its_place(mask)
        if is_placed and not is_headless and (values := _by_place(mask, scan)) is not None:
            return values
        orders = [mask.voxels]
    for values in orders:
        if values.shape == shape:
            return values
    raise _misfit(orders[0].shape, shape)


def _draw(labels: np.ndarray, box: Box, stored_order: Sequence[int]) -> None:
    """`labels` are [width, height] or [width, height, slices]. DICOM's slices are counted in their `stored_order`."""
    factors = np.divide(labels.shape[:2], box.drawn_on or labels.shape[:2])
    starts, stops = np.floor(factors * box[:2]).clip(0), np.ceil(factors * box[2:4]).clip(0)
    part = np.atleast_3d(labels)[int(starts[0]) : int(stops[0]), int(starts[1]) : int(stops[1])]
    numbers = np.array(stored_order or range(part.shape[2]))
    is_inside = (numbers >= (box.first or 0)) & (numbers <= (np.inf if box.last is None else box.last))
    if not (part.size and is_inside.any()):
        size = "x".join(map(str, labels.shape))
        raise UnreadableImage(f"its box is empty or lies outside its {size} pixels; correct the table")
    part[..., is_inside] = box.label


def _on_scan(path: Path, at: int, count: int, scan: Upright | tuple[int, int]) -> tuple[np.ndarray, Any]:
    """Returns the values of one of `count` masks, and the part of the scan that they are for."""
    mask = _read(path)
    if not isinstance(scan, Upright):
        return _on_picture(mask, *scan), ...
    files, (width, height, _) = scan.volume.files, scan.volume.voxels.shape
    if isinstance(mask, np.ndarray) and mask.ndim == 2 and count >= len(files) > 1:
        return _on_picture(mask, width, height)[..., None], np.s_[..., np.equal(files, at)]
    return _on_volume(mask, scan), ...


def read_labels(masks: Masks, scan: Upright | tuple[int, int]) -> np.ndarray:
    """Unites masks on the stored grid of a volume, or as [width, height] on a picture of that size."""
    labels = np.zeros(scan.volume.voxels.shape if isinstance(scan, Upright) else scan, np.uint8, order="F")
    for at, mask in enumerate(masks):
        if isinstance(mask, Box):
            labels = labels.astype(np.result_type(labels, np.min_scalar_type(mask.label)), copy=False)
            _draw(labels, mask, (scan.volume.files or scan.volume.pages) if isinstance(scan, Upright) else ())
            continue
        try:
            with plain_reasons(mask):
                values, part = _on_scan(mask, at, len(masks), scan)
        except UnreadableImage as error:
            raise UnreadableImage(f"its mask {mask.name} cannot be used: {error}") from None
        values = _as_labels(values)
        labels = labels.astype(np.result_type(labels, np.min_scalar_type(values.max())), copy=False)
        labels[part] = np.where(values > 0, values, labels[part])
    return labels


def sizes_of(labels: np.ndarray, size: float | np.ndarray) -> dict[int, float]:
    """Returns each label's size, given that of a pixel or a voxel. It may differ along the last axis."""
    marked = labels.T.nonzero()
    names, codes = np.unique(labels.T[marked], return_inverse=True)
    totals = np.bincount(codes, np.broadcast_to(size, labels.shape[-1])[marked[0]])
    return dict(zip(names.tolist(), totals.tolist(), strict=True))


def region_of(labels: np.ndarray, spacing: np.ndarray) -> tuple[slice, ...] | None:
    """Returns the box around all labels with a margin, or None if nothing is marked."""
    axes = set(range(labels.ndim))
    marked = [np.flatnonzero(labels.any(tuple(axes - {axis}))) for axis in sorted(axes)]
    if not len(marked[0]):
        return None
    starts, stops = np.array([(along[0], along[-1] + 1) for along in marked]).T
    margin = max(_MARGIN * ((stops - starts) * spacing).max(), _LEAST_MARGIN * spacing.min())
    steps = np.ceil(margin / spacing - 1e-3).astype(int)
    return tuple(map(slice, (starts - steps).clip(0).tolist(), np.minimum(stops + steps, labels.shape).tolist()))
