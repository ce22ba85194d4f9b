"""A CSV of paths and labels as runs of format 1 read it."""

import csv
import io
import logging
import re
import unicodedata
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from datamodules.layouts.words import spelling
from datamodules.reading.sheets import read_text, split_records

log = logging.getLogger(__name__)

_COLUMNS = {  # each in order of preference
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagename"),
    "label": ("label", "class", "classname", "category", "diagnosis"),
    "split": ("split", "subset"),
    "group": ("group", "groupid", "patient", "patientid", "subject", "subjectid"),
}
_LINES_ABOVE_HEADER = 30
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


class Row(NamedTuple):
    line: int
    path: Path
    label: str
    split: str | None
    group: str | None


def _header(text: str) -> tuple[int, str, dict[str, int]] | None:
    """The header's line, the delimiter, and the position of each column."""
    for line, content in zip(range(1, _LINES_ABOVE_HEADER), io.StringIO(text, newline=None), strict=False):
        for delimiter in ",;\t|":
            cells = next(split_records(content[:10_000], delimiter), (0, []))[1]
            names = [re.sub(r"[\W_]", "", cell).casefold() for cell in cells]
            columns = {
                column: names.index(found[0])
                for column, spellings in _COLUMNS.items()
                if (found := [name for name in spellings if name in names])
            }
            if {"path", "label"} <= columns.keys():
                return line, delimiter, columns
    return None


def is_label_table(path: Path) -> bool:
    try:
        return path.suffix.casefold() in (".csv", ".tsv") and _header(read_text(path)) is not None
    except (ValueError, OSError):
        return False


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Locator:
    """Finds files by paths written on another system: other slashes, case, accents' encoding or top folders."""

    def __init__(self, bases: list[Path]) -> None:
        self.bases = bases
        self.listing = cache(self._list)

    @staticmethod
    def _list(folder: Path) -> dict[str, Path]:
        return {_fold(entry.name): entry for entry in folder.iterdir()} if folder.is_dir() else {}

    def _under(self, base: Path, parts: tuple[str, ...]) -> Path | None:
        for part in parts:
            found = base / part if (base / part).exists() else self.listing(base).get(_fold(part))
            if found is None:
                return None
            base = found
        return base

    def find(self, written: str) -> Path:
        for base in self.bases:
            if (base / written).is_file():
                return base / written
        foreign = PureWindowsPath(written)
        tails = [foreign.parts[start:] for start in range(1, len(foreign.parts))] if foreign.anchor else [foreign.parts]
        found = (self._under(base, tail) for tail in tails for base in self.bases)
        return next((path for path in found if path), self.bases[0] / foreign.as_posix())


def read_table(path: Path, root: Path) -> list[Row]:
    """Relative paths start at `root`, or else at the table's folder."""
    text = read_text(path)
    header = _header(text)
    if header is None:
        raise ValueError(f"{path} has no header with the columns `path` and `label`. Add one, and save it as CSV.")
    header_line, delimiter, columns = header
    below = "".join(io.StringIO(text, newline=None).readlines()[header_line - 1 :])
    locator, labels, rows = _Locator([root, path.parent]), dict[str, str](), list[Row]()
    line, merged = header_line, set[str]()
    try:
        records = split_records(below, delimiter)
        titles = next(records)[1]
        for offset, cells in records:
            line = header_line + offset - 1
            if not any(cells) or cells == titles or (cells[0].startswith("#") and not any(cells[1:])):
                continue
            if any(cells[len(titles) :]):
                raise ValueError(f"it has more cells than the header. Put quotes around a value with a {delimiter!r}.")
            value = {column: cells[index] if index < len(cells) else "" for column, index in columns.items()}
            for column in "path", "label":
                if not value[column] or value[column].casefold() in ("#n/a", "nan") or "\n" in value[column]:
                    raise ValueError(f"its {column} is missing or has an unclosed quote. Mend or delete the row.")
            label = labels.setdefault(spelling(value["label"]), unicodedata.normalize("NFC", value["label"]))
            if label != value["label"]:
                merged.add(f"{value['label']!r} as {label!r}")
            group = spelling(value.get("group", ""))
            file = locator.find(value["path"])
            rows.append(Row(line, file, label, value.get("split"), None if group in _MISSING else group))
    except (ValueError, OSError, csv.Error) as error:
        raise ValueError(f"{path}, line {line}: {error}") from None
    if merged:
        log.warning(f"{path.name} spells labels in more than one way; reading {', '.join(sorted(merged))}.")
    if not rows:
        raise ValueError(f"{path} has a header but no rows. List one image a row.")
    return rows
