"""The files that each row means. A row is matched by its id, and by as many other keys as it needs."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from datamodules.discover.cells import holds_files
from datamodules.discover.folders import look_like_storage
from datamodules.discover.locator import Locator, parts_of
from datamodules.discover.table import Table
from datamodules.discover.titles import label_rank
from datamodules.discover.words import is_missing, means_unlabelled, side_in, spelling, split_in_name, words_of
from datamodules.read.headers import read_header

Words = tuple[str, ...]
Slot = tuple[int, int]  # It counts a path's parts from the end, and then that part's words from either end.
_IDS_TRIED = 40


@lru_cache(maxsize=2**16)
def _words(text: str) -> Words:
    return tuple(word.lstrip("0") or "0" for word in words_of(text))


def _slots(parts: Sequence[str], cell: str) -> set[Slot]:
    """Returns where a path has the cell's value. A date may stand there without its hyphens."""
    slots = set()
    for wanted in {_words(spelling(cell)), _words(re.sub(r"(?<=\d)[-/.](?=\d\d)", "", cell))} - {()}:
        for depth, words in enumerate(map(_words, reversed(parts))):
            for start in range(len(words)) if wanted[0] in words else ():
                if words[start : start + len(wanted)] == wanted:
                    slots |= {(depth, start), (depth, start + len(wanted) - len(words) - 1)}
    return slots


def _side_column(table: Table) -> str | None:
    for title, cells in table.columns.items():
        values = {value for value in set(cells) if not is_missing(value)}
        sides = {side_in(value) for value in values if len(value.split()) <= 2} if len(values) <= 6 else set()
        if label_rank(title) is None and {"L", "R"} <= sides:
            return title
    return None


