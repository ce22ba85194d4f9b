"""The label maps that a table's column names, where their file names do not tie them to their scans."""

from collections.abc import Sequence
from pathlib import Path

from datamodules.discover.label_maps import LABEL_LOOKS, Look, see
from datamodules.discover.listing import FileRow, file_key
from datamodules.discover.locator import Locator
from datamodules.discover.table import Table
from datamodules.discover.words import words_of
from datamodules.read.files import has_image_suffix

_WORDS = {"mask", "masks", "seg", "segmentation"}
_FILES_SEEN = 5


def masks_in_columns(table: Table, titles: Sequence[str], locator: Locator) -> list[list[Path]]:
    """Returns each row's label maps. A title only suggests them, and their values decide."""
    masks: list[list[Path]] = [[] for _ in table.lines]
    for title in (title for title in titles if _WORDS & set(words_of(title))):
        cells = {row: cell for row, cell in enumerate(table.columns[title]) if has_image_suffix(cell)}
        found = {row: locator.find_any(cell, table.sheet.path.parent) for row, cell in cells.items()}
        files = {row: paths[0] for row, paths in found.items() if len(paths) == 1}
        if all(see(path).look in (Look.BLANK, *LABEL_LOOKS) for path in list(files.values())[:_FILES_SEEN]):
            for row, path in files.items():
                masks[row].append(path)
    return masks


def without_masks(rows: Sequence[FileRow]) -> list[FileRow]:
    masks = {file_key(mask) for row in rows for mask in row.masks}
    return [row for row in rows if file_key(row.path) not in masks] if masks else list(rows)
