"""What each column of a table is used for."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from datamodules.layouts.label_columns import Labels, find_labels
from datamodules.layouts.locator import Locator
from datamodules.layouts.path_column import files_of_row
from datamodules.layouts.table import Table
from datamodules.layouts.titles import group_rank, hints_at_group, label_rank, names_circumstance, names_split
from datamodules.layouts.words import is_missing, spelling, split_in_cell, split_in_name, squeezed
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.remarks import Remarks, some
from datamodules.source import TRAIN

_NO_GROUP = {"none", "unknown", "-"}


@dataclass(eq=False)
class Roles:
    table: Table
    locator: Locator
    path: str
    split: str | None
    groups: list[str]  # the first that a row fills counts
    labels: Labels | None

    @cached_property
    def files(self) -> list[list[Path]]:
        return [files_of_row(self.table, self.path, row, self.locator) for row in range(len(self.table.lines))]

    @cached_property
    def others(self) -> list[str]:
        used = {self.path, self.split, *self.groups[:1], *(self.labels.titles if self.labels else ())}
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
            raise ValueError(
                f"The column {self.path!r} of {self.table} names no file in {self.locator.root}. Check data.root, "
                f"or pass {self.table.offer('path', self.table.columns)}."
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

    def group_of(self, row: int) -> str | None:
        for title in self.groups:
            cell = self.table.columns[title][row]
            if not is_missing(cell) and spelling(cell) not in _NO_GROUP:
                return cell if title == self.groups[0] else f"{title} {cell}"
        return None

    def cells_of(self, row: int) -> dict[str, str]:
        return {title: self.table.columns[title][row] for title in self.others}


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


def _group_columns(table: Table, free: list[str], options: DataOptions) -> list[str]:
    if options.columns.group is not None:
        title = table.title_for(options.columns.group)
        return [] if title is None or options.columns.group == NO_COLUMN else [title]
    if options.group_level or options.group_pattern:
        return []
    ranks = {title: rank for title in free if (rank := group_rank(title)) is not None and any(table.columns[title])}
    # A bare `study` or `group` with few values is a cohort.
    cohorts = [title for title in ranks if squeezed(title) in ("study", "group") and len(ranks) > 1]
    if titles := sorted(ranks.keys() - cohorts or ranks, key=lambda title: (ranks[title], free.index(title))):
        return titles
    first = next(iter(table.columns))  # as in COVIDx's lists
    is_id = first in free and len(set(table.columns[first])) > max(4, len(table.lines) // 20)
    return [first] if is_id and len(table.untitled) == len(table.columns) else []


def assign_roles(table: Table, path: str, locator: Locator, options: DataOptions) -> Roles:
    if table.overlong_line:
        raise ValueError(
            f"{table}, line {table.overlong_line}: it has more cells than the header or the other rows. "
            "Put quotes around a value that holds the delimiter."
        )
    label, group = table.title_for(options.columns.label), table.title_for(options.columns.group)
    free = [title for title in table.columns if title not in (path, label, group)]
    split = _split_column(table, free, options)
    free = [title for title in free if title != split]
    labels = find_labels(table, path, free, options)
    free = [title for title in free if not (labels and title in labels.titles)]
    roles = Roles(table, locator, path, split, _group_columns(table, free, options), labels)
    may_group = options.columns.group is None and not (options.group_level or options.group_pattern)
    if labels and may_group and not roles.groups and any(len(files) > 1 for files in roles.files):
        classes = {tuple(marks.items()) for marks in labels.rows if marks}
        if len(classes) < len(set(table.columns[path])):  # its rows are patients' folders, and not classes'
            roles.groups = [path]
    return roles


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
    has_groups = roles.groups or options.columns.group or options.group_level or options.group_pattern
    repeats = 2 < len(values) < sum(map(bool, cells))
    return "group" if repeats and hints_at_group(title) and not (has_groups or names_circumstance(title)) else None


def explain_roles(roles: Roles, options: DataOptions, remarks: Remarks) -> None:
    used = {
        "path": [roles.path],
        "label": roles.labels.titles if roles.labels else [],
        "group": roles.groups,
        "split": [roles.split] if roles.split else [],
    }
    taken = "; ".join(f"{role} from {some(map(repr, titles))}" for role, titles in used.items() if titles)
    passed = some((repr(title) for title in roles.others if title not in roles.groups), most=40)
    remarks.note(f"{roles.table}: {taken}. Passed over: {passed or 'no column'}.")
    for title in roles.others:
        if role := _likely_role(roles, title, options):
            override = shlex.quote(f"data.columns.{role}={title}")
            cure = "write train, val or test in it" if role == "split" else f"pass {override}"
            remarks.warn(f"The column {title!r} is passed over. If it is the {role}, {cure}.")
