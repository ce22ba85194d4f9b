"""The column whose values match the files, and the files that each row means."""

import os
from collections.abc import Sequence
from dataclasses import replace

from datamodules.discover.cells import holds_files
from datamodules.discover.listing import ROW
from datamodules.discover.locator import Locator, parts_of
from datamodules.discover.table import Table
from datamodules.discover.titles import group_rank, label_rank, names_id, names_mask, names_path
from datamodules.discover.words import is_missing, side_in, words_of

FILE = "each file of a row"
_MOST_COLUMNS = 500  # more are pixels or features
_FEWEST_FOLDERS = 4


def _images_named(table: Table, title: str, locator: Locator) -> int:
    """How many of the column's values name an image, or 0 if they may do so by chance."""
    values = set(table.columns[title]) - {""}
    count = sum(map(locator.knows, values))
    if holds_files(table.columns[title]):
        return count
    is_promising = names_path(title) or names_id(title) or title in table.untitled
    if not is_promising and all(value.replace(".", "").isdecimal() for value in values):  # ages, say, or epochs
        return count if count >= 0.9 * max(len(values), len(locator.images)) else 0
    is_varied = 10 * len(values) >= min(len(table.lines), len(locator.images))  # unlike labels
    return count if is_varied and 2 * count >= min(len(values), len(locator.images)) else 0


def holds_masks(table: Table, title: str, locator: Locator) -> bool:
    """Tells whether most of the column's cells name label maps. An id that a mask is named after is the scan's too."""
    cells, beside = [cell for cell in table.columns[title] if not is_missing(cell)][:20], table.sheet.path.parent
    masks = [cell for cell in cells if locator.is_mask(cell, beside)]
    if not holds_files(cells):
        masks = [cell for cell in masks if not locator.find_several(cell)]
    return 2 * len(masks) > len(cells)


def _names(cells: list[str]) -> list[str]:
    return [os.path.splitext(parts[-1])[0] for parts in map(parts_of, cells) if parts]


def _column_of_files(table: Table, locator: Locator) -> str | None:
    images = set(locator.images)

    def merit(title: str) -> tuple[bool, ...]:
        is_titled = title not in table.untitled
        has_extensions = holds_files(table.columns[title])
        found = (locator.find(cell, table.sheet.path.parent) for cell in table.columns[title][:20])
        return (
            images.issuperset(path for paths in found for path in paths),
            not names_mask(title),
            has_extensions,
            names_path(title),
            is_titled,
            names_id(title),
            group_rank(title) is None,
        )

    counts = {title: _images_named(table, title, locator) for title in table.columns if title != ROW}
    counts = {title: count for title, count in counts.items() if count and not holds_masks(table, title, locator)}
    likely = [title for title, count in counts.items() if 2 * count >= max(counts.values())]
    if not likely:
        return None
    best = max(likely, key=lambda title: (merit(title), counts[title], max(map(len, table.columns[title]))))
    rivals = [title for title in likely if merit(title) == merit(best) and counts[title] >= 0.9 * counts[best]]
    if any(_names(table.columns[title]) != _names(table.columns[best]) for title in rivals if title != best):
        raise ValueError(
            f"Several columns of {table} name images. Pass {table.offer('path', rivals)}. If a row's files are one "
            "sample, list the columns, as in data.columns.path=[a,b]."
        )
    return best


def _is_titled_id(title: str) -> bool:
    return group_rank(title) is not None or names_id(title) or "number" in words_of(title)


def _column_of_patients(table: Table, locator: Locator) -> str | None:
    """Returns the column of DICOM's patient ids. Short numbers may be ages or rows, so they need a title."""
    for title in sorted(table.columns, key=lambda title: (group_rank(title) is None, not _is_titled_id(title))):
        cells = table.columns[title]
        are_short = all(len(cell) < 5 and cell.isdecimal() for cell in cells if cell)
        if (_is_titled_id(title) or not are_short) and locator.patients.are_listed_in(cells):
            return title
    return None


def _column_of_folders(table: Table, locator: Locator, by_bare_number: bool) -> str | None:
    counts = {}
    for title, cells in table.columns.items():
        values = set(cells)
        is_titled_id = _is_titled_id(title)
        if label_rank(title) is None and (len(values) > min(10, len(cells) / 4) or is_titled_id):
            found = [locator.find_several(value, by_bare_number and is_titled_id) for value in values]
            count = sum(map(bool, found))
            is_id = is_titled_id or not all(map(str.isdecimal, values - {""}))
            is_chance = not is_id and (count < 0.9 * len(values) or sum(map(len, found)) < 0.9 * len(locator.images))
            if count >= max(_FEWEST_FOLDERS, len(values) / 2) and not is_chance:
                counts[title] = is_id, count, group_rank(title) is not None
    return max(counts, key=counts.__getitem__, default=None)


def sides_of(table: Table, locator: Locator) -> list[str]:
    """The two columns that name a left and a right file, if it has just those."""
    titles = [title for title, cells in table.columns.items() if holds_files(cells)]
    if len(titles) > 2:
        titles = [title for title in titles if not (names_mask(title) or holds_masks(table, title, locator))]
    return titles if len(titles) == 2 and set(map(side_in, titles)) == {"L", "R"} else []


def with_row_for_each_file(table: Table, titles: Sequence[str], keeps_titles: bool) -> Table:
    """Each file that these columns name gets a copy of its row, with the columns `FILE` and `ROW` added."""
    written = zip(*(table.columns[title] for title in titles), strict=True)
    named = [[cell for cell in cells if not is_missing(cell)] for cells in written]
    rows = [row for row, cells in enumerate(named) for _ in cells]
    kept = {title: cells for title, cells in table.columns.items() if keeps_titles or title not in titles}
    columns = {title: [cells[row] for row in rows] for title, cells in kept.items()}
    columns |= {FILE: [cell for cells in named for cell in cells], ROW: [named[row][0] for row in rows]}
    return replace(table, columns=columns, lines=[table.lines[row] for row in rows])


def columns_of_files(table: Table, locator: Locator) -> list[str]:
    """The columns that name any image, which are all that advice may offer."""
    return [title for title, cells in table.columns.items() if any(locator.knows(cell) for cell in cells[:1000])]


def find_path_column(table: Table, locator: Locator, is_named: bool) -> str | None:
    """None if the table is not about these images. One that the user `is_named` is taken at its word."""
    if not table.lines or len(table.columns) > _MOST_COLUMNS:
        return None
    title = _column_of_files(table, locator) or _column_of_folders(table, locator, by_bare_number=False)
    if title := title or _column_of_patients(table, locator) or _column_of_folders(table, locator, by_bare_number=True):
        return title
    for title, cells in table.columns.items():  # the images may lie outside the root
        might = names_path(title) or holds_files(cells)
        if might and (is_named or any(locator.find(cell, table.sheet.path.parent) for cell in cells[:100])):
            if holds_masks(table, title, locator):
                continue
            return title
    return None
