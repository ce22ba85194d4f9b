"""The one image reader: any stored picture becomes 8-bit grey or RGB, then a square uint8 array."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from datamodules.reading.deep import read_deep_png, read_deep_tiff
from datamodules.reading.depth import MOST_PIXELS, UnreadableImage, check_size, scale_by_depth

__all__ = ["UnreadableImage", "decode", "fit_channels", "read_image", "resize", "sniff"]

# A fixed list: for some other formats, such as EPS, Pillow runs an interpreter on the file.
_FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000"]
_SIGNATURES = {
    "png": (b"\x89PNG\r\n\x1a\n",),
    "jpeg": (b"\xff\xd8\xff",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "dicom": (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0", b"\x02\0\0\0UL"),  # no preamble
}
_PNG_DEPTH_OFFSET = 24


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)


def sniff(path: Path) -> str | None:
    """The format by the file's first bytes, for the formats that need it."""
    header = _header(path)
    if header[128:] == b"DICM":
        return "dicom"
    return next((kind for kind, signatures in _SIGNATURES.items() if header.startswith(signatures)), None)


@contextmanager
def _quiet_decoders() -> Iterator[None]:
    """Their warnings may quote a patient's details, and Pillow's size limit gives way to ours."""
    limit, silenced = Image.MAX_IMAGE_PIXELS, logging.root.manager.disable
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
        logging.disable(silenced)


def _from_samples(samples: np.ndarray, orientation: int = 1) -> Image.Image:
    picture = Image.fromarray(samples[..., 0] if samples.shape[-1] == 1 else samples)
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def _open(path: Path, bit_depth: int | None) -> Image.Image:
    kind = sniff(path)
    if kind == "dicom":
        from datamodules.reading.dicom import read_dicom

        return _from_samples(read_dicom(path, bit_depth))
    if kind == "tiff" and (deep := read_deep_tiff(path, bit_depth)):
        return _from_samples(*deep)
    # Given a path, Pillow maps an uncompressed TIFF into memory and scrambles it if it is stored rotated.
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as picture:
        # A phone's JPEG may carry a depth map or a preview as further frames.
        check_size(*picture.size, 1 if picture.format in ("MPO", "TIFF") else getattr(picture, "n_frames", 1))
        if kind == "png" and _header(path)[_PNG_DEPTH_OFFSET] == 16:
            return _from_samples(read_deep_png(path, bit_depth), picture.getexif().get(ExifTags.Base.Orientation, 1))
        upright = ImageOps.exif_transpose(picture)
    if upright.mode[0] in "IF":
        return Image.fromarray(scale_by_depth(np.asarray(upright), None, bit_depth))
    return upright


def _flatten(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        for background in "black", "white":  # a black drawing on transparency would vanish on black
            flat = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert("RGB")
            if flat.getbbox():
                break
        picture = flat
    if picture.mode in ("1", "L"):
        return picture.convert("L")
    picture = picture.convert("RGB")
    red, green, blue = picture.split()
    return red if red.tobytes() == green.tobytes() == blue.tobytes() else picture


def decode(path: Path, bit_depth: int | None = None) -> Image.Image:
    """The upright picture at full size, in mode L if it has no colour and RGB otherwise."""
    try:
        with _quiet_decoders():
            return _flatten(_open(path, bit_depth))
    except UnreadableImage:
        raise
    except FileNotFoundError:
        raise UnreadableImage("there is no such file, or it is a broken link") from None
    except PermissionError:
        raise UnreadableImage("there is no permission to read it") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it is over the limit of {MOST_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("it is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image; convert it") from None
    except Exception as error:  # decoders raise all kinds on damaged files, and their text may quote the header
        reason = f"it is damaged, cut short or in an unusual encoding ({type(error).__name__}); export it again"
        raise UnreadableImage(reason) from None


def resize(picture: Image.Image, size: int) -> np.ndarray:
    """uint8 [1 or 3, size, size], antialiased. The whole picture is kept, whatever its aspect."""
    return np.atleast_3d(np.array(picture.resize((size, size), Image.Resampling.BILINEAR))).transpose(2, 0, 1)


def fit_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """uint8 [..., 1 or 3, height, width] with grey repeated, or colour turned to luma."""
    if pixels.shape[-3] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, axis=-3)
    luma = (pixels * np.array([299, 587, 114], np.int32)[:, None, None]).sum(-3, keepdims=True)
    return ((luma + 500) // 1000).astype(np.uint8)


def read_image(path: str | Path, size: int = 32, channels: int = 1, bit_depth: int | None = None) -> torch.Tensor:
    """A uint8 tensor [channels, size, size]; divide it by 255 for a model. Raises `UnreadableImage`."""
    return torch.from_numpy(fit_channels(resize(decode(Path(path), bit_depth), size), channels)).contiguous()
