"""A user's own images: a folder a class, train/val/test folders, a CSV, a MedMNIST file, or a zip of any of them."""

import logging
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from datamodules.options import DataOptions
from datamodules.reading.archives import unpacked
from datamodules.reading.files import entries, find_images, is_image, natural_order, subfolders
from datamodules.reading.medmnist import read_medmnist
from datamodules.reading.table import is_label_table, read_table
from datamodules.sets import register_set
from datamodules.source import TEST, TRAIN, VAL, Source, source_from_files

log = logging.getLogger(__name__)

_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["test", "testing"], TEST),
}
_LAYOUTS = "Give each class a folder of images, or add a CSV with the columns path and label."


class _Sample(NamedTuple):
    path: Path
    label: str
    split: int = TRAIN
    group: str | None = None


def _from_tables(tables: Sequence[Path], root: Path) -> list[_Sample]:
    if len(tables) > 1 and not all(table.stem.casefold() in _SPLITS for table in tables):
        raise ValueError(f"{root} has several tables ({', '.join(t.name for t in tables)}). Choose one with data.csv.")
    samples = []
    for table in tables:
        log.info(f"Labels come from {table}.")
        default = table.stem if len(tables) > 1 else "train"
        rows = read_table(table, root)
        has_splits = any(row.split for row in rows)
        for row in rows:
            split = (row.split or "") if has_splits else default
            if split.casefold() not in _SPLITS:
                raise ValueError(f"{table}, line {row.line}: the split is {split!r}. Write train, val or test.")
            samples.append(_Sample(row.path, row.label, _SPLITS[split.casefold()], row.group))
    return samples


def _from_class_folders(folder: Path, split: int) -> list[_Sample]:
    samples = []
    for child in subfolders(folder):
        images = list(find_images(child))
        if not images:
            log.warning(f"{child} holds no images, so it is not a class.")
        samples += [_Sample(path, unicodedata.normalize("NFC", child.name), split) for path in images]
    if loose := sum(is_image(entry) for entry in entries(folder)):
        if not samples:
            raise ValueError(f"The {loose:,} images in {folder} have no labels. {_LAYOUTS}")
        log.warning(f"{loose:,} images lie directly in {folder}, in no class's folder, and are not used.")
    return samples


def _from_folders(root: Path) -> list[_Sample]:
    children = subfolders(root)
    splits = {child: _SPLITS[child.name.casefold()] for child in children if child.name.casefold() in _SPLITS}
    # `train` may also be a class, as beside `car` and `ship`; a split holds folders, or has only splits beside it.
    if not any(
        split == TRAIN and (subfolders(child) or len(splits) == len(children)) for child, split in splits.items()
    ):
        return _from_class_folders(root, TRAIN)
    if others := [child.name for child in children if child not in splits]:
        log.warning(f"Beside the train, val and test folders, these are not used: {', '.join(others)}.")
    return [sample for child, split in splits.items() for sample in _from_class_folders(child, split)]


def _unwrap(folder: Path) -> Path:
    """An archive's content, without the folders that only wrap it."""
    while len(below := subfolders(folder)) == 1 and not any(is_label_table(entry) for entry in entries(folder)):
        if not subfolders(below[0]) and not any(is_label_table(entry) for entry in entries(below[0])):
            break
        folder = below[0]
    return folder


@register_set("folder")
def folder(options: DataOptions) -> Source:
    root = options.folder
    if not root.exists():
        raise ValueError(f"{root} does not exist. Set data.root to the folder of your images.")
    if root.is_file() and root.suffix.casefold() == ".npz":
        return read_medmnist(root, options)
    if root.is_file() and root.suffix.casefold() == ".zip":
        root = _unwrap(unpacked(root, options))
    if root.is_file():
        root, tables = root.parent, [root]
    elif options.csv is not None:
        table = Path(str(options.csv)).expanduser()
        tables = [root / table if (root / table).is_file() else table.absolute()]
        if not tables[0].is_file():
            raise ValueError(f"There is no file {options.csv} here or in {root}. Correct data.csv.")
    else:
        tables = [entry for entry in entries(root) if is_label_table(entry)]
    samples = _from_tables(tables, root) if tables else _from_folders(root)
    if not samples:
        arrays = [entry for entry in entries(root) if entry.suffix.casefold() == ".npz"]
        if len(arrays) == 1:
            return read_medmnist(arrays[0], options)
        raise ValueError(f"{root} holds no images. {'Set data.root to one .npz file.' if arrays else _LAYOUTS}")
    paths, labels, splits, groups = zip(*samples, strict=True)
    return source_from_files(options, paths, labels, sorted(set(labels), key=natural_order), splits, groups)
