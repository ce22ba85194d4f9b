"""What each column of a table is used for."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from datamodules.columns import TRAIN
from datamodules.discover.boxes import boxes_in
from datamodules.discover.cells import value_counts
from datamodules.discover.label_columns import Labels
from datamodules.discover.listing import ROW, FileRow
from datamodules.discover.locator import Locator
from datamodules.discover.mask_column import masks_in_columns
from datamodules.discover.path_column import columns_of_files
from datamodules.discover.row_files import RowFiles
from datamodules.discover.table import Table
from datamodules.discover.titles import group_rank, last_word_rank, names_id, names_reader, names_split
from datamodules.discover.words import is_missing, spelling, split_in_cell, split_in_name, squeezed, words_of
from datamodules.options import BY_GROUP, BY_SERIES, NO_COLUMN, DataOptions
from datamodules.read.label_maps import Box


@dataclass(eq=False)
class Roles:
    table: Table
    locator: Locator
    path: str
    split: str | None
    group: str | None  # only where the user names it; otherwise it is sought among all that is known of the images
    sample: str | None
    reader: str | None  # It says who gave each of an image's several rows.
    free: list[str]  # These may be the labels.
    rows: RowFiles
    labels: Labels | None = None  # They are set once all the tables are known, and before any row is used.

    @property
    def files(self) -> list[list[Path]]:
        return self.rows.files

    @cached_property
    def has_rows_of_patients(self) -> bool:
        """Whether rows name folders or ids, and are more than the classes, whose folders they might name."""
        classes = {tuple(marks.items()) for marks in self.labels.rows if marks} if self.labels else ()
        is_finer = len(set(self.table.columns[self.path])) > max(len(classes), 4 * (not self.labels))
        return self.rows.are_ids and (is_finer or bool(self.labels and self.labels.are_marks))

    @cached_property
    def others(self) -> list[str]:
        used = {self.path, self.split, self.group, self.reader, *(self.labels.titles if self.labels else ())}
        columns = self.table.columns
        return [
            title
            for title in columns
            if title not in used and (any(columns[title]) or title not in self.table.untitled)
        ]

    @cached_property
    def boxes(self) -> list[Box | None]:
        return boxes_in(self.table)

    @cached_property
    def masks(self) -> list[list[Path]]:
        return masks_in_columns(self.table, self.others, self.locator)

    @property
    def split_by_name(self) -> int | None:
        sheet = self.table.sheet
        folder = sheet.path.parent.name if sheet.path.parent != self.locator.root else ""
        splits = (split_in_name(name) for name in (sheet.tab, sheet.path.stem, folder))
        return next((split for split in splits if split is not None), None)

    def require_files(self) -> None:
        if not any(self.files):
            others = [title for title in columns_of_files(self.table, self.locator) if title != self.path]
            cure = f", or pass {self.table.offer('path', others)}" if others else ""
            raise ValueError(
                f"The column {self.path!r} of {self.table} names no file in {self.locator.root}. Check data.root{cure}."
            )

    def split_of(self, row: int) -> int | None:
        if self.split is None:
            return None
        cell = self.table.columns[self.split][row]
        if (split := split_in_cell(cell)) is None:
            raise ValueError(
                f"{self.table.where(row)}: the split is {cell!r}. Write train, val or test, or pass "
                f"data.columns.split={NO_COLUMN}."
            )
        return split

    def add_to(self, file: FileRow, row: int) -> None:
        """Gives the file this row's group, sample and other cells."""
        columns = self.table.columns
        file.group = file.group or (columns[self.group][row] if self.group else None)
        if self.sample and not file.sample and not is_missing(cell := columns[self.sample][row]):
            file.sample = cell.strip()
        cells = {title: columns[title][row] for title in self.others}
        if self.has_rows_of_patients:
            cells[ROW if group_rank(self.path) is None else self.path] = columns[self.path][row]
        file.add_cells(cells)
        if masks := [mask for mask in self.masks[row] if mask != file.path]:
            file.masks = list(dict.fromkeys([*file.masks, *masks]))
        if (box := self.boxes[row]) and box not in file.boxes:
            file.boxes = [*file.boxes, box]


def _split_column(table: Table, free: list[str], options: DataOptions) -> str | None:
    if options.columns.split is not None:
        return None if options.columns.split == NO_COLUMN else table.title_for(options.columns.split)
    for title in sorted(free, key=lambda title: (squeezed(title) != "split", not names_split(title))):
        cells = [cell for cell in table.columns[title] if cell]
        meanings = {cell: split_in_cell(cell) for cell in set(cells)}
        splits = set(meanings.values()) - {None}
        is_worded = sum(meanings[cell] is not None for cell in cells) >= 0.9 * len(cells)
        if (cells and squeezed(title) == "split") or (names_split(title) and splits):
            return title
        if is_worded and TRAIN in splits and len(splits) > 1 and len(cells) >= 0.9 * len(table.lines):
            return title
    return None


def _reader_column(table: Table, path: str, free: list[str]) -> str | None:
    """Visits and regions repeat an image's rows just as readers do, so the title or the values must name people."""
    images = table.columns[path]
    for title in free if len(set(images)) < len(images) else ():
        names = value_counts(table.columns[title])
        are_people = all(names_reader(name) or re.match(r"(dr|prof)[. _]|r\d+$", name) for name in names)
        are_people &= last_word_rank(title) is None and group_rank(title) is None
        is_called_so = names_reader(title) and all(names_reader(word) or names_id(word) for word in words_of(title))
        has_several = len(set(zip(images, table.columns[title], strict=True))) > len(set(images))
        if names and has_several and (is_called_so or are_people):
            return title
    return None


def assign_roles(table: Table, path: str, locator: Locator, options: DataOptions) -> Roles:
    if table.overlong_line:
        raise ValueError(
            f"{table}, line {table.overlong_line}: it has more cells than the header or the other rows. "
            "Put quotes around a value that holds the delimiter."
        )
    label = table.title_for(options.columns.label)
    group = None if options.columns.group == NO_COLUMN else table.title_for(options.columns.group)
    free = [title for title in table.columns if title not in (path, group, ROW)]
    split = _split_column(table, [title for title in free if title != label], options)
    sample = ROW if ROW in table.columns and options.sample in (None, BY_SERIES) else None
    if options.joins_files and options.sample not in (BY_GROUP, BY_SERIES):
        sample = table.title_for(options.sample)
    covariates = set(map(spelling, options.covariates))
    free = [title for title in free if title not in (split, sample) and not _is_covariate(title, table, covariates)]
    reader = _reader_column(table, path, [title for title in free if title != label])
    rows = RowFiles(table, path, locator, reader, label)
    return Roles(table, locator, path, split, group, sample, reader, [title for title in free if title != reader], rows)


def _is_covariate(title: str, table: Table, covariates: set[str]) -> bool:
    """`age` stands for `Patient Age`, but not for `Age-related degeneration` beside a column `Age`."""
    return spelling(title) in covariates or bool(
        (covariates - set(map(spelling, table.columns))) & set(words_of(title))
    )
