"""What a table says of each row, once the columns of its labels are chosen."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from datamodules.discover.cells import (
    Mark,
    Marks,
    holds_marks,
    mark_in,
    means_no_finding,
    pieces,
    separator_in,
    unlisted,
)
from datamodules.discover.number_labels import holds_number, read_numbers
from datamodules.discover.table import Table
from datamodules.discover.words import first_spellings, is_missing
from datamodules.options import DataOptions

FINDINGS = "findings"  # Any other value of `data.target` means that each image has one label.
_ONE_HOT_SHARE = 0.9  # The other rows may have no mark.


class Form(Enum):
    COLUMN = auto()  # One column has a class, a number or a list of findings.
    MARKS = auto()  # Each class or finding has a column of yes and no.
    LONG = auto()  # One column names a finding, and a second says yes or no.
    READERS = auto()  # Each reader has a column of classes.


class Reading(NamedTuple):
    """One way to take labels from a table."""

    form: Form
    titles: list[str]
    reason: str = ""


class Labels(NamedTuple):
    reading: Reading
    rows: list[Marks | None]  # None stands for a missing label.
    are_findings: bool = False
    blank: Mark | None = None  # what blank cells of findings were taken for, if there are any
    are_numbers: bool = False

    @property
    def titles(self) -> list[str]:
        return self.reading.titles

    @property
    def are_marks(self) -> bool:
        return self.reading.form in (Form.MARKS, Form.LONG)


def wants_findings(options: DataOptions) -> bool:
    return options.names_findings or options.target == FINDINGS


def wants_classes(options: DataOptions) -> bool:
    return options.target not in (None, FINDINGS) and not options.names_findings


def majority(votes: Iterable[str]) -> str | None:
    """Returns the commonest vote, or None for a tie."""
    ranked = Counter(votes).most_common(2)
    return ranked[0][0] if len({count for _, count in ranked}) == len(ranked) > 0 else None


def is_one_hot(table: Table, titles: Sequence[str]) -> bool:
    rows = Counter(zip(*(table.columns[title] for title in titles), strict=True))
    present: Counter[int] = Counter()
    for cells, count in rows.items():
        marks = list(map(mark_in, cells))
        if Mark.UNCERTAIN in marks:
            return False
        present[marks.count(Mark.PRESENT)] += count
    return len(titles) > 1 and max(present) == 1 and present[1] >= _ONE_HOT_SHARE * len(table.lines)


def _blank(written_absences: int, blanks: int, options: DataOptions) -> Mark:
    """Where most absences are written out, a blank is a gap. Elsewhere it is how an absence is written."""
    is_gap = options.blank == "missing" if options.blank else written_absences > blanks
    return Mark.MISSING if is_gap else Mark.ABSENT


def _meanings(table: Table, titles: Sequence[str], options: DataOptions) -> list[dict[str, Mark]]:
    """The whole table settles what a blank means, so that it is the same whichever findings are chosen."""
    written = {
        title: sum(count for cell, count in Counter(cells).items() if cell and mark_in(cell) == Mark.ABSENT)
        for title, cells in table.columns.items()
        if title in titles or holds_marks(cells)
    }
    blanks = sum(table.columns[title].count("") for title in written)
    return [
        {
            cell: (mark_in(cell) or Mark.MISSING)
            if cell
            else _blank(sum(written.values()) if written[title] else 0, blanks, options)
            for cell in set(table.columns[title])
        }
        for title in titles
    ]


def _from_marks(table: Table, reading: Reading, options: DataOptions) -> Labels:
    titles, meanings = reading.titles, _meanings(table, reading.titles, options)
    rows: list[Marks | None] = [
        {title: meaning[cell] for title, meaning, cell in zip(titles, meanings, cells, strict=True)}
        for cells in zip(*(table.columns[title] for title in titles), strict=True)
    ]
    blank = min((meaning[""] for meaning in meanings if "" in meaning), default=None)
    return Labels(reading, rows, not is_one_hot(table, titles), blank)


def _from_long(table: Table, reading: Reading, options: DataOptions) -> Labels:
    names, cells = (table.columns[title] for title in reading.titles)
    (meaning,) = _meanings(table, reading.titles[1:], options)
    unsaid = dict.fromkeys((name for name in names if not is_missing(name)), Mark.MISSING)
    pairs = list(zip(names, cells, strict=True))
    marks = {(name, cell): unsaid | {name: meaning[cell]} for name, cell in set(pairs) if name in unsaid}
    return Labels(reading, [marks.get(pair) for pair in pairs], True, meaning.get(""))


def _from_readers(table: Table, reading: Reading) -> Labels:
    columns = [table.columns[title] for title in reading.titles]
    spellings = first_spellings(cell for cells in columns for cell in cells if not is_missing(cell))
    winners = (majority(spellings[cell] for cell in row if cell in spellings) for row in zip(*columns, strict=True))
    return Labels(reading, [None if winner is None else {winner: Mark.PRESENT} for winner in winners])


def _from_column(table: Table, reading: Reading, options: DataOptions) -> Labels:
    if holds_number(table, reading.titles[0], options):
        numbers = read_numbers(table, reading.titles[0])
        return Labels(reading, [None if text is None else {text: Mark.PRESENT} for text in numbers], are_numbers=True)
    cells = [unlisted(cell) for cell in table.columns[reading.titles[0]]]
    separator = None if wants_classes(options) else separator_in(cells) or ("|" if wants_findings(options) else None)
    marks = {
        cell: dict.fromkeys(pieces(cell, separator) if separator else [cell], Mark.PRESENT)
        for cell in dict.fromkeys(cells)
        if not is_missing(cell)
    }
    are_findings = any(len(names) > 1 for names in marks.values())
    if separator and "[]" in marks:
        are_findings, marks["[]"] = True, {}
    blank = None
    if "" in cells and (are_findings or options.blank):
        blank = _blank(sum(map(means_no_finding, cells)), cells.count(""), options)
        marks |= {"": {}} if blank == Mark.ABSENT else {}
    return Labels(reading, [marks.get(cell) for cell in cells], are_findings, blank)


def require_plain_cells(table: Table, reading: Reading) -> None:
    for title in reading.titles:
        for row, cell in enumerate(table.columns[title]):
            if re.search("[\r\n]", cell):
                raise ValueError(f"{table.where(row)}: its label has a line break or an unclosed quote. Mend the row.")


def read_labels(table: Table, reading: Reading, options: DataOptions) -> Labels:
    if reading.form == Form.READERS:
        return _from_readers(table, reading)
    readers = {Form.COLUMN: _from_column, Form.MARKS: _from_marks, Form.LONG: _from_long}
    return readers[reading.form](table, reading, options)
