"""The column whose values match the files, and the files that each row means."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.discover.listing import ROW
from datamodules.discover.locator import Locator, parts_of
from datamodules.discover.table import Table
from datamodules.discover.titles import group_rank, label_rank, names_id, names_mask, names_path
from datamodules.discover.words import is_missing, side_in, split_in_name
from datamodules.read.files import has_image_suffix
from datamodules.read.headers import read_header

FILE = "each file of a row"
_MOST_COLUMNS = 500  # more are pixels or features
_FEWEST_FOLDERS = 4


def _has_extensions(cells: list[str]) -> bool:
    return 2 * sum(map(has_image_suffix, cells[:100])) > len(cells[:100])


def _images_named(table: Table, title: str, locator: Locator) -> int:
    """How many of the column's values name an image, or 0 if they may do so by chance."""
    values = set(table.columns[title]) - {""}
    count = sum(map(locator.knows, values))
    if _has_extensions(table.columns[title]):
        return count
    is_promising = names_path(title) or names_id(title) or title in table.untitled
    if not is_promising and all(value.replace(".", "").isdecimal() for value in values):  # ages, say, or epochs
        return count if count >= 0.9 * max(len(values), len(locator.images)) else 0
    is_varied = 10 * len(values) >= min(len(table.lines), len(locator.images))  # unlike labels
    return count if is_varied and 2 * count >= min(len(values), len(locator.images)) else 0


def _names(cells: list[str]) -> list[str]:
    return [os.path.splitext(parts[-1])[0] for parts in map(parts_of, cells) if parts]


def _column_of_files(table: Table, locator: Locator) -> str | None:
    def merit(title: str) -> tuple[bool, ...]:
        is_titled = title not in table.untitled
        has_extensions = _has_extensions(table.columns[title])
        return (
            not names_mask(title),
            has_extensions,
            names_path(title),
            is_titled,
            names_id(title),
            group_rank(title) is None,
        )

    counts = {title: _images_named(table, title, locator) for title in table.columns if title != ROW}
    likely = [title for title, count in counts.items() if count and 2 * count >= max(counts.values())]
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


def _column_of_folders(table: Table, locator: Locator) -> str | None:
    counts = {}
    for title, cells in table.columns.items():
        values = set(cells)
        if label_rank(title) is None and 4 * len(values) > len(cells):
            found = [locator.find_several(value) for value in values]
            count = sum(map(bool, found))
            is_id = group_rank(title) is not None or names_id(title) or not all(map(str.isdecimal, values - {""}))
            is_chance = not is_id and (count < 0.9 * len(values) or sum(map(len, found)) < 0.9 * len(locator.images))
            if count >= max(_FEWEST_FOLDERS, len(values) / 2) and not is_chance:
                counts[title] = is_id, count, group_rank(title) is not None
    return max(counts, key=counts.__getitem__, default=None)


def sides_of(table: Table) -> list[str]:
    """The two columns that name a left and a right file, if it has just those."""
    titles = [title for title, cells in table.columns.items() if _has_extensions(cells) and not names_mask(title)]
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
    if title := _column_of_files(table, locator) or _column_of_folders(table, locator):
        return title
    for title, cells in table.columns.items():  # the images may lie outside the root
        might = names_path(title) or _has_extensions(cells)
        if might and (is_named or any(locator.find(cell, table.sheet.path.parent) for cell in cells[:100])):
            return title
    return None


def _narrow(found: list[Path], table: Table, row: int, root: Path) -> list[Path]:
    """Among namesakes: those by the table, in its split's folder, or in a folder that the row mentions."""
    home = table.sheet.path.parent
    cells = {part for column in table.columns.values() for part in parts_of(column[row])}
    splits = {split_in_name(name) for name in (table.sheet.path.stem, table.sheet.tab, *cells)} - {None}

    def merit(path: Path) -> tuple[bool, bool, int]:
        folders = parts_of(str(path.parent.relative_to(root)))
        in_split = bool(splits & set(map(split_in_name, folders)))
        return path.is_relative_to(home), in_split, len(cells.intersection(folders))

    best = max(map(merit, found))
    return [path for path in found if merit(path) == best]


def side_column(table: Table) -> str | None:
    """The column that says which side of the body a row is about."""
    for title, cells in table.columns.items():
        values = {value for value in set(cells) if not is_missing(value)}
        sides = [side_in(value) for value in values if len(value.split()) <= 2]
        if label_rank(title) is None and len(values) <= 6 and {"L", "R"} <= set(sides):
            return title
    return None


def _side_of(path: Path, root: Path) -> str | None:
    header = read_header(path)
    return (header and side_in(header.side)) or side_in(path.name) or side_in(str(path.parent.relative_to(root)))


def _meant(found: list[Path], table: Table, row: int, side_title: str | None, root: Path) -> list[Path]:
    """Of a patient's images: those of the row's side, and in a folder that the row mentions, such as a visit's."""
    if side_title and (side := side_in(table.columns[side_title][row])):
        found = [path for path in found if _side_of(path, root) in (side, None)]
    cells = {"/".join(parts_of(column[row])) for title, column in table.columns.items() if label_rank(title) is None}
    cells = {cell for cell in cells if not cell.isdecimal()}  # an age may be a folder's name by chance
    mentions = [len(cells.intersection(parts_of(str(path.parent.relative_to(root))))) for path in found]
    return [path for path, count in zip(found, mentions, strict=True) if count == max(mentions)]


def files_of_row(table: Table, title: str, row: int, side_title: str | None, locator: Locator) -> list[Path]:
    """One image, the images of a patient or a study, or nothing."""
    written = table.columns[title][row]
    found = locator.find(written, table.sheet.path.parent)
    if not found:
        return (
            [] if is_missing(written) else _meant(locator.find_several(written), table, row, side_title, locator.root)
        )
    if len(found) > 1:
        found = _narrow(found, table, row, locator.root)
    if not all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
        raise ValueError(
            f"{table.where(row)}: {written!r} fits both {found[0]} and {found[1]}. Write whole paths, or set "
            f"data.root to the folder that it means and data.csv to the table."
        )
    return found[:1]
