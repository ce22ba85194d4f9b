"""PNG and TIFF files of more than 8 bits a sample, of which Pillow may keep only the top byte; and TIFF's channels."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.read.depth import Scaler, UnreadableImage, check_size, to_bytes

_ORIENTATION_TAG, _MAX_SAMPLE_TAG = 274, 281


def _with_alpha(samples: np.ndarray, colours: int, stated: int | None, scale: Scaler) -> np.ndarray:
    pixels = scale(samples[..., :colours], stated)
    if samples.shape[-1] == colours:
        return pixels
    alpha = samples[..., colours : colours + 1]
    return np.concatenate([pixels, to_bytes(alpha, 0, float(alpha.max()))], axis=-1)


def _significant_bits(png: bytes) -> int | None:
    offset = 8
    while offset + 9 <= len(png):
        length, kind, first = struct.unpack_from(">I4sB", png, offset)
        if kind == b"sBIT":
            return int(first)
        offset += length + 12
    return None


def read_deep_png(path: Path, scale: Scaler) -> np.ndarray:
    """uint8 [height, width, samples]."""
    import imagecodecs

    content = path.read_bytes()
    samples = np.atleast_3d(imagecodecs.png_decode(content))
    stated = _significant_bits(content)
    if stated and samples[..., 0].max() >= 2**stated:  # scaled up to 16 bits, as the standard asks
        stated = 16
    return _with_alpha(samples, 1 if samples.shape[-1] < 3 else 3, stated, scale)


def _channels(count: int, read: Callable[[], np.ndarray], scale: Scaler) -> np.ndarray:
    """Microscopes store a page for each stain. They become red, green and blue, in their order."""
    if count > 3:
        raise UnreadableImage(f"it has {count} channels, and a model takes at most three; export three of them")
    pixels = np.moveaxis(read(), 0, -1)
    return np.pad(pixels if pixels.dtype == np.uint8 else scale(pixels), [(0, 0), (0, 0), (0, 3 - count)])


def read_channels(tiff: Any, scale: Scaler) -> np.ndarray | None:
    """Returns uint8 [height, width, 3] if the file's pages are the channels of one picture."""
    if len(tiff.pages) > 1 and len(tiff.series) == 1 and (series := tiff.series[0]).axes == "CYX":
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength * min(series.shape[0], 4), 1)
        return _channels(series.shape[0], series.asarray, scale)
    return None


def read_deep_page(tiff: Any, scale: Scaler) -> tuple[np.ndarray, int] | None:
    """Returns uint8 [height, width, samples] and the EXIF orientation, or None for a plain 8-bit file."""
    page = tiff.pages.first
    # Thumbnails and pyramid levels are smaller than the picture; pages of its own size are a stack.
    frames = sum(other.shape == page.shape for other in tiff.pages) * page.imagedepth
    check_size(page.imagewidth, page.imagelength, frames)
    if page.dtype is None or page.dtype.itemsize == 1:
        return None
    colours = page.samplesperpixel - len(page.extrasamples)
    if page.photometric not in (0, 1, 2) or colours not in (1, 3) or page.samplesperpixel > colours + 1:
        raise UnreadableImage("a TIFF of more than 8 bits must be grey or RGB; convert it")
    samples = np.atleast_3d(np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray())
    largest = np.max(page.tags.valueof(_MAX_SAMPLE_TAG, 0))
    stated = page.bitspersample if page.bitspersample < 16 else None
    if 0 < largest < 65535:  # writers fill in 65535 whatever the depth
        stated = int(largest).bit_length()
    pixels = _with_alpha(samples, colours, stated, scale)
    if page.photometric == 0:  # zero is white
        pixels[..., 0] = 255 - pixels[..., 0]
    return pixels, int(page.tags.valueof(_ORIENTATION_TAG, 1))
