"""Which of the tables that lie with the images are about them, and which of those give the labels."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from datamodules.discover.contents import BINARY_SUFFIXES, MARKUP_SUFFIXES
from datamodules.discover.folders import are_ids, folders_of
from datamodules.discover.groups.fields import YEAR
from datamodules.discover.label_choice import Certainty
from datamodules.discover.label_columns import Form, Reading, is_one_hot, wants_findings
from datamodules.discover.label_tables import (
    Family,
    families_of,
    lack_of_labels,
    question,
    without_extracts,
    without_overlap,
)
from datamodules.discover.listing import FileRow, file_key
from datamodules.discover.locator import Locator
from datamodules.discover.path_column import (
    FILE,
    columns_of_files,
    find_path_column,
    holds_masks,
    sides_of,
    with_row_for_each_file,
)
from datamodules.discover.reshaping import with_findings_apart, with_findings_together
from datamodules.discover.roles import Roles, assign_roles
from datamodules.discover.table import Table, as_table
from datamodules.discover.titles import group_rank, label_rank, last_word_rank, names_path
from datamodules.discover.words import spelling
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.read.files import has_image_suffix
from datamodules.read.sheets import JSON_SUFFIXES, Sheet, format_of, read_sheets, read_text
from datamodules.remarks import Remarks, some
from datamodules.settings import as_list


class Tables:
    """The tables under one root. `in_folders` are the files that its folders give, if those could be classes."""

    def __init__(self, locator: Locator, in_folders: Sequence[FileRow], options: DataOptions, remarks: Remarks) -> None:
        self.locator = locator
        self.folder_class = {file_key(file.path): file.label for file in in_folders}
        self.options = options
        self.remarks = remarks
        self._with_paths: list[tuple[Table, str]] = []
        self.unrelated: list[Table] = []
        self.unread: dict[Path, str] = {}

    @cached_property
    def about_images(self) -> list[Roles]:
        """These tables name some of the images. They are known once all the tables are read."""
        tables = with_findings_together(self._with_paths)
        return [assign_roles(table, path, self.locator, self.options) for table, path in tables]

    @cached_property
    def has_classes(self) -> bool:
        """Numbered folders are patients, not classes, if they hold few images or a table has a row for each."""
        classes = set(self.folder_class.values())
        if all(re.fullmatch(YEAR, name) for name in classes):  # They say when the images were taken.
            return False
        if not are_ids(classes):
            return len(classes) > 1
        listed = (len(set(roles.table.columns[roles.path])) for roles in self.about_images if roles.rows.are_ids)
        return 10 * len(classes) <= len(self.folder_class) and 2 * max(listed, default=0) < len(classes)

    @property
    def _folders_instead(self) -> str:
        return " If the folders are the classes, pass data.use_tables=false." * self.has_classes

    def read(self, path: Path, is_named: bool = False) -> None:
        try:
            if format_of(path) in (*MARKUP_SUFFIXES, *BINARY_SUFFIXES):
                raise ValueError(f"{path} is in a format that is not read. Save it as CSV, and name it with data.csv.")
            # A list may name files that lie outside the folder.
            sheets = read_sheets(path, lambda name: self.locator.knows(name) or os.path.isfile(path.parent / name))
        except (ValueError, OSError) as error:
            if is_named:
                raise
            self.unread[path] = str(error)
            return
        if is_named and not sheets:
            raise ValueError(f"{path} is empty. Set data.csv to a table with a row for each image.")
        for sheet in sheets:
            self.add(sheet, is_named, len(sheets) == 1)

    def add(self, sheet: Sheet, is_named: bool, is_alone: bool = True) -> None:
        table = as_table(sheet, self.locator.knows)
        chosen = as_list(self.options.columns.path)
        titles = [title for choice in chosen if (title := table.title_for(choice))]
        titles = titles if chosen else sides_of(table, self.locator)
        if len(titles) > 1:
            table, titles = with_row_for_each_file(table, titles, bool(chosen)), [FILE]
        title = titles[0] if titles and table.lines else find_path_column(table, self.locator, is_named and is_alone)
        cells = table.columns[title][:20] if title else []
        names_images = any(self.locator.knows(cell) or self.locator.find_several(cell) for cell in cells)
        if not names_images and (apart := with_findings_apart(table, self.locator)):
            table, title = apart
        if title and (is_named or not re.search("submission", sheet.path.stem, re.IGNORECASE)):
            self._with_paths.append((table, title))
        elif not title:
            self.unrelated.append(table)

    def check_overrides(self) -> None:
        tables = [roles.table for roles in self.about_images] or self.unrelated
        for role, choice in self.options.columns.choices():
            if tables and not any(table.title_for(choice) for table in tables):
                raise ValueError(
                    f"{tables[0]} has no column {choice!r}. Pass {tables[0].offer(role, tables[0].columns)}."
                )

    def _repeats_folders(self, family: Family, reading: Reading) -> bool:
        """Tells whether a column only repeats the folders' classes."""
        values = zip(*(family.table.columns[title] for title in reading.titles), strict=True)
        pairs = {
            (self.folder_class[key], tuple(map(spelling, cells)))
            for keys, cells in zip(family.files, values, strict=True)
            for key in keys
            if key in self.folder_class
        }
        return bool(pairs) and len(pairs) == len(dict(pairs)) == len({value for _, value in pairs})

    def _outweighs_folders(self, family: Family) -> bool:
        """Tells whether a table is made for its labels, so that they need no title to stand beside class folders."""
        table, reading = family.table, family.chosen
        if reading is None:
            return False
        if table.joined or reading.form == Form.READERS or is_one_hot(table, reading.titles):
            return True
        is_bare = len(table.columns) == len(table.untitled) == 2 and "label" in table.sheet.path.stem.casefold()
        are_numbered = len({re.sub(r"\d+", "#", name) for name in self.folder_class.values()}) == 1
        is_called_so = is_bare or (are_numbered and last_word_rank(reading.titles[0]) is not None)
        return is_called_so and not self._repeats_folders(family, reading)

    def _doubt_folders(self, families: Sequence[Family]) -> None:
        """Stops unless the folders are the only thing that could be the classes."""
        classes = set(self.folder_class.values())
        offers = [
            (family, reading)
            for family in families
            if not classes or (family.certainty > Certainty.MEASURED and self._spans_classes(family))
            for reading in family.candidates or filter(None, [family.chosen])
            if not self._repeats_folders(family, reading)
        ]
        if offers:
            raise question(offers, families, self.has_classes)
        if families and not classes:
            raise lack_of_labels(max(families, key=lambda family: len(family.table.columns)))

    def _spans_classes(self, family: Family) -> bool:
        """A table inside one of several classes cannot be what tells them apart."""
        return len({self.folder_class.get(key) for key in family.images}) > 1 or not self.has_classes

    def _doubt_unrelated(self, table: Table, is_named: bool) -> None:
        classes = {spelling(name) for name in self.folder_class.values()}
        is_prose = format_of(table.sheet.path) in (".txt", ".json") and not any(
            has_image_suffix(cell) for cells in table.columns.values() for cell in cells
        )
        fits_images = 0.5 <= len(table.lines) / max(len(self.locator.images), 1) <= 2
        has_roles = any(names_path(t) or label_rank(t) is not None or group_rank(t) is not None for t in table.columns)
        is_prose &= not ((fits_images or (has_roles and not classes)) and format_of(table.sheet.path) == ".json")
        lists_classes = any(classes <= set(map(spelling, cells)) for cells in table.columns.values())
        is_key_to_classes = classes and lists_classes and len(table.lines) <= len(classes) + 1
        lies_in_class = classes.intersection(map(spelling, folders_of(table.sheet.path, self.locator.root)))
        if not is_named and (is_prose or is_key_to_classes or lies_in_class):
            return
        if not table.lines:
            problem = f"{table} has a header but no rows. List one image a row."
        else:
            titles = columns_of_files(table, self.locator)
            cure = f"pass {table.offer('path', titles)}" if titles else "add a column of the files' names"
            problem = f"No column of {table} names the images in {self.locator.root}. Check data.root, or {cure}."
            if masks := [title for title in table.columns if holds_masks(table, title, self.locator)]:
                problem = (
                    f"The column {masks[0]!r} of {table} names masks, not scans. Add a column that names the scans."
                )
        if is_named:
            raise ValueError(problem)
        if has_roles or fits_images or not classes:
            raise ValueError(f"{problem}{self._folders_instead}")
        self.remarks.warn("A table names none of the images, so the folders are taken for the classes.", [table])

    def _may_hold_labels(self, path: Path) -> bool:
        """Of a file that is not read as a table. Text must name some of the images."""
        if format_of(path) not in (".txt", *JSON_SUFFIXES, *MARKUP_SUFFIXES) or re.search(
            "label|annot|truth", path.stem
        ):
            return True
        try:
            words = set(re.findall(r"""[^"'<>,:\t\r\n]{4,200}""", read_text(path)))
        except (ValueError, OSError):
            return format_of(path) != ".txt"
        return sum(self.locator.knows(word) for word in words) >= min(3, len(self.locator.images))

    def _doubt_unread(self) -> None:
        for path, problem in self.unread.items():
            if self._may_hold_labels(path):
                raise ValueError(f"{problem}{self._folders_instead}")

    def _labelling(self, families: Sequence[Family], is_named: bool) -> list[Family]:
        """Returns the tables whose labels are the most certain, or none if the folders may be the classes."""
        certainty = max((family.certainty for family in families), default=Certainty.NONE)
        best = without_extracts([family for family in families if family.certainty == certainty])
        if certainty == Certainty.NONE or (certainty == Certainty.MEASURED and self.has_classes):
            return []
        if certainty < Certainty.TITLED and not wants_findings(self.options):
            if self.has_classes and not is_named:
                return [family for family in best if self._outweighs_folders(family)]
            # A guess in one table is no better than a guess in another about the same images.
            guesses = without_extracts(
                [family for family in families if family.certainty >= min(certainty, Certainty.GUESSED)]
            )
            if any(a is not b and a.images & b.images for a in best for b in guesses):
                raise question([(a, reading) for a in guesses for reading in a.candidates], families, False)
        if undecided := [family for family in best if family.chosen is None]:
            offers = [(family, reading) for family in undecided for reading in family.candidates]
            if self.has_classes and all(self._repeats_folders(*offer) for offer in offers):
                return []
            raise question(offers, families, self.has_classes)
        return best

    def choose(self, is_named: bool) -> tuple[list[Roles], list[Roles]]:
        """Returns the tables that give the labels, and those that only add columns or splits."""
        families = families_of(self.about_images, self.options)
        chosen = self._labelling(families, is_named)
        if not chosen and self.options.columns.label != NO_COLUMN:
            for table in self.unrelated:
                self._doubt_unrelated(table, is_named and not self.about_images)
            self._doubt_unread()
            self._doubt_folders(families)
        if is_named and not chosen and self.about_images:
            self.about_images[0].require_files()
        labelled = without_overlap([roles for family in chosen for roles in family.labelled()])
        for family in chosen:
            self._remark_on_labels(family)
        if idle := [*self.unread, *self.unrelated]:
            self.remarks.note(f"Not used, as unreadable or not about these images: {some(idle)}.")
        others = [roles for roles in self.about_images if roles not in labelled]
        for roles in others:
            roles.labels = None
        return labelled, others

    def _remark_on_labels(self, family: Family) -> None:
        reading = family.chosen
        if reading is None or family.certainty == Certainty.NAMED:
            return
        if family.certainty <= Certainty.GUESSED:
            self.remarks.warn(f"The labels seem to be in {reading.titles[0]!r}. If not, pass data.columns.label=.")
        elif self.has_classes and len(reading.titles) == 1 and not self._repeats_folders(family, reading):
            self.remarks.note(
                f"The table's classes are not the folders. For those, pass data.columns.label={NO_COLUMN}."
            )
