"""The one image reader: any stored picture becomes 8-bit grey or RGB, then a square uint8 array."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from datamodules.read.deep import read_deep_png, read_deep_tiff
from datamodules.read.depth import MOST_PIXELS, STRIP_PIXELS, Scaler, SeveralFrames, UnreadableImage, check_size
from datamodules.read.frames import Cutting, Frame, frames_of_clip, frames_of_stack, frames_of_volume
from datamodules.read.volumes import is_volume_file, read_animation, read_tiff_stack, read_volume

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


def _from_samples(samples: np.ndarray, orientation: int = 1) -> Image.Image:
    picture = Image.fromarray(samples[..., 0] if samples.shape[-1] == 1 else samples)
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _open(path: Path, kind: str | None, scale: Scaler, format1: bool) -> Image.Image:
    if kind == "tiff" and (deep := read_deep_tiff(path, scale, format1)):
        return _from_samples(*deep)
    # Given a path, Pillow maps an uncompressed TIFF into memory and scrambles it if it is stored rotated.
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as picture:
        # A phone's JPEG may carry a depth map or a preview as further frames.
        check_size(*picture.size, 1 if picture.format in ("MPO", "TIFF") else getattr(picture, "n_frames", 1))
        if kind == "png" and _header(path)[_PNG_DEPTH_OFFSET] == 16:
            return _from_samples(read_deep_png(path, scale), picture.getexif().get(ExifTags.Base.Orientation, 1))
        if picture.format == "WEBP":  # Pillow would hold four copies of it
            import imagecodecs

            samples = imagecodecs.webp_decode(path.read_bytes(), 0, hasalpha=picture.has_transparency_data)
            return _from_samples(samples, picture.getexif().get(ExifTags.Base.Orientation, 1))
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    return Image.fromarray(scale(np.asarray(picture))) if picture.mode[0] in "IF" else picture


def strips(picture: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """The picture a few rows at a time, each strip with the number of its top row."""
    rows = max(1, STRIP_PIXELS // picture.width)
    for top in range(0, picture.height, rows):
        yield top, picture.crop((0, top, picture.width, min(top + rows, picture.height)))


def flatten(picture: Image.Image) -> Image.Image:
    """In mode L if the picture has no colour, and RGB otherwise. It may be the picture itself."""
    is_opaque = not picture.has_transparency_data
    if is_opaque and picture.mode in ("1", "L"):
        return picture if picture.mode == "L" else picture.convert("L")

    def laid_over(background: str) -> Iterator[tuple[int, Image.Image]]:
        for top, strip in strips(picture):
            if not is_opaque:
                strip = Image.alpha_composite(Image.new("RGBA", strip.size, background), strip.convert("RGBA"))
            yield top, strip.convert("RGB")

    # A black drawing on transparency would vanish on black.
    background = "black" if is_opaque or any(strip.getbbox() for _, strip in laid_over("black")) else "white"
    flat = Image.new("L", picture.size, None)
    for top, strip in laid_over(background):
        if flat.mode == "L":
            red, green, blue = strip.split()
            if red.tobytes() == green.tobytes() == blue.tobytes():
                strip = red
            elif is_opaque and picture.mode == "RGB":
                return picture
            else:
                flat = flat.convert("RGB")
        flat.paste(strip, (0, top))
    return flat


@contextmanager
def _reasons(path: Path) -> Iterator[None]:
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
        raise UnreadableImage("it is not a PNG, JPEG, TIFF, BMP, WebP, DICOM or NIfTI image; convert it") from None
    except Exception as error:  # decoders raise all kinds on damaged files, and their text may quote the header
        reason = f"it is damaged, cut short or in an unusual encoding ({type(error).__name__}); export it again"
        raise UnreadableImage(reason) from None


def content_box(width: int, height: int, size: int, mode: str) -> tuple[slice, slice]:
    """The rows and columns of the square that a picture fills: all of them, or its own shape in the centre."""
    sides = (size if mode == "stretch" else max(1, round(size * side / max(width, height))) for side in (height, width))
    rows, columns = (slice((size - side) // 2, (size + side) // 2) for side in sides)
    return rows, columns


def resize(picture: Image.Image, size: int, mode: str) -> np.ndarray:
    """uint8 [1 or 3, size, size], antialiased. The whole picture is kept, and any margin is black."""
    rows, columns = content_box(*picture.size, size, mode)
    content = picture.resize((columns.stop - columns.start, rows.stop - rows.start), Image.Resampling.BILINEAR)
    square = np.zeros((len(picture.getbands()), size, size), np.uint8)
    square[:, rows, columns] = np.atleast_3d(np.asarray(content)).transpose(2, 0, 1)
    return square


def fit_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """uint8 [..., 1 or 3, height, width] with grey repeated, or colour turned to luma."""
    if pixels.shape[-3] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, axis=-3)
    luma = (pixels * np.array([299, 587, 114], np.int32)[:, None, None]).sum(-3, keepdims=True)
    return ((luma + 500) // 1000).astype(np.uint8)


def picture_of(frame: Frame) -> Image.Image:
    """With square pixels."""
    picture = flatten(Image.fromarray(np.ascontiguousarray(frame.pixels)))
    width, height = picture.size
    size = round(width * max(1, 1 / frame.aspect)), round(height * max(1, frame.aspect))
    check_size(*size)
    return picture.resize(size, Image.Resampling.BILINEAR)


class Scan(NamedTuple):
    picture: Image.Image  # upright and at full size, in mode L if it has no colour and RGB otherwise
    bits: int = 8
    needed_bits: int = 0  # the least depth that holds its values, if it states none
    ids: tuple[str, ...] = ("", "", "")  # of DICOM's patient, study and series; they must reach no output
    frames: Sequence[Frame] = ()  # of a volume or a clip, whose `picture` is the middle one

    @classmethod
    def of(cls, frames: Sequence[Frame], ids: tuple[str, ...] = ("", "", "")) -> "Scan":
        return cls(picture_of(frames[len(frames) // 2]), ids=ids, frames=frames if len(frames) > 1 else ())


@dataclass(frozen=True)
class ImageReader:
    """Reads files as a set's options say, so that a model sees new images as it saw its training images."""

    bit_depth: int | None = None
    guessed_depth: int | None = None
    resize: str = "pad"
    format1_pixels: bool = False
    format2_depth: bool = False
    window: Sequence[float] = ()
    planes: int | None = None
    format4_frames: bool = False

    @property
    def cutting(self) -> Cutting:
        return Cutting.of(self)

    def _picture(self, path: Path) -> Scan:
        scale = Scaler(self.bit_depth, self.guessed_depth, clips_strays=not self.format2_depth)
        ids: tuple[str, ...] = ("", "", "")
        if (kind := sniff(path)) == "dicom":
            from datamodules.read.dicom import read_dicom

            samples, ids = read_dicom(path, scale, self.format1_pixels)
            picture = _from_samples(samples)
        else:
            picture = _open(path, kind, scale, self.format1_pixels)
        return Scan(flatten(picture), scale.bits, scale.needed, ids)

    def _stack(self, path: Path) -> Scan:
        if (kind := sniff(path)) == "dicom":
            from datamodules.read.series import read_multiframe

            return Scan.of(*read_multiframe(path, self.cutting))
        if kind == "tiff":
            return Scan.of(frames_of_stack(read_tiff_stack(path), self.cutting))
        return Scan.of(frames_of_clip(read_animation(path)))

    def scan(self, path: Path, series: Sequence[Path] = ()) -> Scan:
        """A file, or the DICOM `series` that it stands for."""
        with _reasons(path), quiet_decoders():
            if series:
                from datamodules.read.series import read_series

                return Scan.of(*read_series(series, self.cutting))
            if is_volume_file(path):
                return Scan.of(frames_of_volume(read_volume(path), self.cutting))
            try:
                return self._picture(path)
            except SeveralFrames:
                if self.format1_pixels:  # a file that an older run skipped stays out of it
                    raise
                return self._stack(path)

    def decode(self, path: Path) -> Image.Image:
        scan = self.scan(path)
        check_size(*scan.picture.size, len(scan.frames))
        return scan.picture

    def read(self, path: str | Path, size: int, channels: int) -> torch.Tensor:
        return self.fit(self.decode(Path(path)), size, channels)

    def fit(self, picture: Image.Image, size: int, channels: int) -> torch.Tensor:
        """uint8 [channels, size, size]."""
        return torch.from_numpy(fit_channels(resize(picture, size, self.resize), channels)).contiguous()


def decode(path: Path, bit_depth: int | None = None) -> Image.Image:
    return ImageReader(bit_depth).decode(path)


def read_image(
    path: str | Path,
    size: int = 32,
    channels: int = 1,
    bit_depth: int | None = None,
    guessed_depth: int | None = None,
    resize: str = "pad",
) -> torch.Tensor:
    """Read an image file as training does.

    Args:
        path: A PNG, JPEG, TIFF, BMP, WebP or DICOM file.
        size: The side of the result, in pixels.
        channels: 1 for grey, or 3 for colour.
        bit_depth: The bits that a deep image uses, whatever its file says.
        guessed_depth: The bits of a file that states none.
        resize: `pad` keeps an oblong image's shape, with a black margin. Models of formats 1 and 2 need `stretch`.

    Returns:
        A uint8 tensor [channels, size, size]. Divide it by 255 for a model.

    Raises:
        UnreadableImage: With the reason.
    """
    return ImageReader(bit_depth, guessed_depth, resize).read(path, size, channels)
