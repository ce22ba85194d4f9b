"""Picture files of several pages: TIFF stacks and animations."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from datamodules.read.depth import UnreadableImage
from datamodules.read.frames import check_scan_size
from datamodules.read.volumes import several_volumes

_PREVIEW = 16  # An image with so many times fewer pixels than the first is its preview, or a slide's label.


def require_one_image(tiff: Any) -> None:
    """The images of an OME-TIFF are different fields, wells or specimens."""
    if tiff.is_ome:
        areas = [series.keyframe.imagelength * series.keyframe.imagewidth for series in tiff.series]
        if (count := sum(_PREVIEW * area > areas[0] for area in areas)) > 1:
            raise UnreadableImage(f"it is an OME-TIFF of {count:,} images; save each as a file of its own")


def hidden_pages(tiff: Any) -> int:
    """Returns the number of pages of a stack that has one directory for all, as ImageJ writes large ones; or 0."""
    if len(tiff.pages) > 1 or not (tiff.is_imagej or tiff.is_shaped):
        return 0
    count = tiff.series[0].size // tiff.pages.first.size
    if tiff.is_imagej and count < tiff.imagej_metadata.get("images", 1):
        raise UnreadableImage("it holds fewer slices than its header says, so it is cut short; copy it again")
    return count if count > 1 else 0


def read_tiff_pages(tiff: Any, hidden: int) -> np.ndarray:
    """Returns [pages, height, width] or [pages, height, width, 3]. `hidden` is the result of `hidden_pages`."""
    first, series = tiff.pages.first, tiff.series[0]
    counts = [size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS" and size > 1]
    if len(counts) > 1:
        raise several_volumes(min(counts))
    if first.photometric not in (0, 1, 2, 6) or first.samplesperpixel == 2:
        raise UnreadableImage("a TIFF stack must be grey or RGB; convert it")
    pages = [page.index for page in tiff.pages if page.shape == first.shape]
    count = hidden or len(pages)
    check_scan_size((count, *first.shape), count)
    stack = series.asarray() if hidden else tiff.asarray(key=pages)
    stack = stack.reshape(-1, *first.shape)
    stack = np.moveaxis(stack, 1, -1) if first.axes[0] == "S" else stack
    stack = stack.reshape(-1, first.imagelength, first.imagewidth, first.samplesperpixel)[..., :3]
    stack = stack.astype(np.uint8) * 255 if stack.dtype == bool else stack
    stack = np.nanmax(stack) - stack if first.photometric == 0 else stack
    return stack[..., 0] if stack.shape[-1] == 1 else stack


def read_animation(path: Path) -> np.ndarray:
    """Returns uint8 [frames, height, width, 3], from a GIF, a PNG or a WebP."""
    with Image.open(path, formats=["GIF", "PNG", "WEBP"]) as animation:
        count = getattr(animation, "n_frames", 1)
        check_scan_size((count, *animation.size, 3), count)
        return np.stack([np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(animation)])
