"""The files to predict, with what any table says of them. No label is needed, and no image is passed over."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from datamodules.discover.contents import Contents, list_samples, survey
from datamodules.discover.discovery import Tables
from datamodules.discover.files import join_tables, masks_in
from datamodules.discover.inputs import Files, Precedent, is_table, new_input
from datamodules.discover.listing import FileRow, file_key
from datamodules.discover.locator import Locator
from datamodules.discover.mask_column import without_masks
from datamodules.discover.roles import Roles
from datamodules.options import NO_COLUMN, Columns, DataOptions
from datamodules.read.files import find_images, has_image_suffix
from datamodules.read.sheets import read_sheets
from datamodules.remarks import Remarks

log = logging.getLogger(__name__)


def _tables(files: Files, sheets: Sequence[Path], locator: Locator, options: DataOptions) -> list[Roles]:
    tables = Tables(
        locator, [], replace(options, columns=replace(options.columns, label=NO_COLUMN, split=NO_COLUMN)), Remarks()
    )
    if isinstance(files.table, Path):
        tables.read(files.table, is_named=True)
    elif files.table is not None:
        tables.add(files.table, is_named=True)
    for path in sheets if files.table is None and options.use_tables else ():
        tables.read(path)
    return [roles for roles in tables.about_images if any(roles.files)]


def _tables_as_in_training(
    files: Files, sheets: Sequence[Path], locator: Locator, options: DataOptions, precedent: Precedent
) -> list[Roles]:
    named = Columns(path=precedent.columns.get("path"), group=precedent.columns.get("group"))
    if named.choices() and not options.columns.choices():
        with suppress(ValueError):  # Another table may have other titles.
            return _tables(files, sheets, locator, replace(options, columns=named))
    try:
        return _tables(files, sheets, locator, options)
    except ValueError as error:
        if files.table is not None or options.covariates or options.columns.choices():
            raise
        log.warning(f"The columns of a table are not kept: {error}")
        return []


def _rows_of_table(roles: Roles) -> Iterator[FileRow]:
    """A row that names no file is kept, and reported as unreadable."""
    for line, written in enumerate(roles.table.columns[roles.path]):
        for path in roles.files[line] or [roles.locator.root / (written or "(no path)")]:
            roles.add_to(row := FileRow(path), line)
            yield row


def _masks(files: Files, contents: Contents) -> list[Path]:
    """A table's rows are predicted as they are, so masks are sought only if a row names several files."""
    if files.follows_table and files.table is not None:
        sheets = read_sheets(files.table) if isinstance(files.table, Path) else [files.table]
        if any(sum(map(has_image_suffix, cells)) > 1 for sheet in sheets for _, cells in sheet.records[:50]):
            contents = survey(files.root)
    return masks_in(contents)


def _expanded(path: Path, precedent: Precedent) -> list[FileRow]:
    if not (path.is_dir() or is_table(path)):
        return [FileRow(path)]
    options = DataOptions(use_tables=False)
    files = new_input(path, options)
    assert isinstance(files, Files)
    return new_files(files, options, precedent)


def _class_hints(rows: Sequence[FileRow], classes: Collection[str]) -> list[str]:
    """Labels are evidence in the search for patients, so a column or folders of the model's classes are used."""
    for title in rows[0].cells:
        if (cells := [row.cells.get(title, "") for row in rows]) and set(cells) <= set(classes):
            return cells
    return [next((part for part in row.path.parent.parts[::-1] if part in classes), "") for row in rows]


def new_files(files: Files, options: DataOptions, precedent: Precedent) -> list[FileRow]:
    """Returns rows in the input's order, with their paths as the user wrote them."""
    root, contents = files.root, Contents(files.root, [], {}, [])
    if options.predicts_with_masks and (files.follows_table or not all(map(Path.is_dir, files.named or ()))):
        contents = survey(root)._replace(tables=[])
    if files.named is not None:
        found = [] if files.follows_table else [row for path in files.named for row in _expanded(path, precedent)]
        written = files.named if files.follows_table else [row.path for row in found]
        contents = contents._replace(
            masks={**contents.masks, **{row.path.absolute(): row.masks for row in found if row.masks}}
        )
    elif not files.follows_table:
        if not (written := list_samples(contents := survey(root))):
            raise ValueError(
                f"{root} holds no images. Give a folder of PNG, JPEG, TIFF, BMP, WebP, DICOM or NIfTI files."
            )
    else:
        written = []
    if options.predicts_with_masks and not files.follows_table:
        masks = set(masks_in(contents))
        written = [path for path in written if path.absolute() not in masks]
    paths = [path.absolute() for path in written]
    locator = Locator(root, lambda: paths or list(find_images(root)), lambda: _masks(files, contents))
    tables = _tables_as_in_training(files, contents.tables, locator, options, precedent)
    if not files.follows_table:
        rows = list(map(FileRow, paths))
        join_tables(rows, tables, replace(options, columns=Columns(split=NO_COLUMN)), Remarks(is_quiet=True))
        rows = without_masks(rows)
    elif tables:
        rows = list(_rows_of_table(tables[0]))
    else:
        raise ValueError(f"No column of {files.table} names images. Give their paths in full, or from its folder.")
    as_written = dict(zip(map(file_key, paths), written, strict=True)) if files.as_written is None else {}
    for row, hint in zip(rows, _class_hints(rows, precedent.classes), strict=True):
        row.label, row.masks = hint, row.masks or contents.masks.get(row.path, ())
        if files.as_written is not None and row.path.is_relative_to(root):
            row.path = files.as_written / row.path.relative_to(root)
        row.path = as_written.get(file_key(row.path), row.path)
    if options.sample == NO_COLUMN:
        return rows
    merged: dict[Path, FileRow] = {}
    for row in rows:
        (first := merged.setdefault(row.path, row)).add_cells(row.cells)
        first.masks = list(dict.fromkeys([*first.masks, *row.masks]))
        first.boxes = list(dict.fromkeys([*first.boxes, *row.boxes]))
    return list(merged.values())
