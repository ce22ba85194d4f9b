"""The files that each row means. A row is matched by its id, and by as many other keys as it needs."""

import filecmp
from collections import Counter
from functools import cached_property
from pathlib import Path

from datamodules.discover.cells import holds_files
from datamodules.discover.folders import look_like_storage
from datamodules.discover.further_keys import Keys, Slot, slots_of
from datamodules.discover.locator import Locator, parts_of
from datamodules.discover.table import Table
from datamodules.discover.titles import group_rank, label_rank
from datamodules.discover.words import is_missing, means_unlabelled, side_in, split_in_name
from datamodules.read.headers import read_header

_MOST_SITES = 9


def _side_column(table: Table) -> str | None:
    for title, cells in table.columns.items():
        values = {value for value in set(cells) if not is_missing(value)}
        sides = {side_in(value) for value in values if len(value.split()) <= 2} if len(values) <= 6 else set()
        if label_rank(title) is None and {"L", "R"} <= sides:
            return title
    return None


class RowFiles:
    """Matches the rows of a table to files, by the column `title` first."""

    def __init__(self, table: Table, title: str, locator: Locator, reader: str | None, label: str | None) -> None:
        self.table, self.title, self.locator, self._reader, self._label = table, title, locator, reader, label
        self._cells = table.columns[title]

    @cached_property
    def _by_header(self) -> dict[str, list[Path]]:
        """Returns each patient's files by DICOM's PatientID, if that joins more files or rows than the paths do."""
        cells = dict.fromkeys(self._cells)
        if holds_files(self._cells) or not self.locator.patients.are_listed_in(cells):
            return {}
        beside = self.table.sheet.path.parent
        by_path = [self.locator.find(cell, beside) or self.locator.find_several(cell) for cell in cells]
        named = {path for files in by_path for path in files}
        found = {cell: self.locator.patients.files_of(cell) for cell in cells}
        joined_by_header = sum(map(len, found.values())), sum(map(bool, found.values()))
        joined_by_path = len(named), sum(map(bool, by_path))
        disputed = [cell for cell, files in zip(cells, by_path, strict=True) if set(files) != set(found[cell])]
        lists_files = group_rank(self.title) is None and all(self.locator.find(cell, beside) for cell in cells)
        if joined_by_header == joined_by_path and 2 * len(disputed) > joined_by_path[1] and not lists_files:
            raise ValueError(
                f"The column {self.title!r} of {self.table} fits both the files' names and DICOM's PatientID, and they "
                f"give other files for {disputed[0]!r}. To say which are meant, add a column of the files' names."
            )
        fits_all_paths = named.issuperset(self.locator.images) and all(by_path)
        return found if joined_by_header > joined_by_path and not fits_all_paths else {}

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        if self._by_header:
            return {cell: [] for cell in self._by_header}
        found = {cell: self.locator.find(cell, self.table.sheet.path.parent) for cell in dict.fromkeys(self._cells)}
        if all(len(files) < 2 for files in found.values()):
            return found
        # The column as a whole tells whether 1 is a patient or the first slice of every patient.
        several = {cell: self.locator.find_several(cell, by_bare_number=False) for cell in found}
        ids = {cell for cell, files in found.items() if not set(files).issuperset(several[cell])}
        if len(ids) < sum(map(bool, found.values())):
            return found
        return {cell: files if len(files) < 2 and cell not in ids else [] for cell, files in found.items()}

    @cached_property
    def _by_id(self) -> dict[str, list[Path]]:
        if self._by_header:
            return self._by_header
        unfound = (cell for cell, files in self._by_name.items() if not files and not is_missing(cell))
        # Among the names of files, a number that fits none is a missing file, and not the folder `part_2`.
        are_names = 2 * sum(map(bool, self._by_name.values())) > len(self._by_name)
        found = {cell: self.locator.find_several(cell) for cell in unfound if not (are_names and cell.isdecimal())}
        return found | self._without_sites(found)

    def _without_sites(self, found: dict[str, list[Path]]) -> dict[str, list[Path]]:
        """Where few numbers fit folders and many fit names, 2 is the patient in `P2_left`, not the folder `site2`."""
        numbers = list(filter(str.isdecimal, found))
        in_folders = sum(bool(self.locator.find_several(cell, by_bare_number=False)) for cell in numbers)
        if not 0 < in_folders <= _MOST_SITES:
            return {}
        in_names = {cell: self.locator.find_by_number_in_name(cell) for cell in numbers}
        named, reached = ({path for files in reading.values() for path in files} for reading in (in_names, found))
        is_better = sum(map(bool, in_names.values())) > 2 * in_folders and len(named) >= 0.8 * len(reached)
        return in_names if is_better else {}

    def found(self, cell: str) -> list[Path]:
        """Returns all the files that this name or id fits."""
        return self._by_name[cell] or self._by_id.get(cell, [])

    def _parts(self, path: Path) -> list[str]:
        return list(path.parts[len(self.locator.root.parts) :])

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        ids = {cell for cell in self._by_name if len(self.found(cell)) > 1}
        titles = [title for title in self.table.columns if title not in (self.title, self._side, self._reader)]
        keys = Keys(self.table, self.title, ids, lambda cell: list(map(self._parts, self.found(cell))))
        return keys.among(titles, self._side, self._label)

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
        if len(found) < 2:
            return found
        cells = {"/".join(parts_of(column[row])) for title, column in columns.items() if label_rank(title) is None}
        cells = {cell for cell in cells if not cell.isdecimal()}  # An age may be a folder's name by chance.
        mentions = [len(cells.intersection(parts_of("/".join(self._parts(path)[:-1])))) for path in found]
        most = max(mentions)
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
                    found = [path for path in found if slot in slots_of(self._parts(path), key)]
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