class RowFiles:
    """Matches the rows of a table to files, by the column `title` first. Columns in `not_keys` never narrow a row."""

    def __init__(self, table: Table, title: str, locator: Locator, not_keys: Sequence[str | None] = ()) -> None:
        self.table, self.title, self.locator, self._not_keys = table, title, locator, not_keys
        self._cells = table.columns[title]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        return {cell: self.locator.find(cell, self.table.sheet.path.parent) for cell in dict.fromkeys(self._cells)}

    @cached_property
    def _by_id(self) -> dict[str, list[Path]]:
        unfound = (cell for cell, files in self._by_name.items() if not files and not is_missing(cell))
        return {cell: self.locator.find_several(cell) for cell in unfound}

    def found(self, cell: str) -> list[Path]:
        """Returns all the files that this name or id fits."""
        return self._by_name[cell] or self._by_id.get(cell, [])

    def _parts(self, path: Path) -> list[str]:
        return list(path.parts[len(self.locator.root.parts) :])

    def _slot_of(self, title: str, rows_of_ids: Sequence[list[int]]) -> Slot | None:
        """Returns where the paths have this column's values, if those tell the files of one id apart."""
        cells, initials = self.table.columns[title], {form for word in _words(title) for form in (word, word[0])}
        rows = [row for rows in rows_of_ids for row in rows if not is_missing(cells[row])]
        matched: Counter[Slot] = Counter()
        narrowing, announced = set(), set()
        for row in rows:
            paths = [self._parts(path) for path in self.found(self._cells[row])]
            slots = [_slots(parts, cells[row]) for parts in paths]
            counts = Counter(slot for of_file in slots for slot in of_file)
            matched.update(counts.keys())
            narrowing |= {slot for slot, count in counts.items() if count < len(paths)}
            announced |= {  # The title stands before the value, as in `visit2` or `v2`.
                (depth, start)
                for parts, of_file in zip(paths, slots, strict=True)
                for depth, start in of_file
                if start > 0 and _words(parts[-1 - depth])[start - 1] in initials
            }
        is_needed = any(len({cells[row] for row in rows}) > 1 for rows in rows_of_ids)
        is_long_number = all(re.search(r"\d{4}", cells[row]) for row in rows)
        if label_rank(title) is not None and (not is_needed or all(cells[row].isdecimal() for row in rows)):
            return None
        likely = [
            slot
            for slot in narrowing
            if matched[slot] >= 0.8 * len(rows) and (is_needed or is_long_number or slot in announced)
        ]
        return max(
            likely, key=lambda slot: (slot in announced, matched[slot], slot[0], slot[1] >= 0, -slot[1]), default=None
        )

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        rows_of_id = defaultdict(list)
        for row, cell in enumerate(self._cells):
            if len(self.found(cell)) > 1:
                rows_of_id[cell].append(row)
        by_rows = sorted(rows_of_id.values(), key=lambda rows: len(rows) < 2)
        tried = [rows[:8] for rows in by_rows[:_IDS_TRIED]]
        titles = [title for title in self.table.columns if title not in (self.title, self._side, *self._not_keys)]
        slots = {title: slot for title in titles if tried and (slot := self._slot_of(title, tried))}

        def rows_told_apart(keys: Sequence[str]) -> int:
            return len(set(zip(self._cells, *(self.table.columns[key] for key in keys), strict=True)))

        # A grade of 1 or 2 may look like the number of a slice. It is no key where another column does the work.
        kept: list[str] = [self._side] if self._side else []
        for title in sorted(slots, key=lambda title: -rows_told_apart([title])):
            is_plain = len(self._by_name) == len(self._cells) or not all(len(c) < 4 for c in self.table.columns[title])
            is_free = slots[title] not in map(slots.get, kept)
            if is_free and (is_plain or rows_told_apart([*kept, title]) > rows_told_apart(kept)):
                kept.append(title)
        return {title: slots[title] for title in kept if title in slots}

    @cached_property
    def _side(self) -> str | None:
        return _side_column(self.table) if any(self._by_id.values()) else None

    @property
    def keys(self) -> list[str]:
        """These columns tell the files of one id apart."""
        return [*self._slots, *filter(None, [self._side])]

    def _side_of(self, path: Path) -> str | None:
        header = read_header(path)
        return (header and side_in(header.side)) or side_in(path.name) or side_in("/".join(self._parts(path)[:-1]))

    def _of_patient(self, found: list[Path], row: int) -> list[Path]:
        """Keeps the images of the row's side, and those in a folder that the row mentions."""
        columns = self.table.columns
        if self._side and (side := side_in(columns[self._side][row])):
            found = [path for path in found if self._side_of(path) in (side, None)]
        cells = {"/".join(parts_of(column[row])) for title, column in columns.items() if label_rank(title) is None}
        cells = {cell for cell in cells if not cell.isdecimal()}  # An age may be a folder's name by chance.
        mentions = [len(cells.intersection(parts_of("/".join(self._parts(path)[:-1])))) for path in found]
        most = max(mentions, default=0)
        return [path for path, count in zip(found, mentions, strict=True) if count == most]

    def _of_namesakes(self, found: list[Path], row: int) -> list[Path]:
        """Keeps those by the table, in its split's folder, or in a folder that the row mentions."""
        sheet = self.table.sheet
        cells = {part for column in self.table.columns.values() for part in parts_of(column[row])}
        splits = {split_in_name(name) for name in (sheet.path.stem, sheet.tab, *cells)} - {None}

        def merit(path: Path) -> tuple[bool, bool, int]:
            folders = parts_of("/".join(self._parts(path)[:-1]))
            in_split = bool(splits & set(map(split_in_name, folders)))
            return path.is_relative_to(sheet.path.parent), in_split, len(cells.intersection(folders))

        best = max(map(merit, found))
        return [path for path in found if merit(path) == best]

    @cached_property
    def _narrowed(self) -> list[list[Path]]:
        narrowed = []
        for row, cell in enumerate(self._cells):
            found = self.found(cell)
            for title, slot in self._slots.items():
                if not is_missing(key := self.table.columns[title][row]):
                    found = [path for path in found if slot in _slots(self._parts(path), key)]
            if not self._by_name[cell]:
                found = self._of_patient(found, row)
            elif len(found) > 1:
                found = self._of_namesakes(found, row)
                found = found[:1] if all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]) else found
            narrowed.append(found)
        return narrowed

    @cached_property
    def views(self) -> list[str]:
        """These folders each have a file for every id, as `axial` and `coronal` do. A row is about all of them."""
        named = [files for cell, files in zip(self._cells, self._narrowed, strict=True) if self._by_name[cell]]
        if all(len(files) < 2 for files in named) or holds_files(self._cells):
            return []

        def differing(files: list[Path]) -> tuple[str, ...]:
            folders = [set(path.parent.parts) for path in files]
            return tuple(sorted("/".join(sorted(names - set.intersection(*folders))) for names in folders))

        ((names, count),) = Counter(map(differing, named)).most_common(1)
        are_other_images = look_like_storage(names) or any(
            not name or split_in_name(name) is not None or means_unlabelled(name) for name in names
        )
        return list(names) if count >= 0.9 * len(named) and not are_other_images else []

    @property
    def are_ids(self) -> bool:
        """This is true where rows name patients or studies, and not single files."""
        return any(self._by_id.values()) or bool(self.views or self._slots)

    @cached_property
    def files(self) -> list[list[Path]]:
        """Each row has one image, the images of a patient or a study, or nothing."""
        for row, (cell, found) in enumerate(zip(self._cells, self._narrowed, strict=True)):
            if len(found) > 1 and self._by_name[cell] and not self.views:
                raise ValueError(
                    f"{self.table.where(row)}: {cell!r} fits both {found[0]} and {found[1]}. Write whole paths, or set "
                    "data.root to the folder that it means and data.csv to the table."
                )
        return self._narrowed
