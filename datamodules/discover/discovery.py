"""Which of the tables that lie with the images are about them, and which of those give the labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.columns import TRAIN
from datamodules.discover.contents import BINARY_SUFFIXES, MARKUP_SUFFIXES
from datamodules.discover.folders import folders_of
from datamodules.discover.label_columns import Certainty, label_candidates
from datamodules.discover.listing import ROW, FileRow, file_key
from datamodules.discover.locator import Locator
from datamodules.discover.path_column import FILE, columns_of_files, find_path_column, sides_of, with_row_for_each_file
from datamodules.discover.roles import Roles, assign_roles
from datamodules.discover.table import Table, as_table
from datamodules.discover.titles import group_rank, hints_at_label, label_rank, names_path
from datamodules.discover.words import spelling
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.read.files import has_image_suffix
from datamodules.read.sheets import JSON_SUFFIXES, Sheet, format_of, read_sheets, read_text
from datamodules.remarks import Remarks, some
from datamodules.settings import as_list


class Tables:
    """The tables under one root. `in_folders` are the samples that its folders give, if those could be classes."""

    def __init__(self, locator: Locator, in_folders: Sequence[FileRow], options: DataOptions, remarks: Remarks) -> None:
        self.locator = locator
        self.folder_class = {file_key(sample.path): sample.label for sample in in_folders}
        self.options = options
        self.remarks = remarks
        self.about_images: list[Roles] = []
        self.unrelated: list[Table] = []
        self.unread: dict[Path, str] = {}

    @property
    def has_classes(self) -> bool:
        return len(set(self.folder_class.values())) > 1

    @property
    def _folders_instead(self) -> str:
        return " If the folders are the classes, pass data.use_tables=false." * self.has_classes

    def read(self, path: Path, is_named: bool = False) -> None:
        try:
            if format_of(path) in (*MARKUP_SUFFIXES, *BINARY_SUFFIXES):
                raise ValueError(f"{path} is in a format that is not read. Save it as CSV, and name it with data.csv.")
            sheets = read_sheets(path, self.locator.knows)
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
        titles = [title for own in chosen if (title := table.title_for(own))] if chosen else sides_of(table)
        if len(titles) > 1:
            table, titles = with_row_for_each_file(table, titles, bool(chosen)), [FILE]
        title = titles[0] if titles and table.lines else find_path_column(table, self.locator, is_named and is_alone)
        if title and (is_named or not re.search("submission", sheet.path.stem, re.IGNORECASE)):
            self.about_images.append(assign_roles(table, title, self.locator, self.options))
        elif not title:
            self.unrelated.append(table)

    def check_overrides(self) -> None:
        tables = [roles.table for roles in self.about_images] or self.unrelated
        for role, choice in self.options.columns.choices():
            if tables and not any(table.title_for(choice) for table in tables):
                raise ValueError(
                    f"{tables[0]} has no column {choice!r}. Pass {tables[0].offer(role, tables[0].columns)}."
                )

    def _agrees_with_folders(self, roles: Roles, values: Sequence[object]) -> bool:
        pairs = {
            (self.folder_class[key], value)
            for files, value in zip(roles.files, values, strict=True)
            for key in map(file_key, files)
            if key in self.folder_class
        }
        return bool(pairs) and len(pairs) == len(dict(pairs)) == len({value for _, value in pairs})

    def _doubt_folders(self, roles: Roles) -> None:
        """Stops where either a column or the folders could be the classes."""
        table = roles.table
        free = [
            *(title for title in roles.others if title != ROW and any(table.columns[title])),
            *(roles.labels.titles if roles.labels else ()),
        ]
        candidates = [
            title
            for title in label_candidates(table, free)
            if not self._agrees_with_folders(roles, table.columns[title])
        ]
        if self.folder_class and not candidates:
            return
        if not free:
            raise ValueError(f"{table} lists images but no labels. Add a label column, or name another with data.csv.")
        instead = f" If the folders are the classes, pass data.columns.label={NO_COLUMN}." * self.has_classes
        offer = table.offer("label", candidates or free)
        raise ValueError(f"It is not clear which column of {table} holds the classes. Pass {offer}.{instead}")

    def _doubt_unrelated(self, table: Table, is_named: bool) -> None:
        classes = {spelling(name) for name in self.folder_class.values()}
        is_prose = format_of(table.sheet.path) in (".txt", ".json") and not any(
            has_image_suffix(cell) for cells in table.columns.values() for cell in cells
        )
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
        has_roles = any(names_path(t) or label_rank(t) is not None or group_rank(t) is not None for t in table.columns)
        fits_images = 0.5 <= len(table.lines) / max(len(self.locator.images), 1) <= 2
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

    def _without_overlap(self, labelled: list[Roles]) -> list[Roles]:
        """Tables may share the images out, but only one may speak for any image of a split."""
        images = {roles: {file_key(path) for files in roles.files for path in files} for roles in labelled}
        extracts = [
            a for a in labelled if any(images[a] <= images[b] and 2 * len(images[a]) < len(images[b]) for b in labelled)
        ]
        kept = [roles for roles in labelled if roles not in extracts]
        for position, first in enumerate(kept):
            for second in kept[position + 1 :]:
                shared = len(images[first] & images[second])
                is_one_split = (first.split_by_name or TRAIN) == (second.split_by_name or TRAIN)
                if shared and (is_one_split or 2 * shared > min(len(images[first]), len(images[second]))):
                    names = some(roles.table for roles in kept)
                    raise ValueError(f"Several tables label the same images: {names}. Choose one with data.csv=.")
        return kept

    def _is_list_of_labels(self, roles: Roles) -> bool:
        """Whether a guessed column outweighs the folders: a bare list is called labels, or the folders are numbers."""
        assert roles.labels
        table, title = roles.table, roles.labels.titles[0]
        is_bare = len(table.columns) == len(table.untitled) == 2 and "label" in table.sheet.path.stem.casefold()
        are_numbered = len({re.sub(r"\d+", "#", name) for name in self.folder_class.values()}) == 1
        is_called_so = is_bare or (are_numbered and hints_at_label(title))
        return is_called_so and not self._agrees_with_folders(roles, table.columns[title])

    def choose(self, is_named: bool) -> tuple[list[Roles], list[Roles]]:
        """The tables that give the labels, and those that only add columns or splits."""
        certainty = max((roles.labels.certainty for roles in self.about_images if roles.labels), default=None)
        labelled = [roles for roles in self.about_images if roles.labels and roles.labels.certainty == certainty]
        if certainty == Certainty.GUESSED and self.folder_class and not (self.options.names_findings or is_named):
            labelled = [roles for roles in labelled if self._is_list_of_labels(roles)]
        if not labelled and self.options.columns.label != NO_COLUMN:
            for table in self.unrelated:
                self._doubt_unrelated(table, is_named and not self.about_images)
            self._doubt_unread()
            for roles in sorted(self.about_images, key=lambda roles: -len(roles.table.columns)):
                self._doubt_folders(roles)
        if is_named and not labelled and self.about_images:
            self.about_images[0].require_files()
        labelled = self._without_overlap(labelled)
        for roles in labelled:
            self._remark_on_labels(roles)
        if idle := [*self.unread, *(table for table in self.unrelated if table.sheet.path.suffix != ".txt")]:
            self.remarks.note(f"Not used, as unreadable or not about these images: {some(idle)}.")
        return labelled, [replace(roles, labels=None) for roles in self.about_images if roles not in labelled]

    def _remark_on_labels(self, roles: Roles) -> None:
        labels = roles.labels
        if labels is None or self.options.columns.label is not None or self.options.names_findings:
            return
        if labels.certainty == Certainty.GUESSED:
            self.remarks.warn(f"The classes seem to be in {labels.titles[0]!r}. If not, pass data.columns.label=.")
            return
        values = [spelling(cell) for cell in roles.table.columns[labels.titles[0]]]
        if self.has_classes and len(labels.titles) == 1 and not self._agrees_with_folders(roles, values):
            self.remarks.note(
                f"The table's classes are not the folders. For those, pass data.columns.label={NO_COLUMN}."
            )
