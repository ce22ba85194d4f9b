"""Images in memory: arrays with their labels, or a torch Dataset."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from datamodules.columns import TRAIN, VAL
from datamodules.discover.inputs import is_pair
from datamodules.earlier.readers import reader_for
from datamodules.options import FOLDER_SETTINGS, TABLE_SETTINGS, DataOptions
from datamodules.read.decoded import decode_once
from datamodules.read.image import ImageReader, Scan
from datamodules.read.unread import as_array, as_scan
from datamodules.source import Source, source_of

_FORMS = "a folder, a table, a DataFrame, a pair (images, labels), a Dataset of (image, label) or an ImageDataModule"


def _marks(label: Any) -> list[int]:
    marks = np.nan_to_num(as_array(label).astype(float).ravel(), nan=-1)
    if not np.isin(marks, [-1, 0, 1]).all():
        raise ValueError("An image needs one class, or for each finding a 1, a 0, or NaN for no label. Convert them.")
    return list(marks.astype(int).tolist())


def _plain(label: Any) -> Any:
    if math.prod(np.shape(label)) != 1:
        return _marks(label)
    value = label.item() if hasattr(label, "item") else np.asarray(label, dtype=object).item()
    if pd.isna(value):
        raise ValueError("An image has no label. Leave such images out.")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _samples(data: Any) -> Iterator[tuple[Any, Any]]:
    if is_pair(data):
        if len(data[0]) != len(data[1]):
            raise ValueError(f"There are {len(data[0]):,} images and {len(data[1]):,} labels. Give one each.")
        yield from zip(data[0], data[1].to_numpy() if isinstance(data[1], pd.DataFrame) else data[1], strict=True)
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


def _with_marks(source: Source, labels: list[Any], names: Sequence[str]) -> Source:
    """Rows with one 1 each are one-hot classes."""
    if len({np.shape(label) for label in labels}) > 1:
        raise ValueError(
            "The images have different numbers of labels. Give each one class, or a mark for each finding."
        )
    marks = np.array(labels, np.int8)
    names = names if len(names) == marks.shape[1] else [str(place) for place in range(marks.shape[1])]
    is_one_hot = (marks >= 0).all() and (marks.sum(1) == 1).all()
    return replace(source, labels=marks.argmax(1) if is_one_hot else marks, classes=list(names))


def read_arrays(options: DataOptions, data: Any, val: Any, groups: Any, names: Sequence[str] = ()) -> Source:
    """`groups` are of `val` if that is given. `names` are the classes of a model, for labels that are numbers."""
    options.refuse(["csv", *TABLE_SETTINGS, *FOLDER_SETTINGS], "images in memory have no files and no table.")
    parts = {TRAIN: data} | ({} if val is None else {VAL: val})
    labels: list[Any] = []

    def scans(reader: ImageReader) -> Iterator[tuple[Scan, int]]:
        labels.clear()
        for split, part in parts.items():
            for image, label in _samples(part):
                labels.append(_plain(label))
                yield as_scan(image, reader), split

    decoded = decode_once(
        replace(options, root="/"), reader_for(options), uuid.uuid4().hex, scans
    )  # they may have changed since
    if not labels:
        raise ValueError("The data holds no images.")
    names = list(map(str, getattr(data, "classes", names)))  # as torchvision's sets have
    splits = decoded.facts["label"]
    if any(isinstance(label, list) for label in labels):
        titles = getattr(data[1], "columns", names) if is_pair(data) else names
        source = _with_marks(source_of(decoded, options, splits, []), labels, list(map(str, titles)))
    else:
        classes, texts = _classes(labels, names)
        source = source_of(decoded, options, pd.Index(classes).get_indexer(texts), classes)
    source = replace(source, splits=splits)
    if groups is None:
        return source
    if len(groups) != (count := int((splits == max(parts)).sum())):
        raise ValueError(f"There are {count:,} images and {len(groups):,} groups. Give one each.")
    known = [None if pd.isna(group) else str(group) for group in np.asarray(groups, dtype=object).tolist()]
    return replace(source, groups=[*[None] * (len(splits) - count), *known])
