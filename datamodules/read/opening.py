"""Telling a file's format, opening an ordinary picture, and saying why a file cannot be opened."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from datamodules.read.deep import read_deep_png
from datamodules.read.depth import MOST_PIXELS, Scaler, UnreadableImage, check_size
from datamodules.read.storage import has_suffix

# A fixed list: for some other formats, such as EPS, Pillow runs an interpreter on the file.
FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000"]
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
def quiet_decoders() -> Iterator[None]:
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


def from_samples(samples: np.ndarray, orientation: int = 1) -> Image.Image:
    picture = Image.fromarray(samples[..., 0] if samples.shape[-1] == 1 else samples)
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def open_picture(path: Path, kind: str | None, scale: Scaler) -> Image.Image:
    # Given a path, Pillow maps an uncompressed TIFF into memory and scrambles it if it is stored rotated.
    with path.open("rb") as file, Image.open(file, formats=FORMATS) as picture:
        # A phone's JPEG may carry a depth map or a preview as further frames.
        check_size(*picture.size, 1 if picture.format in ("MPO", "TIFF") else getattr(picture, "n_frames", 1))
        if kind == "png" and _header(path)[_PNG_DEPTH_OFFSET] == 16:
            return from_samples(read_deep_png(path, scale), picture.getexif().get(ExifTags.Base.Orientation, 1))
        if picture.format == "WEBP":  # Pillow would hold four copies of it
            import imagecodecs

            samples = imagecodecs.webp_decode(path.read_bytes(), 0, hasalpha=picture.has_transparency_data)
            return from_samples(samples, picture.getexif().get(ExifTags.Base.Orientation, 1))
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    return Image.fromarray(scale(np.asarray(picture))) if picture.mode[0] in "IF" else picture


@contextmanager
def plain_reasons(path: Path) -> Iterator[None]:
    """Turns a decoder's failure into a reason that a user can act on."""
    try:
        yield
    except UnreadableImage:
        raise
    except MemoryError:  # the machine's fault, and not the file's
        raise MemoryError(f"Too little memory is free to read {path}.") from None
    except FileNotFoundError:
        raise UnreadableImage("there is no such file, or it is a broken link") from None
    except PermissionError:
        raise UnreadableImage("there is no permission to read it") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it is over the limit of {MOST_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        if has_suffix(path, (".img",)):
            raise UnreadableImage("its header is missing; put the .hdr of the same name beside it") from None
        raise UnreadableImage("it is not a PNG, JPEG, TIFF, BMP, WebP, DICOM or NIfTI image; convert it") from None
    except Exception as error:  # decoders raise all kinds on damaged files, and their text may quote the header
        reason = f"it is damaged, cut short or in an unusual encoding ({type(error).__name__}); export it again"
        raise UnreadableImage(reason) from None
