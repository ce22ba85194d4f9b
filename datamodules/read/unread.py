"""A scan that has not been read yet: a file, or an image in memory."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from datamodules.read.cache import state_of
from datamodules.read.depth import Scaler, check_size
from datamodules.read.frames import Stack
from datamodules.read.image import ImageReader, Scan, flatten
from datamodules.read.label_maps import Masks
from datamodules.read.storage import companions


def as_picture(image: Any, scale: Scaler) -> Image.Image:
    """Takes a Pillow image, or uint8, floats in [0, 1] or values in a window, with channels first, last or absent."""
    if isinstance(image, Image.Image) and image.mode[0] not in "IF":
        return flatten(image.copy())
    pixels = as_array(image)
    if pixels.ndim == 3 and len(pixels) in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise ValueError(f"An image must be grey or RGB, and one has the shape {list(pixels.shape)}. Convert it.")
    if scale.window and pixels.itemsize > 1:
        pixels = scale(pixels)
    if pixels.dtype != np.uint8:
        if not -0.05 < pixels.min() <= pixels.max() < 1.05:  # resampling overshoots a little
            raise ValueError(
                f"Images must be uint8, or floats from 0 to 1, and one is {pixels.dtype} from {pixels.min():g} to "
                f"{pixels.max():g}. Scale them to that range or set data.window, and leave normalising to the model."
            )
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    return flatten(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def as_array(image: Any) -> np.ndarray:
    return np.asarray(image.detach().cpu() if isinstance(image, torch.Tensor) else image)


def volume_in(image: Any) -> np.ndarray | None:
    """[slices, height, width], perhaps after one channel. None for a picture."""
    shape = tuple(getattr(image, "shape", ()))
    shape = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    return as_array(image).reshape(shape) if len(shape) == 3 and shape[0] > 3 and shape[2] > 4 else None


def as_scan(image: Any, reader: ImageReader) -> Scan:
    if (volume := volume_in(image)) is not None:
        return reader.scan_of(Stack(volume))
    return reader.scan_of_picture(lambda scale: as_picture(image, scale))


class UnreadScan(NamedTuple):
    name: str
    content: Any  # a Path, a Scan, or an image in memory
    series: Sequence[Path] = ()  # the DICOM files that the path stands for
    masks: Masks = ()
    crop: bool = False
    sequence: str = ""
    channel: int | None = None

    @property
    def path(self) -> Path | None:
        return self.content if isinstance(self.content, Path) else None

    def read(self, reader: ImageReader) -> Scan:
        if self.path:
            return reader.scan(
                self.path, self.series, masks=self.masks, crop=self.crop, sequence=self.sequence, channel=self.channel
            )
        return self.content if isinstance(self.content, Scan) else as_scan(self.content, reader)

    def picture(self, reader: ImageReader) -> Image.Image:
        scan = self.read(reader)
        check_size(1, 1, len(scan.frames))
        return scan.picture


def state_of_scans(scans: Sequence[UnreadScan]) -> str:
    """It changes when any of their files does, or what is to be read of them."""
    named = (path for scan in scans for path in (scan.content, *scan.masks) if isinstance(path, Path))
    files = [file for path in named for file in (path, *companions(path))]
    state = state_of([*files, *(file for scan in scans for file in scan.series)])
    uses = [(len(scan.series), list(scan.masks), scan.crop, scan.sequence, scan.channel) for scan in scans]
    return hashlib.sha256(ascii((state, uses)).encode()).hexdigest()
