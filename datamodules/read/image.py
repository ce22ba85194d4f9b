"""The one image reader: any stored picture becomes 8-bit grey or RGB, then a square uint8 array."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from datamodules.read.deep import read_channels, read_deep_page
from datamodules.read.depth import (
    STRIP_PIXELS,
    Scaler,
    SeveralFrames,
    UnreadableImage,
    check_size,
    guess_depth,
)
from datamodules.read.frames import Frame, Stack, Volume
from datamodules.read.opening import from_samples, open_picture, plain_reasons, quiet_decoders, sniff
from datamodules.read.showing import Evidence, Showing
from datamodules.read.stacks import hidden_pages, read_animation, read_tiff_pages, require_one_image
from datamodules.read.storage import has_suffix
from datamodules.read.volumes import ARRAY, is_volume_file, read_array, read_volume
from datamodules.remarks import Remarks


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
    return _with_square_pixels(flatten(Image.fromarray(np.ascontiguousarray(frame.pixels))), frame.aspect)


def _with_square_pixels(picture: Image.Image, aspect: float) -> Image.Image:
    if aspect == 1:
        return picture
    width, height = picture.size
    size = round(width * max(1, 1 / aspect)), round(height * max(1, aspect))
    check_size(*size)
    return picture.resize(size, Image.Resampling.BILINEAR)


class Scan(NamedTuple):
    picture: Image.Image  # upright and at full size, in mode L if it has no colour and RGB otherwise
    bits: int = 8
    needed_bits: int = 0  # the least depth that holds its values, if it states none
    ids: tuple[str, ...] = ("", "", "")  # of DICOM's patient, study and series; they must reach no output
    frames: Sequence[Frame] = ()  # of a volume or a clip, whose `picture` is the middle one
    evidence: Evidence = Evidence()
    left_out: Sequence[tuple[int, str]] = ()  # the files of its series that are no part of it, and what each is

    @classmethod
    def of(cls, frames: Sequence[Frame], ids: tuple[str, ...] = ("", "", "")) -> "Scan":
        return cls(picture_of(frames[len(frames) // 2]), ids=ids, frames=frames if len(frames) > 1 else ())


@dataclass(frozen=True)
class ImageReader(Showing):
    """Reads files as a set's options say, so that a model sees new images as it saw its training images."""

    bit_depth: int | None = None
    guessed_depth: int | None = None
    resize: str = "pad"

    def scaler(self) -> Scaler:
        return Scaler(self.bit_depth, self.guessed_depth, self.window)

    def depth_for(self, needed: Iterable[int]) -> int | None:
        """Returns the depth of a set whose files that state none have `needed` so many bits."""
        return self.guessed_depth or guess_depth(needed)

    def report_darkness(self, fault: str, remarks: Remarks) -> None:
        raise ValueError(fault)

    def unused(self, evidence: Sequence[Evidence], has_deep_pictures: bool) -> dict[str, str]:
        is_overruled = self.window and not self.settled
        depths = [name for name in ("bit_depth", "guessed_depth") if is_overruled and getattr(self, name)]
        overruled = dict.fromkeys(depths, "data.window sets black and white already")
        return super().unused(evidence, has_deep_pictures) | overruled

    def scan_of(self, content: Volume | Stack) -> Scan:
        frames, evidence = self.frames(content)
        return Scan.of(frames)._replace(evidence=evidence)

    def scan_of_picture(self, draw: Callable[[Scaler], Image.Image]) -> Scan:
        """`draw` gets what turns this set's deep values into bytes."""
        scale, evidence = self.scaler(), Evidence()

        def by_values(values: np.ndarray) -> np.ndarray | None:
            nonlocal evidence
            greys, evidence = self.greys_of_picture(values)
            return greys

        scale.by_values = by_values
        picture = draw(scale)
        return Scan(picture, scale.bits, scale.needed, evidence=evidence)

    def _dicom_samples(self, data: Any, scale: Scaler) -> np.ndarray:
        from datamodules.read.dicom import samples_of

        return samples_of(data, scale)

    def _aspect(self, data: Any) -> float:
        from datamodules.read.dicom_display import aspect_of

        return aspect_of(data)

    def _dicom(self, path: Path) -> Scan:
        from datamodules.read.dicom import ids_of, open_single_frame

        data = open_single_frame(path)
        scan = self.scan_of_picture(lambda scale: flatten(from_samples(self._dicom_samples(data, scale))))
        return scan._replace(picture=_with_square_pixels(scan.picture, self._aspect(data)), ids=ids_of(data))

    def _hidden_pages(self, tiff: Any) -> int:
        require_one_image(tiff)
        return hidden_pages(tiff)

    def _deep_tiff(self, tiff: Any, scale: Scaler) -> tuple[np.ndarray, int] | None:
        check_size(1, 1, self._hidden_pages(tiff))
        return read_deep_page(tiff, scale) if (stains := read_channels(tiff, scale)) is None else (stains, 1)

    def _picture(self, path: Path, kind: str | None, scale: Scaler) -> Image.Image:
        if kind == "tiff":
            import tifffile

            with tifffile.TiffFile(path) as tiff:
                if deep := self._deep_tiff(tiff, scale):
                    return flatten(from_samples(*deep))
        return flatten(open_picture(path, kind, scale))

    def _series(self, files: Sequence[Path]) -> Scan:
        from datamodules.read.dicom import ids_of
        from datamodules.read.series import read_headers, read_series

        volume, layout = read_series(files, headers := read_headers(files))
        frames, evidence = self.frames(volume)
        scan = Scan.of([frame._replace(file=layout.order[frame.file]) for frame in frames], ids_of(headers[0]))
        return scan._replace(evidence=evidence, left_out=list(layout.left_out.items()))

    def _multiframe(self, path: Path) -> Scan:
        from datamodules.read.dicom import ids_of
        from datamodules.read.series import clip_of_frames, has_positions, open_multiframe, volume_of_frames

        data, stored = open_multiframe(path)
        if not has_positions(data):
            return self.scan_of(clip_of_frames(data, stored, bool(self.window)))._replace(ids=ids_of(data))
        volume, layout = volume_of_frames(data, stored)
        frames, evidence = self.frames(volume)
        if len({frame.plane for frame in frames}) == 1 and len({frame.file for frame in frames}) > 1:
            frames = [frame._replace(number=layout.order[frame.file]) for frame in frames]  # as the file counts
        return Scan.of([frame._replace(file=0) for frame in frames], ids_of(data))._replace(evidence=evidence)

    def _animation(self, path: Path) -> Scan:
        return self.scan_of(Stack(read_animation(path), is_clip=True))

    def _several_frames(self, path: Path, fault: UnreadableImage) -> Scan:
        if (kind := sniff(path)) != "tiff":
            return self._multiframe(path) if kind == "dicom" else self._animation(path)
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            return self.scan_of(Stack(read_tiff_pages(tiff, self._hidden_pages(tiff))))

    def _is_volume(self, path: Path) -> bool:
        return is_volume_file(path)

    def _volume(self, path: Path) -> Scan:
        return self.scan_of(read_array(path) if has_suffix(path, ARRAY) else read_volume(path))

    def scan(self, path: Path, series: Sequence[Path] = ()) -> Scan:
        """Reads a file, or the DICOM `series` that it stands for."""
        with plain_reasons(path), quiet_decoders():
            if series:
                return self._series(series)
            if self._is_volume(path):
                return self._volume(path)
            try:
                if (kind := sniff(path)) == "dicom":
                    return self._dicom(path)
                return self.scan_of_picture(lambda scale: self._picture(path, kind, scale))
            except SeveralFrames as fault:
                return self._several_frames(path, fault)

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
