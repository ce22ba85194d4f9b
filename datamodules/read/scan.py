"""A scan that has been read: its picture or its frames, and its mask."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from datamodules.read.cutting import window_of
from datamodules.read.depth import STRIP_PIXELS, check_size
from datamodules.read.frames import Frame, Source, slices_across
from datamodules.read.showing import Evidence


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


def picture_of(frame: Frame) -> Image.Image:
    return with_size(flatten(Image.fromarray(np.ascontiguousarray(frame.pixels))), frame.size)


def with_size(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    if size == picture.size:
        return picture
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
    source: Source | None = None  # of `picture`, if that was cut from a volume or a stack
    whole_size: tuple[int, int] | None = None  # of the largest frame, or of the picture before a crop
    stored_size: tuple[int, int] | None = None  # of a picture whose pixels were not square
    pixel_area: float | None = None  # of a stored pixel of a picture, in square millimetres
    labels: np.ndarray | None = None  # its mask, on a volume's stored grid or as [width, height] of `picture`
    sizes: dict[int, float] | None = None  # of each label, in `unit`
    unit: str = ""

    @classmethod
    def of(cls, frames: Sequence[Frame], ids: tuple[str, ...] = ("", "", "")) -> "Scan":
        middle, (widths, heights) = frames[len(frames) // 2], zip(*(frame.size for frame in frames), strict=True)
        scan = cls(picture_of(middle), ids=ids, frames=frames if len(frames) > 1 else (), source=middle.source)
        # A frame with no source was resized for a model already.
        return scan._replace(whole_size=(max(widths), max(heights))) if middle.source else scan

    @property
    def positions(self) -> list[float]:
        """Each frame lies so far along its stack, from 0 to 1."""
        evenly = (np.arange(len(self.frames)) + 0.5) / max(1, len(self.frames))
        return [frame.source.position if frame.source else at for frame, at in zip(self.frames, evenly, strict=True)]

    def without_voxels(self) -> "Scan":
        """Returns a copy that keeps only its frames, so that its volume is freed before the next is read."""
        if not self.source:
            return self
        nothing = self.source.upright.with_greys(np.empty((0, 0, 0), np.uint8))
        frames = [
            frame._replace(source=frame.source and frame.source._replace(upright=nothing)) for frame in self.frames
        ]
        return self._replace(frames=frames, source=self.source._replace(upright=nothing), labels=None)

    def pictures(self) -> Iterator[Image.Image]:
        return map(picture_of, self.frames) if self.frames else iter([self.picture])

    def mask_pictures(self) -> Iterator[Image.Image]:
        """Yields a picture that is white inside any label for each of `pictures`, or nothing without a mask."""
        if self.labels is None:
            return
        parts = [(frame.source, frame.size) for frame in self.frames] or [(self.source, self.picture.size)]
        for source, size in parts:
            if source:
                slices = slices_across(source.upright.as_upright(self.labels)[source.region], source.axis)
                inside = window_of(slices[source.slices].max(0) > 0, source.rows, source.columns)
            else:
                inside = self.labels.T > 0
            yield with_size(Image.fromarray(inside * np.uint8(255)), size)
