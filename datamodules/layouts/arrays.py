"""Images in memory: arrays with their labels, or a torch Dataset."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from datamodules.decoded import decode_once
from datamodules.options import FOLDER_SETTINGS, TABLE_SETTINGS, DataOptions
from datamodules.reading.image import Scan, flatten
from datamodules.source import TRAIN, VAL, Source, source_of

ARRAYS = "arrays"  # their `DataOptions.name`
_FORMS = "a folder, a table, a DataFrame, a pair (images, labels), a Dataset of (image, label) or an ImageDataModule"


def as_picture(image: Any) -> Image.Image:
    """From a Pillow image, or from uint8 or floats in [0, 1] with the channels first, last or absent."""
    if isinstance(image, Image.Image) and image.mode[0] not in "IF":
        return flatten(image.copy())
    pixels = np.asarray(image.detach().cpu() if isinstance(image, torch.Tensor) else image)
    if pixels.ndim == 3 and len(pixels) in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise ValueError(f"An image must be grey or RGB, and one has the shape {list(pixels.shape)}. Convert it.")
    if pixels.dtype != np.uint8:
        if not -0.05 < pixels.min() <= pixels.max() < 1.05:  # resampling overshoots a little
            raise ValueError(
                f"Images must be uint8, or floats from 0 to 1, and one is {pixels.dtype} from {pixels.min():g} to "
                f"{pixels.max():g}. Scale them to that range, and leave normalising to the model."
            )
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    return flatten(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def is_pair(data: Any) -> bool:
    """(images, labels), and not a list of two images or of two samples."""
    is_two = isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple)
    return is_two and np.ndim(data[1]) > 0 and math.prod(np.shape(data[1])) == len(data[1])


def _plain(label: Any) -> Any:
    if (count := math.prod(np.shape(label))) != 1:
        raise ValueError(f"Each image needs exactly one label, and one has {count}. Give class numbers or names.")
    value = label.item() if hasattr(label, "item") else np.asarray(label, dtype=object).item()
    if pd.isna(value):
        raise ValueError("An image has no label. Leave such images out.")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _samples(data: Any) -> Iterator[tuple[Any, Any]]:
    if is_pair(data):
        if len(data[0]) != len(data[1]):
            raise ValueError(f"There are {len(data[0]):,} images and {len(data[1]):,} labels. Give one each.")
        yield from zip(*data, strict=True)
        return
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise ValueError(f"The data must be {_FORMS}, not {type(data).__name__}.")
    for item in map(data.__getitem__, range(len(data))):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ValueError(f"The data must be {_FORMS}. These images have no labels.")
        yield item[0], item[1]


def _classes(labels: list[Any], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The classes, and each image's. Numbers that are not among the `names` are places in that list."""
    texts = list(map(str, labels))
    if not set(texts) & set(names) and all(isinstance(label, int) and 0 <= label < len(names) for label in labels):
        texts = [names[label] for label in labels]
    if (present := set(texts)) <= set(names):
        return [name for name in names if name in present], texts
    return [str(label) for label in sorted(set(labels), key=lambda label: (isinstance(label, str), label))], texts


def read_arrays(options: DataOptions, data: Any, val: Any, groups: Any, names: Sequence[str] = ()) -> Source:
    """`groups` are of `val` if that is given. `names` are the classes of a model, for labels that are numbers."""
    options.refuse(["csv", *TABLE_SETTINGS, *FOLDER_SETTINGS], "images in memory have no files and no table.")
    parts = {TRAIN: data} | ({} if val is None else {VAL: val})
    labels: list[Any] = []

    def scans(depth: int | None) -> Iterator[tuple[Scan, int]]:
        labels.clear()
        for split, part in parts.items():
            for image, label in _samples(part):
                labels.append(_plain(label))
                yield Scan(as_picture(image)), split

    decoded = decode_once(replace(options, root="/"), uuid.uuid4().hex, scans)  # they may have changed since
    if not labels:
        raise ValueError("The data holds no images.")
    classes, texts = _classes(labels, list(map(str, getattr(data, "classes", names))))  # as torchvision's sets have
    splits = decoded.facts["label"]
    source = replace(source_of(decoded, pd.Index(classes).get_indexer(texts), classes), splits=splits)
    if groups is None:
        return source
    if len(groups) != (count := int((splits == max(parts)).sum())):
        raise ValueError(f"There are {count:,} images and {len(groups):,} groups. Give one each.")
    known = [None if pd.isna(group) else str(group) for group in np.asarray(groups, dtype=object).tolist()]
    return replace(source, groups=[*[None] * (len(splits) - count), *known])
