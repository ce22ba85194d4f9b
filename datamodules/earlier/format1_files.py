"""How runs of format 1 listed their images. They store no splits.csv, so their split can only be found this way.

The input was valid when the run was made, and the run's fingerprint shows any change since, so nothing is checked here.
"""

import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from datamodules.columns import TEST, TRAIN, VAL
from datamodules.discover.listing import FileRow
from datamodules.discover.locator import Locator
from datamodules.discover.words import spelling
from datamodules.read.files import entries, subfolders, walk
from datamodules.read.image import sniff
from datamodules.read.sheets import read_text, split_records

_SUFFIXES = ".png .jpg .jpeg .jpe .jfif .tif .tiff .bmp .webp .gif .pgm .ppm .jp2 .dcm .dicom .ima"
_SPLITS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
_SPLITS |= dict.fromkeys(["val", "valid", "validation", "dev"], VAL)
_COLUMNS = {  # each in order of preference
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagename"),
    "label": ("label", "class", "classname", "category", "diagnosis"),
    "split": ("split", "subset"),
    "group": ("group", "groupid", "patient", "patientid", "subject", "subjectid"),
}
_LINES_ABOVE_HEADER = 29
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


def _images(top: Path) -> Iterator[Path]:
    for path in walk(top):
        masks = (folder for folder in path.parents if folder.name.casefold() == "masks" and top in folder.parents)
        is_mask = any(entry.name.casefold() == "images" for folder in masks for entry in entries(folder.parent))
        if path.is_file() and not is_mask and (path.suffix.casefold() in _SUFFIXES.split() or sniff(path)):
            yield path


def _rows(table: Path) -> list[dict[str, str]]:
    """By role; none if the file has no header with a path and a label."""
    lines = io.StringIO(read_text(table), newline=None).readlines()
    for start, line in enumerate(lines[:_LINES_ABOVE_HEADER]):
        for delimiter in ",;\t|":
            titles = next(split_records(line[:10_000], delimiter), (0, []))[1]
            names = [re.sub(r"[\W_]", "", title).casefold() for title in titles]
            places = {
                role: names.index(title) for role, known in _COLUMNS.items() for title in known[::-1] if title in names
            }
            if {"path", "label"} <= places.keys():
                records = (cells for _, cells in split_records("".join(lines[start:]), delimiter) if cells != titles)
                filled = (cells for cells in records if any(cells[1:]) or (any(cells) and cells[0][0] != "#"))
                return [{role: "".join(cells[at : at + 1]) for role, at in places.items()} for cells in filled]
    return []


def _tables(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.suffix.casefold() in (".csv", ".tsv") and _rows(entry)]


def _from_table(table: Path, root: Path, split: str) -> Iterator[FileRow]:
    locator = Locator(root, lambda: list(walk(root)))
    labels: dict[str, str] = {}
    for row in _rows(table):
        path = next(iter(locator.find(row["path"], table.parent)), root / row["path"])
        label = labels.setdefault(spelling(row["label"]), unicodedata.normalize("NFC", row["label"]))
        group = spelling(row.get("group", ""))
        part = _SPLITS.get((row.get("split") or split).casefold(), TRAIN)
        yield FileRow(path, label, part, None if group in _MISSING else group)


def unwrap(folder: Path) -> Path:
    """An archive's content, without the folders that only wrap it."""
    while len(below := subfolders(folder)) == 1 and not _tables(folder) and (subfolders(below[0]) or _tables(below[0])):
        folder = below[0]
    return folder


def find_samples(root: Path, table: Path | None) -> list[FileRow]:
    if tables := [table] if table else _tables(root):
        return [sample for path in tables for sample in _from_table(path, root, path.stem if tables[1:] else "train")]
    children = subfolders(root)
    splits = {child: _SPLITS[child.name.casefold()] for child in children if child.name.casefold() in _SPLITS}
    # `train` may also be a class, as beside `car` and `ship`; a split holds folders, or has only splits beside it.
    if not any(part == TRAIN and (subfolders(child) or len(splits) == len(children)) for child, part in splits.items()):
        splits = {root: TRAIN}
    classes = ((child, part) for folder, part in splits.items() for child in subfolders(folder))
    return [
        FileRow(path, unicodedata.normalize("NFC", folder.name), part)
        for folder, part in classes
        for path in _images(folder)
    ]
