"""How runs of format 1 listed their images. They store no splits.csv, so their split can only be found this way."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from datamodules.layouts.format1_table import is_label_table, read_table
from datamodules.layouts.listing import Sample
from datamodules.reading.files import entries, subfolders, walk
from datamodules.reading.image import sniff
from datamodules.source import TEST, TRAIN, VAL

_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["test", "testing"], TEST),
}
_SUFFIXES = ".png .jpg .jpeg .jpe .jfif .tif .tiff .bmp .webp .gif .pgm .ppm .jp2 .dcm .dicom .ima"


def _is_image(path: Path) -> bool:
    return path.is_file() and (path.suffix.casefold() in _SUFFIXES.split() or sniff(path) is not None)


def _is_mask(path: Path, top: Path) -> bool:
    masks = (folder for folder in path.parents if folder.name.casefold() == "masks" and top in folder.parents)
    return any(entry.name.casefold() == "images" for folder in masks for entry in entries(folder.parent))


def _from_tables(tables: Sequence[Path], root: Path) -> list[Sample]:
    if len(tables) > 1 and not all(table.stem.casefold() in _SPLITS for table in tables):
        raise ValueError(f"{root} has several tables ({', '.join(t.name for t in tables)}). Choose one with data.csv.")
    samples = []
    for table in tables:
        default = table.stem if len(tables) > 1 else "train"
        rows = read_table(table, root)
        has_splits = any(row.split for row in rows)
        for row in rows:
            split = (row.split or "") if has_splits else default
            if split.casefold() not in _SPLITS:
                raise ValueError(f"{table}, line {row.line}: the split is {split!r}. Write train, val or test.")
            samples.append(Sample(row.path, row.label, _SPLITS[split.casefold()], row.group))
    return samples


def _from_class_folders(folder: Path, split: int) -> list[Sample]:
    samples = []
    for child in subfolders(folder):
        images = [path for path in walk(child) if _is_image(path) and not _is_mask(path, child)]
        samples += [Sample(path, unicodedata.normalize("NFC", child.name), split) for path in images]
    return samples


def _from_folders(root: Path) -> list[Sample]:
    children = subfolders(root)
    splits = {child: _SPLITS[child.name.casefold()] for child in children if child.name.casefold() in _SPLITS}
    # `train` may also be a class, as beside `car` and `ship`; a split holds folders, or has only splits beside it.
    if not any(
        split == TRAIN and (subfolders(child) or len(splits) == len(children)) for child, split in splits.items()
    ):
        return _from_class_folders(root, TRAIN)
    return [sample for child, split in splits.items() for sample in _from_class_folders(child, split)]


def unwrap(folder: Path) -> Path:
    """An archive's content, without the folders that only wrap it."""
    while len(below := subfolders(folder)) == 1 and not any(is_label_table(entry) for entry in entries(folder)):
        if not subfolders(below[0]) and not any(is_label_table(entry) for entry in entries(below[0])):
            break
        folder = below[0]
    return folder


def find_samples(root: Path, table: Path | None) -> list[Sample]:
    tables = [table] if table else [entry for entry in entries(root) if is_label_table(entry)]
    return _from_tables(tables, root) if tables else _from_folders(root)
