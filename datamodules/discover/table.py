"""A sheet as titled columns: its header is found, if it has one."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from datamodules.discover.titles import names_path, names_role
from datamodules.discover.words import spelling
from datamodules.read.files import has_image_suffix
from datamodules.read.sheets import Record, Sheet
from datamodules.remarks import some

_ROWS_ABOVE_HEADER = 30
_ROWS_COMPARED = 300


@dataclass(eq=False)
class Table:
    sheet: Sheet
    columns: dict[str, list[str]]
    lines: list[int]
    untitled: set[str]  # these are called `column 1` and so on
    overlong_line: int | None  # the first that has more cells than the header
    joined: Sequence[Sheet] = ()  # where each of several sheets gave one column

    def __str__(self) -> str:
        return str(self.sheet)

    def where(self, row: int) -> str:
        return f"{self}, line {self.lines[row]}"

    def title_for(self, choice: str | int | None) -> str | None:
        """The column that an override means, by its title or its number."""
        if choice is None:
            return None
        titles = list(self.columns)
        meant = [title for title in titles if spelling(title) == spelling(str(choice))]
        if meant:
            return str(choice) if choice in meant else meant[0]
        return titles[int(choice) - 1] if str(choice).isdecimal() and 1 <= int(choice) <= len(titles) else None

    def offer(self, role: str, titles: Iterable[str]) -> str:
        """The override that chooses one of these columns."""
        return f"data.columns.{role}= one of: {some(map(self.choice_for, titles))}"

    def choice_for(self, title: str) -> str:
        """Returns what an override calls this column: its title, or its number if it has none."""
        return str(list(self.columns).index(title) + 1) if title in self.untitled else title


def override(name: str, value: object) -> str:
    """Returns a setting as it must be typed in a shell."""
    return shlex.quote(f"data.{name}={value}")


def stacked(tables: Sequence[Table]) -> Table:
    """Returns the rows of tables that have the same titles, as one table."""
    columns = {title: [cell for table in tables for cell in table.columns[title]] for title in tables[0].columns}
    return replace(tables[0], columns=columns, lines=[line for table in tables for line in table.lines])


def _filled(record: Record) -> int:
    return sum(map(bool, record.cells))


def _is_comment(record: Record) -> bool:
    first = record.cells[0]
    return first.startswith("#") and (_filled(record) == 1 or first[:2].strip() == "#")


def _header_position(records: list[Record], is_image: Callable[[str], bool]) -> int | None:
    def is_data(position: int) -> bool:
        cells = records[position].cells
        if any(map(has_image_suffix, cells)):
            return _filled(records[position]) >= min(2, common_width)
        if any(map(names_path, cells)) or _is_comment(records[position]):
            return False
        below = (record.cells for record in records[position + 1 : _ROWS_COMPARED] if record.cells != cells)
        recurs = any(cell and cell == other for row in below for cell, other in zip(cells, row, strict=False))
        return recurs or any(map(is_image, cells))

    def merit(position: int) -> tuple[int, int]:
        return sum(map(names_role, records[position].cells)), _filled(records[position])

    common_width = Counter(map(_filled, records[:_ROWS_COMPARED])).most_common(1)[0][0]
    top = range(min(len(records), _ROWS_ABOVE_HEADER))
    above = range(next(filter(is_data, top), len(top)))
    wide = [position for position in above if _filled(records[position]) >= min(2, common_width)]
    return max((p for p in wide if merit(p)[0] or not _is_comment(records[p])), key=merit, default=None)


def as_table(sheet: Sheet, is_image: Callable[[str], bool]) -> Table:
    position = _header_position(sheet.records, is_image)
    header = [] if position is None else sheet.records[position].cells
    records = [
        record
        for record in sheet.records[0 if position is None else position + 1 :]
        if record.cells != header and not (_is_comment(record) and not any(map(is_image, record.cells)))
    ]
    if position is None and records:
        width = Counter(len(record.cells) for record in records).most_common(1)[0][0]
        header = [""] * width
        start = next((n for n, record in enumerate(records) if _filled(record) >= min(2, width)), 0)
        records = records[start:]
    columns: dict[str, list[str]] = {}
    untitled = set()
    for index, written in enumerate(header):
        title = " ".join(written.split())
        if not title:
            title = f"column {index + 1}"
            untitled.add(title)
        while title in columns:
            title += f" ({index + 1})"
        columns[title] = [cells[index] if index < len(cells) else "" for _, cells in records]
    overlong = next((line for line, cells in records if any(cells[len(header) :])), None)
    return Table(sheet, columns, [record.line for record in records], untitled, overlong)
