"""What a table says of each row: one class, one-hot columns, or several findings."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from datamodules.discover.table import Table
from datamodules.discover.titles import group_rank, hints_at_label, label_rank, names_circumstance, names_id
from datamodules.discover.words import is_missing, means_unlabelled, spelling, squeezed
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.settings import as_list

_MOST_GUESSED_CLASSES = 50
_ONE_HOT_SHARE = 0.9  # of the rows; the rest may have no mark


class Mark(IntEnum):
    """Of several rows for one image, the highest counts."""

    MISSING = 0
    ABSENT = 1
    UNCERTAIN = 2
    PRESENT = 3


class Certainty(IntEnum):
    GUESSED = 0
    MARKED = 1
    TITLED = 2


_MARKS = {
    **dict.fromkeys(["", "0", "false", "no", "n", "absent", "negative"], Mark.ABSENT),
    **dict.fromkeys(["1", "true", "yes", "y", "x", "present", "positive"], Mark.PRESENT),
    **dict.fromkeys(["-1", "u", "?", "uncertain"], Mark.UNCERTAIN),
}

Marks = dict[str, Mark]  # a finding that it does not name is absent


class Labels(NamedTuple):
    titles: list[str]
    rows: list[Marks | None]  # None where the label is missing
    certainty: Certainty
    are_findings: bool = False
    are_columns: bool = False  # one for each class or finding
    blank: Mark | None = None  # what their blank cells were taken for, if they have any


def _mark(cell: str) -> Mark | None:
    return _MARKS.get(spelling(cell), Mark.MISSING if is_missing(cell) else None)


def _holds_marks(cells: list[str]) -> bool:
    return all(_mark(cell) is not None for cell in set(cells))


def _classes(cells: Sequence[str]) -> set[str]:
    return {spelling(cell) for cell in set(cells) if not is_missing(cell)}


def _pieces(cell: str, separator: str) -> list[str]:
    return [piece for piece in map(str.strip, cell.split(separator)) if piece]


def _separator(cells: list[str]) -> str | None:
    """What joins findings, if anything. `carcinoma, ductal` is one class unless its parts also stand alone."""
    values = _classes(cells)
    if any(count > 1 for count in Counter(piece for value in values for piece in _pieces(value, "|")).values()):
        return "|"
    for separator in ";,+":
        if any(len(values.intersection(_pieces(value, separator))) > 1 for value in values):
            return separator
    return None


def _unlisted(cell: str) -> str:
    """`a|b` for `['a', 'b']`, as pandas saves a list."""
    is_list = re.fullmatch(r"""\[\s*((['"])[^'"]*\2,?\s*)+\]""", cell)
    return "|".join(re.findall(r"""['"]([^'"]*)['"]""", cell)) if is_list else cell


def _from_column(table: Table, title: str, certainty: Certainty, options: DataOptions) -> Labels:
    cells = [_unlisted(cell) for cell in table.columns[title]]
    for row, cell in enumerate(cells):
        if re.search("[\r\n]", cell):
            raise ValueError(f"{table.where(row)}: its label has a line break or an unclosed quote. Mend the row.")
    separator = _separator(cells) or ("|" if options.names_findings else None)
    marks = {
        cell: dict.fromkeys(_pieces(cell, separator) if separator else [cell], Mark.PRESENT)
        for cell in dict.fromkeys(cells)
        if not is_missing(cell)
    }
    marks |= {"": {}} if options.blank == "absent" else {}
    return Labels([title], [marks.get(cell) for cell in cells], certainty, any(len(m) > 1 for m in marks.values()))


def _blank(table: Table, titles: list[str], options: DataOptions) -> Mark:
    """Where most absences are written out, a blank is a gap. Elsewhere it is how an absence is written."""
    if options.blank or options.finding is not None:
        return Mark.MISSING if options.blank == "missing" else Mark.ABSENT
    absences = Counter(bool(cell) for title in titles for cell in table.columns[title] if _mark(cell) == Mark.ABSENT)
    return Mark.MISSING if absences[True] > absences[False] else Mark.ABSENT


def _from_marks(table: Table, titles: list[str], certainty: Certainty, options: DataOptions) -> Labels:
    meanings = {cell: _mark(cell) or Mark.MISSING for title in titles for cell in set(table.columns[title])}
    if "" in meanings:
        meanings[""] = _blank(table, titles, options)
    rows: list[Marks] = [
        dict(zip(titles, map(meanings.__getitem__, cells), strict=True))
        for cells in zip(*(table.columns[title] for title in titles), strict=True)
    ]
    counts = Counter(list(marks.values()).count(Mark.PRESENT) for marks in rows)
    is_one_hot = len(titles) > 1 and max(counts) == 1 and counts[1] >= _ONE_HOT_SHARE * len(rows)
    are_findings = not is_one_hot or Mark.UNCERTAIN in meanings.values()
    return Labels(titles, [*rows], certainty, are_findings, True, meanings.get(""))


def label_candidates(table: Table, free: Sequence[str]) -> list[str]:
    """The columns that could hold classes, by their content."""
    most = min(_MOST_GUESSED_CLASSES, max(2, len(table.lines) // 2))
    fitting = [
        title
        for title in free
        if 2 <= len(_classes(table.columns[title])) <= most
        and not names_circumstance(title)
        and (group_rank(title) is None or squeezed(title) == "group")
    ]
    return [title for title in fitting if hints_at_label(title)] or [title for title in fitting if not names_id(title)]


def find_labels(table: Table, path: str, free: Sequence[str], options: DataOptions) -> Labels | None:
    """None if the table has none, or if its content leaves several columns in doubt."""
    if options.columns.label is not None:
        title = table.title_for(options.columns.label)
        if title is None or options.columns.label == NO_COLUMN:
            return None
        if options.finding is not None and spelling(title) == spelling(str(options.finding)):
            return _from_marks(table, [title], Certainty.TITLED, options)
        return _from_column(table, title, Certainty.TITLED, options)
    marked = [title for title in free if _holds_marks(table.columns[title]) and title not in table.untitled]
    wanted = {spelling(str(name)) for name in [*options.findings, *as_list(options.finding)]}
    chosen = {spelling(title): title for title in reversed(marked) if spelling(title) in wanted}
    if chosen and len(chosen) == len(wanted):
        return _from_marks(table, list(chosen.values()), Certainty.TITLED, options)
    filled = [title for title in free if _classes(table.columns[title])]
    ranks = {title: rank for title in filled if (rank := label_rank(title)) is not None}
    if ranks:
        return _from_column(table, min(ranks, key=ranks.__getitem__), Certainty.TITLED, options)
    marked = [
        title for title in marked if title in filled and not (names_circumstance(title) or means_unlabelled(title))
    ]
    values = {cell for title in marked for cell in table.columns[title]}
    if len(marked) > 1 or "" in values or len(set(map(_mark, values)) - {Mark.MISSING}) > 2:
        return _from_marks(table, marked, Certainty.MARKED, options)
    candidates = label_candidates(table, free)
    if len(table.untitled) == len(table.columns):  # lists put the class straight after the file, or before it
        titles = list(table.columns)
        beside = titles[titles.index(path) + 1 :][:1] or titles[-2:-1]
        candidates = [title for title in beside if title in candidates or free == [title]] or candidates
    return _from_column(table, candidates[0], Certainty.GUESSED, options) if len(candidates) == 1 else None
