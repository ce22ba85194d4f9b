"""A run's splits.csv, given back. It is taken word for word, since we wrote it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.columns import MANIFEST_COLUMNS, MARK, MASK, REASON, SAMPLE, SEQUENCE, UNUSED
from datamodules.discover.boxes import masks_in_cell
from datamodules.discover.decoding import decode_files
from datamodules.discover.listing import FileRow
from datamodules.discover.locator import Locator, parts_of
from datamodules.discover.series import join_series
from datamodules.discover.words import split_in_cell
from datamodules.labels import QUANTITY
from datamodules.manifest import Manifest
from datamodules.options import FOLDER_SETTINGS, TABLE_SETTINGS, DataOptions
from datamodules.read.image import ImageReader
from datamodules.read.sheets import Sheet, read_sheets
from datamodules.remarks import Remarks

_MARKS = {"1": 1, "1.0": 1, "0": 0, "0.0": 0, "": -1}


def read_splits_file(path: Path) -> Sheet | None:
    """None for any other table."""
    sheets = read_sheets(path)
    return next((sheet for sheet in sheets if set(MANIFEST_COLUMNS) <= set(sheet.records[0].cells)), None)


def _mark(cell: str, where: str) -> int:
    if cell not in _MARKS:
        raise ValueError(f"{where}: a finding is marked {cell!r}. Write 1, 0 or nothing.")
    return _MARKS[cell]


def _rows(sheet: Sheet) -> Iterator[tuple[str, str, FileRow]]:
    """Each row's place, for messages; its path as written; and the rest of it."""
    header, *records = sheet.records
    if not records:
        raise ValueError(f"{sheet} has a header but no rows. Set data.csv to a run's splits.csv.")
    ours = header.cells[: header.cells.index("copies")]  # the user's columns come after it, whatever their titles
    for line, cells in records:
        where = f"{sheet}, line {line}"
        row = dict.fromkeys(header.cells, "") | dict(zip(header.cells, cells, strict=False))
        path, label, group, split, _ = (row.pop(title) for title in MANIFEST_COLUMNS)
        part = split_in_cell(split)
        if part is None:
            raise ValueError(f"{where}: the split is {split!r}. Write train, val, calibration, test or unused.")
        if not (path and label):
            raise ValueError(f"{where}: its {'label' if path else 'path'} is missing. Mend or delete the row.")
        name = row.pop(SAMPLE) if SAMPLE in ours else None
        marks = {title.removeprefix(MARK): _mark(row.pop(title), where) for title in ours if title.startswith(MARK)}
        masks, boxes = masks_in_cell(row.pop(MASK) if MASK in ours else "")
        sequence = row.pop(SEQUENCE) if SEQUENCE in ours else ""
        reason = row.pop(REASON, "")
        quantity = row.pop(QUANTITY) if QUANTITY in ours else None
        file = FileRow(Path(path), label, part, group or None, row, name, marks or None, (), masks, reason)
        yield where, path, replace(file, sequence=sequence, boxes=boxes, quantity=quantity)


def manifest_of_run(
    sheet: Sheet, locator: Locator, options: DataOptions, reader: ImageReader, keeps_apart: bool
) -> Manifest:
    remarks = Remarks()
    remarks.note(f"Labels, groups and the split come from {sheet}.")
    if idle := options.changed([*TABLE_SETTINGS, *FOLDER_SETTINGS]):
        remarks.note(f"That is a run's own table, so {' and '.join(idle)} had no further effect.")
    files = []
    for _, written, file in _rows(sheet):
        file = replace(file, sample=None) if keeps_apart else file
        found = locator.find(written, sheet.path.parent)
        files.append(replace(file, path=found[0] if len(found) == 1 else locator.root / written))
    return replace(decode_files(join_series(files, options), options, reader, remarks), patients=None, from_run=True)


def _name_in_set(written: str, names: dict[str, int]) -> int | None:
    parts = parts_of(written)
    return next((names[tail] for start in range(len(parts)) if (tail := "/".join(parts[start:])) in names), None)


def with_given_split(manifest: Manifest) -> Manifest:
    """Gives a set that has its own labels the split of `data.csv`. The images that it does not list are not used."""
    options, labels = manifest.options, manifest.labels.texts()
    sheet = read_splits_file(options.table())
    if sheet is None:
        raise ValueError(
            f"The set {options.name} has its own labels, so data.csv must be a run's splits.csv, with the columns "
            f"{', '.join(MANIFEST_COLUMNS)}. Read any other table with data=folder."
        )
    count = len(manifest)
    paths = [parts_of(manifest.name_of(row)) for row in range(count)]
    # The set may have moved since, so the folders that all its images share do not count.
    shared = next((depth for depth, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1), 0)
    names = {"/".join(parts[shared:]): row for row, parts in enumerate(paths)}
    given: dict[int, FileRow] = {}
    for where, written, file in _rows(sheet):
        row = _name_in_set(written, names)
        if row is None or labels[row].strip() != file.label:
            raise ValueError(
                f"{where}: the set {options.name} has no {written!r} of the class {file.label!r}. "
                "Set data.csv to the splits.csv of a run on this set."
            )
        if given.setdefault(row, file) is not file:
            raise ValueError(f"{where}: {written!r} is listed twice. Delete one row from data.csv.")
    manifest.remarks.note(f"The split comes from {sheet}.")
    if len(given) < count:
        manifest.remarks.warn(f"{count - len(given):,} images of the set are not in data.csv, and are not used.")
    unlisted = FileRow(Path(), "", UNUSED)
    files = [given.get(row, unlisted) for row in range(count)]
    titles = next(iter(given.values())).cells
    return replace(
        manifest,
        from_run=True,
        reasons=np.array([file.reason for file in files], object),
        given_parts=np.array([file.split for file in files]),
        groups=[file.group for file in files],
        columns={title: [file.cells.get(title, "") for file in files] for title in titles},
    )
