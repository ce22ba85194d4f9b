"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), in torchvision's layout."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.columns import TEST, TRAIN
from datamodules.options import DataOptions
from datamodules.sets import register_set
from datamodules.sets.download import download, fetch_urls
from datamodules.source import Part, Source, source_from_arrays

_FILES = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_MOST_BYTES = 2**30


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Checked by content, since distributions recompress these files and so change their MD5."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or not 0 < math.prod(shape) <= _MOST_BYTES:
                raise ValueError
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile):
        raise ValueError(f"{path} is damaged or cut short. Delete it, and it is downloaded again.") from None


def _load(options: DataOptions, dataset: str, classes: Sequence[str]) -> Source:
    folder = options.folder / dataset / "raw"

    def locate() -> list[Path]:
        files = [folder / (f"{name}.gz" if (folder / f"{name}.gz").is_file() else name) for name in _FILES]
        return files if all(file.is_file() for file in files) else []

    def fetch(staging: Path) -> None:
        import torchvision

        origin = getattr(torchvision.datasets, dataset)
        fetch_urls(origin.mirrors, origin.resources, options.download_timeout, staging)

    def parts() -> Iterator[Part]:
        for split, image_file, label_file in (TRAIN, files[0], files[1]), (TEST, files[2], files[3]):
            images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
            if len(images) != len(labels):
                raise ValueError(f"{image_file} and {label_file.name} differ in length. Copy the set again.")
            yield split, images, labels

    download(options, folder, fetch, locate, ", ".join(f"{name}.gz" for name in _FILES))
    files = locate()
    source = source_from_arrays(options, files, parts, classes, trust_files=True)
    return replace(source, val_fraction=5 / 60, public=True)


@register_set("mnist", epochs=10, thumbnails=True)
def mnist(options: DataOptions) -> Source:
    return _load(options, "MNIST", "0123456789")


@register_set("fashion_mnist", epochs=10, thumbnails=True)
def fashion_mnist(options: DataOptions) -> Source:
    return _load(options, "FashionMNIST", _FASHION)
