"""MedMNIST's .npz files, streamed an image at a time and never unpickled."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from datamodules.columns import TEST, TRAIN, VAL
from datamodules.options import DataOptions
from datamodules.read.archives import open_zip
from datamodules.read.depth import MOST_PIXELS
from datamodules.source import Part, Source, source_from_arrays

_SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}


def _header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """An array's shape, whether it is in Fortran order, its type, and where its values start."""
    if f"{name}.npy" not in archive.namelist():
        raise ValueError(f"it has no array {name}")
    with archive.open(f"{name}.npy") as stream:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        try:
            shape, fortran, dtype = read(stream)
        except (SyntaxError, TokenError, TypeError):
            raise ValueError(f"{name} is damaged") from None
        if dtype.kind not in "uifb" or not shape:
            raise ValueError(f"{name} is not an array of numbers")
        if stream.tell() + math.prod(shape) * dtype.itemsize != archive.getinfo(f"{name}.npy").file_size:
            raise ValueError(f"{name} is cut short")
        return shape, fortran, dtype, stream.tell()


def _are_volumes(shape: Sequence[int]) -> bool:
    return len(shape) == 4 and shape[3] > 4


def _labels(archive: zipfile.ZipFile, split: str) -> np.ndarray:
    shape, images = _header(archive, f"{split}_labels")[0], _header(archive, f"{split}_images")[0]
    is_volume = _are_volumes(images)
    if not is_volume and (len(images) < 3 or images[3:] not in ((), (1,), (3,))):
        raise ValueError(f"{split}_images has the shape {images}, and is neither grey or RGB images nor volumes")
    if not 0 < math.prod(images[1 : 3 + is_volume]) <= MOST_PIXELS:
        raise ValueError(f"{split}_images has the shape {images}, which is empty or over the limit")
    if shape[0] != images[0] or len(shape) > 2:
        raise ValueError(f"{split}_labels has the shape {shape}, and each image needs one label or one row of marks")
    with archive.open(f"{split}_labels.npy") as stream:
        labels = npy.read_array(stream).reshape(shape[0], math.prod(shape[1:]))
    if not np.array_equal(labels, labels.astype(np.int64)):
        raise ValueError(f"{split}_labels are not whole numbers")
    if labels.shape[1] != 1 and not np.isin(labels, [-1, 0, 1]).all():
        raise ValueError(f"{split}_labels has several columns, and those of findings hold only 1, 0 or -1")
    return labels.astype(np.int64)


def holds_volumes(path: Path) -> tuple[int, ...]:
    """Their shape, if it does."""
    with open_zip(path) as archive:
        shape = _header(archive, "train_images")[0]
    return shape[1:] if _are_volumes(shape) else ()


def _images(archive: zipfile.ZipFile, name: str) -> Iterator[np.ndarray]:
    shape, fortran, dtype, start = _header(archive, name)
    with archive.open(f"{name}.npy") as stream:
        if fortran:
            images = iter(npy.read_array(stream))
        else:
            stream.read(start)
            size = math.prod(shape[1:]) * dtype.itemsize
            images = (np.frombuffer(stream.read(size), dtype).reshape(shape[1:]) for _ in range(shape[0]))
        for image in images:
            yield image[..., 0] if shape[3:] == (1,) else image


def read_medmnist(path: Path, options: DataOptions) -> Source:
    with open_zip(path) as archive:
        present = [split for split in _SPLITS if split == "train" or f"{split}_images.npy" in archive.namelist()]
        try:
            labels = {split: _labels(archive, split) for split in present}
            if len({own.shape[1] for own in labels.values()}) > 1:
                raise ValueError("its splits have different numbers of labels for an image")
            if len({_are_volumes(_header(archive, f"{own}_images")[0]) for own in present}) > 1:
                raise ValueError("it mixes images and volumes")
        except ValueError as error:
            raise ValueError(f"{path} is not a MedMNIST set: {error}. Use another.") from None
        marks = np.concatenate(list(labels.values()))
        values = np.unique(marks[:, 0])

        def parts() -> Iterator[Part]:
            for split in present:
                images = _images(archive, f"{split}_images")
                yield _SPLITS[split], images, np.searchsorted(values, labels[split][:, 0])

        source = source_from_arrays(options, [path], parts, [str(value) for value in values], trust_files=True)
        if marks.shape[1] > 1:
            source = replace(source, classes=list(map(str, range(marks.shape[1]))), labels=marks.astype(np.int8))
        return source
