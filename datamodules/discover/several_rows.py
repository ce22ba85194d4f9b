"""What it means that several rows are about one image: they may be readers, findings, visits or places in a scan."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from datamodules.discover.cells import Mark, Marks, are_numbers, mark_in, means_no_finding, say_the_same, value_counts
from datamodules.discover.label_columns import majority
from datamodules.discover.listing import ROW, FileRow
from datamodules.discover.roles import Roles
from datamodules.discover.words import spelling

_LEAST_WITH_SEVERAL = 0.05  # Where fewer of the images have rows that differ, those may be mistakes.


class Opinion(NamedTuple):
    """What one row says of an image."""

    marks: Marks
    reader: str
    roles: Roles
    row: int


@dataclass
class Entry:
    """All the rows about one image."""

    file: FileRow
    where: str
    opinions: list[Opinion] = field(default_factory=list)

    def names(self, spellings: Mapping[str, str]) -> list[str]:
        """Returns what the rows mark as present, once for each row that does."""
        present = (name for row in self.opinions for name, mark in row.marks.items() if mark == Mark.PRESENT)
        return [spellings[name] for name in present]

    def marks_by_reader(self, names: Sequence[str]) -> list[Mark]:
        """Returns each reader's mark for one finding, which has these spellings."""
        highest: dict[str, Mark] = {}
        for marks, reader, _, _ in self.opinions:
            mark = max((marks[name] for name in names if name in marks), default=Mark.ABSENT)
            highest[reader] = max(mark, highest.get(reader, Mark.MISSING))
        return [mark for mark in highest.values() if mark != Mark.MISSING]

    def mark(self, names: Sequence[str]) -> Mark:
        """The majority of the readers decides, and a tie is uncertain."""
        if len(self.opinions) == len(names) == 1:
            return self.opinions[0].marks.get(names[0], Mark.ABSENT)
        marks = self.marks_by_reader(names)
        if len(marks) < 2:
            return marks[0] if marks else Mark.MISSING
        winner = majority(mark.name for mark in marks)
        return Mark[winner] if winner else Mark.UNCERTAIN

    def names_by_reader(self, spellings: Mapping[str, str]) -> list[set[str]]:
        said: dict[str, set[str]] = {}
        for marks, reader, _, _ in self.opinions:
            said.setdefault(reader, set()).update(spellings[name] for name in marks if marks[name] == Mark.PRESENT)
        return [names for names in said.values() if names]

    @property
    def has_several_rows_of_one_reader(self) -> bool:
        return len({row.reader for row in self.opinions}) < len(self.opinions)

    def has_conflicting_marks(self) -> bool:
        seen: dict[tuple[str, str], Mark] = {}
        return len(self.opinions) > 1 and any(
            seen.setdefault((reader, name), mark) != mark
            for marks, reader, _, _ in self.opinions
            for name, mark in marks.items()
            if mark != Mark.MISSING
        )


class Difference(NamedTuple):
    """The columns in which the rows about one image differ, apart from its label."""

    numbers: list[str]  # These may be coordinates.
    others: list[str]

    @property
    def are_places(self) -> bool:
        """It takes at least two numbers to say where something is."""
        return len(self.numbers) > 1


def difference_among(entries: Sequence[Entry]) -> Difference:
    differing: dict[tuple[Roles, str], None] = {}
    for entry in entries[:200]:
        roles = entry.opinions[0].roles
        rows = [opinion.row for opinion in entry.opinions if opinion.roles is roles]
        columns = roles.table.columns
        differing |= {(roles, title): None for title in roles.others if len({columns[title][r] for r in rows}) > 1}
    difference = Difference([], [])
    for roles, title in differing:
        assert roles.labels
        cells = roles.table.columns[title]
        is_row_number = len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))
        if (
            not is_row_number
            and title not in (ROW, *difference.numbers, *difference.others)
            and not say_the_same(cells, roles.table.columns[roles.labels.titles[0]])
        ):
            # A patient's age and weight differ between visits, so there the title must name an axis.
            is_axis = not roles.rows.are_ids or bool(re.search(r"^[xyz]|[xyz]\d?$|coord|pos", title, re.IGNORECASE))
            (difference.numbers if is_axis and are_numbers(value_counts(cells)) else difference.others).append(title)
    return difference


def are_rows_of_findings(entries: Sequence[Entry], spellings: Mapping[str, str]) -> bool:
    """Tells whether an image's rows list its findings. Such rows have names, and only a box makes one name repeat."""
    several = [entry for entry in entries if any(len(names) > 1 for names in entry.names_by_reader(spellings))]
    names = set(spellings.values())
    if len(several) < max(3, _LEAST_WITH_SEVERAL * len(entries)):
        return False
    has_nothing = any(map(means_no_finding, names))
    if len(names) < 3 or are_numbers(names) or all(mark_in(name) is not None for name in names):
        return False
    # A reader or a visit may well say `No finding` where another names one, but a list never has both.
    lists = (said for entry in several for said in entry.names_by_reader(spellings) if len(said) > 1)
    if has_nothing and 10 * sum(any(map(means_no_finding, said)) for said in lists) > len(several):
        return False
    difference = difference_among(several)
    if difference.others or difference.numbers:
        return difference.are_places and not difference.others
    repeats = (Counter((row.reader, *map(spelling, row.marks)) for row in entry.opinions) for entry in entries)
    return 10 * sum(max(counts.values(), default=0) > 1 for counts in repeats) <= len(several)
