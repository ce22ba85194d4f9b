"""The one image reader: any stored picture becomes 8-bit grey or RGB, then a square uint8 array."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from datamodules.read.deep import read_channels, read_deep_page
from datamodules.read.depth import (
    Scaler,
    SeveralFrames,
    UnreadableImage,
    check_size,
    guess_depth,
)
from datamodules.read.frames import Stack, Stated, Volume, size_in_square_pixels
from datamodules.read.label_maps import Masks, read_labels, region_of, resampled, sizes_of
from datamodules.read.opening import from_samples, open_picture, plain_reasons, quiet_decoders, sniff
from datamodules.read.scan import Scan, flatten, picture_of, with_size
from datamodules.read.showing import Evidence, Showing
from datamodules.read.squares import are_squashed, choose_detail, content_box, reduction, resize, square_of
from datamodules.read.stacks import hidden_pages, read_animation, read_tiff_pages, require_one_image
from datamodules.read.storage import has_suffix
from datamodules.read.volumes import ARRAY, is_volume_file, read_array, read_volume
from datamodules.remarks import Remarks
from datamodules.sequence_names import OF_MRI

__all__ = ["ImageReader", "Scan", "UnreadableImage", "content_box", "flatten", "picture_of", "read_image", "resize"]


def fit_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """uint8 [..., 1 or 3, height, width] with grey repeated, or colour turned to luma."""
    if pixels.shape[-3] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, axis=-3)
    luma = (pixels * np.array([299, 587, 114], np.int32)[:, None, None]).sum(-3, keepdims=True)
    return ((luma + 500) // 1000).astype(np.uint8)


@dataclass(frozen=True)
class ImageReader(Showing):
    """Reads files as a set's options say, so that a model sees new images as it saw its training images."""

    bit_depth: int | None = None
    guessed_depth: int | None = None
    resize: str = "pad"
    detail: Sequence[int] = ()  # the width and the height that a larger picture is first reduced to fit
    guessed_resize: bool = False  # whether `resize` was chosen for a set that had only squares

    @property
    def _keeps_sizes(self) -> bool:
        return self.resize == "pad"

    def detail_for(self, shapes: Sequence[tuple[int, int]], size: int) -> Sequence[int]:
        """Returns the detail of a set whose pictures have these widths and heights, for squares of this size."""
        return self.detail if self.detail or self.settled else choose_detail(shapes, size, self.resize)

    def resize_for(self, margins: Sequence[bool | None]) -> str:
        """Returns how new images become square for a set, by what `are_squashed` takes."""
        return "stretch" if not self.settled and are_squashed(margins) else self.resize

    def scaler(self) -> Scaler:
        return Scaler(self.bit_depth, self.guessed_depth, self.window, in_suv=True)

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
        return Scan(picture, scale.bits, scale.needed, evidence=evidence, whole_size=picture.size)

    def _dicom_samples(self, data: Any, scale: Scaler) -> np.ndarray:
        from datamodules.read.dicom import samples_of

        return samples_of(data, scale)

    def _aspect(self, data: Any) -> float:
        from datamodules.read.dicom_display import aspect_of

        return aspect_of(data)

    def _dicom(self, path: Path) -> Scan:
        from datamodules.read.dicom import ids_of, open_single_frame
        from datamodules.read.dicom_display import pixel_area_of

        data = open_single_frame(path)
        scan = self.scan_of_picture(lambda scale: flatten(from_samples(self._dicom_samples(data, scale))))
        size = size_in_square_pixels(*scan.picture.size, self._aspect(data))
        scan = scan._replace(stored_size=scan.picture.size, whole_size=size, pixel_area=pixel_area_of(data))
        return scan._replace(picture=with_size(scan.picture, size), ids=ids_of(data))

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
        return self.scan_of(volume)._replace(ids=ids_of(headers[0]), left_out=list(layout.left_out.items()))

    def _multiframe(self, path: Path) -> Scan:
        from datamodules.read.dicom import ids_of
        from datamodules.read.series import clip_of_frames, has_positions, open_multiframe, volume_of_frames

        data, stored = open_multiframe(path)
        content = (
            volume_of_frames(data, stored) if has_positions(data) else clip_of_frames(data, stored, bool(self.window))
        )
        return self.scan_of(content)._replace(ids=ids_of(data))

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

    def _whole(self, path: Path, series: Sequence[Path], channel: int | None, sequence: str) -> Scan:
        if series:
            return self._series(series)
        if self._is_volume(path):
            is_mri = sequence.partition(" ")[0] in OF_MRI  # Its values may look like those of CT or PET by chance.
            if channel is None and not is_mri:
                return self._volume(path)
            content = read_array(path) if has_suffix(path, ARRAY) else read_volume(path, channel)
            return self.scan_of(replace(content, stated=Stated("MR")) if is_mri else content)
        try:
            if (kind := sniff(path)) == "dicom":
                return self._dicom(path)
            return self.scan_of_picture(lambda scale: self._picture(path, kind, scale))
        except SeveralFrames as fault:
            return self._several_frames(path, fault)

    def _with_mask(self, scan: Scan, masks: Masks, crop: bool) -> Scan:
        if not scan.source:
            labels = read_labels(masks, scan.stored_size or scan.picture.size)
            sizes, unit = sizes_of(labels, scan.pixel_area or 1), "mm2" if scan.pixel_area else "pixels"
            labels, picture = resampled(labels, scan.picture.size), scan.picture
            if crop and (region := region_of(labels, np.ones(2))):
                columns, rows = region
                labels, picture = labels[region], picture.crop((columns.start, rows.start, columns.stop, rows.stop))
            return scan._replace(picture=picture, labels=labels, sizes=sizes, unit=unit)
        upright = scan.source.upright
        labels = read_labels(masks, upright)
        if crop and (region := region_of(upright.as_upright(labels), upright.spacing)):
            frames, evidence = self.frames_within(upright, region, scan.evidence)
            scan = Scan.of(frames, scan.ids)._replace(evidence=evidence, left_out=scan.left_out)
        unit = "mm3" if upright.volume.has_spacing else "voxels"
        return scan._replace(labels=labels, sizes=sizes_of(labels, upright.volume.voxel_sizes), unit=unit)

    def scan(
        self,
        path: Path,
        series: Sequence[Path] = (),
        *,
        masks: Masks = (),
        crop: bool = False,
        sequence: str = "",
        channel: int | None = None,
    ) -> Scan:
        """Reads a file, or the DICOM `series` that it stands for.

        Args:
            path: The file.
            series: All files of its series.
            masks: Label maps and boxes, which are united. A series may have a picture for each of its files.
            crop: Whether to keep only the region of the masks. If nothing is marked, the whole scan is kept.
            sequence: The name of its sequence, which has a grey scale of its own.
            channel: Its place along the fourth axis of the file.
        """
        if crop and not masks:
            raise UnreadableImage("it has no mask, which data.masks=crop needs; add one")
        reader = self.for_sequence(sequence)
        with plain_reasons(path), quiet_decoders():
            scan = reader._whole(path, series, channel, sequence)
            scan = reader._with_mask(scan, masks, crop) if masks else scan
        return scan._replace(evidence=scan.evidence._replace(sequence=sequence)) if sequence else scan

    def square(self, picture: Image.Image, size: int, whole_size: tuple[int, int] | None) -> np.ndarray:
        """Returns uint8 [1 or 3, size, size]. `whole_size` is that of its `Scan`, and None leaves all its detail."""
        if not (whole_size and self.detail):
            return resize(picture, size, self.resize)
        return square_of(picture, size, self.resize, reduction(whole_size, self.detail, self.resize))

    def squares(self, scan: Scan, size: int) -> Iterator[np.ndarray]:
        """Yields uint8 [1 or 3, size, size] for each frame of a scan, or for its one picture."""
        return (self.square(picture, size, scan.whole_size) for picture in scan.pictures())

    def mask_squares(self, scan: Scan, size: int) -> np.ndarray | None:
        """Returns uint8 [frames, size, size], with 255 where `squares` show a label; or None without a mask."""
        masks = [resize(picture, size, self.resize) for picture in scan.mask_pictures()]
        return np.concatenate(masks) if masks else None

    def decode(self, path: Path) -> Image.Image:
        scan = self.scan(path)
        check_size(*scan.picture.size, len(scan.frames))
        return scan.picture

    def read(self, path: str | Path, size: int, channels: int) -> torch.Tensor:
        return self.fit(self.decode(Path(path)), size, channels)

    def fit(self, picture: Image.Image, size: int, channels: int) -> torch.Tensor:
        """uint8 [channels, size, size]."""
        return torch.from_numpy(fit_channels(self.square(picture, size, picture.size), channels)).contiguous()


def decode(path: Path, bit_depth: int | None = None) -> Image.Image:
    return ImageReader(bit_depth).decode(path)


def read_image(
    path: str | Path,
    size: int = 32,
    channels: int = 1,
    bit_depth: int | None = None,
    guessed_depth: int | None = None,
    resize: str = "pad",
    detail: Sequence[int] = (),
) -> torch.Tensor:
    """Read an image file as training does.

    Args:
        path: A PNG, JPEG, TIFF, BMP, WebP or DICOM file.
        size: The side of the result, in pixels.
        channels: 1 for grey, or 3 for colour.
        bit_depth: The bits that a deep image uses, whatever its file says.
        guessed_depth: The bits of a file that states none.
        resize: `pad` keeps an oblong image's shape, with a black margin. Models of formats 1 and 2 need `stretch`.
        detail: The width and the height that a larger image is first reduced to fit, as a model stores them.

    Returns:
        A uint8 tensor [channels, size, size]. Divide it by 255 for a model.

    Raises:
        UnreadableImage: With the reason.
    """
    return ImageReader(bit_depth, guessed_depth, resize, detail).read(path, size, channels)
