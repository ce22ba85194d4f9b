"""What each column of a table is used for."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from datamodules.columns import TRAIN
from datamodules.discover.label_columns import Labels, find_labels
from datamodules.discover.listing import ROW, FileRow
from datamodules.discover.locator import Locator
from datamodules.discover.path_column import columns_of_files, files_of_row, side_column
from datamodules.discover.table import Table
from datamodules.discover.titles import group_rank, label_rank, names_split
from datamodules.discover.words import is_missing, spelling, split_in_cell, split_in_name, squeezed, words_of
from datamodules.options import BY_GROUP, BY_SERIES, NO_COLUMN, DataOptions
from datamodules.remarks import Remarks, some


@dataclass(eq=False)
class Roles:
    table: Table
    locator: Locator
    path: str
    split: str | None
    group: str | None  # only where the user names it; otherwise it is sought among all that is known of the images
    labels: Labels | None
    sample: str | None = None

    @cached_property
    def files(self) -> list[list[Path]]:
        side = side_column(self.table)
        return [files_of_row(self.table, self.path, row, side, self.locator) for row in range(len(self.table.lines))]

    @cached_property
    def has_rows_of_patients(self) -> bool:
        """Whether rows name folders or ids, and are more than the classes, whose folders they might name."""
        classes = {tuple(marks.items()) for marks in self.labels.rows if marks} if self.labels else ()
        is_finer = len(set(self.table.columns[self.path])) > max(len(classes), 4 * (not self.labels))
        rows = zip(self.table.columns[self.path], self.files, strict=True)
        return is_finer and any(
            files and not self.locator.find(cell, self.table.sheet.path.parent) for cell, files in rows
        )

    @cached_property
    def others(self) -> list[str]:
        used = {self.path, self.split, self.group, *(self.labels.titles if self.labels else ())}
        columns = self.table.columns
        return [
            title
            for title in columns
            if title not in used and (any(columns[title]) or title not in self.table.untitled)
        ]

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
        if is_worded and TRAIN in splits and len(splits) > 1:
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
    free = [title for title in table.columns if title not in (path, label, group, ROW)]
    split = _split_column(table, free, options)
    sample = ROW if ROW in table.columns and options.sample in (None, BY_SERIES) else None
    if options.joins_files and options.sample not in (BY_GROUP, BY_SERIES):
        sample = table.title_for(options.sample)
    covariates = set(map(spelling, options.covariates))
    free = [own for own in free if own not in (split, sample) and not covariates & {spelling(own), *words_of(own)}]
    return Roles(table, locator, path, split, group, find_labels(table, path, free, options), sample)


def _likely_role(roles: Roles, title: str, options: DataOptions) -> str | None:
    """Of a column that is passed over, unless the user has settled that role."""
    cells = roles.table.columns[title]
    values = set(cells) - {""}
    if len(values) < 2:
        return None
    if names_split(title):
        return None if roles.split or options.columns.split else "split"
    if label_rank(title) is not None and roles.labels and options.columns.label is None:
        labels = roles.table.columns[roles.labels.titles[0]]
        says_the_same = len(set(zip(labels, cells, strict=True))) == len(values) == len(set(labels))
        return None if says_the_same else "label"
    return None


def explain_roles(roles: Roles, options: DataOptions, remarks: Remarks) -> None:
    used = {
        "path": [roles.path],
        "label": roles.labels.titles if roles.labels else [],
        "split": [roles.split] if roles.split else [],
    }
    taken = "; ".join(f"{role} from {some(map(repr, titles))}" for role, titles in used.items() if titles)
    remarks.note(f"{roles.table}: {taken}.")
    for title in roles.others:
        if role := _likely_role(roles, title, options):
            override = shlex.quote(f"data.columns.{role}={title}")
            cure = "write train, val or test in it" if role == "split" else f"pass {override}"
            remarks.warn(f"The column {title!r} is not used. If it is the {role}, {cure}.")
