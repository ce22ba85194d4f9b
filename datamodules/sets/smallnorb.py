"""smallNORB (LeCun, Huang and Bottou, 2004): 50 toys from 162 viewpoints, and two tests of viewpoints never seen.

An image is the central two thirds of the left camera's, as Hinton, Sabour and Frosst (2018) test on.
"""

import gzip
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.columns import TEST, TRAIN, UNUSED
from datamodules.options import Augmentation, DataOptions
from datamodules.sets import register_set
from datamodules.sets.download import download, fetch_urls
from datamodules.source import Part, Source, source_from_arrays

MIRRORS = ["https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"]
_STEMS = {TRAIN: "smallnorb-5x46789x9x18x6x2x96x96-training", TEST: "smallnorb-5x01235x9x18x6x2x96x96-testing"}
MD5 = {
    f"{_STEMS[TRAIN]}-dat.mat.gz": "66054832f9accfe74a0f4c36a75bc0a2",
    f"{_STEMS[TRAIN]}-cat.mat.gz": "23c8b86101fbf0904a000b43d3ed2fd9",
    f"{_STEMS[TRAIN]}-info.mat.gz": "51dee1210a742582ff607dfd94e332e3",
    f"{_STEMS[TEST]}-dat.mat.gz": "e4ad715691ed5a3a5f138751a4ceb071",
    f"{_STEMS[TEST]}-cat.mat.gz": "5aa791cd7e6016cf957ce9bdb93b8603",
    f"{_STEMS[TEST]}-info.mat.gz": "a9454f3864d7fd4bb3ea7fc3eb84924e",
}
_CLASSES = ["animal", "human", "airplane", "truck", "car"]
_MAGIC = {np.dtype("u1"): 0x1E3D4C55, np.dtype("<i4"): 0x1E3D4C54}
_MOST_BYTES = 2**30

Familiar = Callable[[pd.DataFrame], pd.Series]
FAMILIAR_VIEWS: dict[str, Familiar] = {
    "smallnorb_azimuth": lambda views: (views["azimuth"] >= 300) | (views["azimuth"] <= 40),
    "smallnorb_elevation": lambda views: views["elevation"] <= 40,
}


def _read_matrix(path: Path, kind: str, dimensions: int) -> np.ndarray:
    """The header has at least three sizes, however few the dimensions."""
    dtype = np.dtype(kind)
    sizes = max(3, dimensions)
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic, stated, *shape = struct.unpack(f"<{2 + sizes}i", file.read(8 + 4 * sizes))
            length = math.prod(shape[:dimensions]) * dtype.itemsize
            if (magic, stated) != (_MAGIC[dtype], dimensions) or not 0 < length <= _MOST_BYTES:
                raise ValueError
            return np.frombuffer(file.read(length + 1), dtype).reshape(shape[:dimensions])
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile):
        raise ValueError(f"{path} is damaged or cut short. Delete it, and it is downloaded again.") from None


def _files(options: DataOptions) -> dict[str, Path]:
    """By their names less the extension. Each may be gzipped or not."""
    folder = options.folder / "smallNORB"

    def locate() -> dict[str, Path]:
        found = [folder / (name if (folder / name).is_file() else name.removesuffix(".gz")) for name in MD5]
        return {file.name.partition(".")[0]: file for file in found} if all(map(Path.is_file, found)) else {}

    fetch = partial(fetch_urls, MIRRORS, list(MD5.items()), options.download_timeout)
    download(options, folder, fetch, locate, f"the six files of {MIRRORS[0]}")
    return locate()


def _views(path: Path) -> pd.DataFrame:
    """Angles are in degrees."""
    info = _read_matrix(path, "<i4", 2)
    if info.shape[1] != 4:
        raise ValueError(f"{path} does not have smallNORB's four columns. Delete it, and it is downloaded again.")
    views = pd.DataFrame(info, columns=["instance", "elevation", "azimuth", "lighting"])
    return views.assign(elevation=30 + 5 * views["elevation"], azimuth=10 * views["azimuth"])


def _load(is_familiar: Familiar | None, options: DataOptions) -> Source:
    files = _files(options)
    views = {split: _views(files[f"{stem}-info"]) for split, stem in _STEMS.items()}

    def parts() -> Iterator[Part]:
        for split, stem in _STEMS.items():
            pairs = _read_matrix(files[f"{stem}-dat"], "u1", 4)
            labels = _read_matrix(files[f"{stem}-cat"], "<i4", 1)
            if not len(pairs) == len(labels) == len(views[split]):
                raise ValueError(f"The files {files[f'{stem}-dat'].parent / stem}-* differ in length. Copy them again.")
            top, left = (side // 6 for side in pairs.shape[2:])
            yield split, pairs[:, 0, top : pairs.shape[2] - top, left : pairs.shape[3] - left], labels

    source = source_from_arrays(options, list(files.values()), parts, _CLASSES, trust_files=True)
    table = pd.concat(views.values(), ignore_index=True)
    objects = [f"{_CLASSES[label]}-{own}" for label, own in zip(source.labels, table.pop("instance"), strict=True)]
    splits = np.array(source.splits)
    if is_familiar:
        splits[is_familiar(table).to_numpy() != (splits == TRAIN)] = UNUSED
    for name, rule in FAMILIAR_VIEWS.items():
        table[f"{name.removeprefix('smallnorb_')}s"] = np.where(rule(table), "familiar", "new")
    columns = {str(name): column.astype(str).tolist() for name, column in table.items()}
    return replace(source, splits=splits, groups=objects, columns=columns, val_fraction=0.05, public=True)


_LIGHTING = Augmentation(shift=3, gamma=0.5, contrast=0.4)
register_set("smallnorb", epochs=10, augment=_LIGHTING)(partial(_load, None))
for _name, _rule in FAMILIAR_VIEWS.items():
    register_set(_name, augment=_LIGHTING)(partial(_load, _rule))
