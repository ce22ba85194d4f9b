"""A CSV of paths and labels, as spreadsheets save it."""

import codecs
import csv
import io
import logging
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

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


def _text(path: Path) -> str:
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif raw[:200].count(0) > len(raw[:200]) // 4:
        encodings = ["utf-16-le" if raw[1:200:2].count(0) > raw[:200:2].count(0) else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252", "mac-roman"]
    for encoding in encodings:
        try:
            return raw.decode(encoding).rstrip("\x1a\0")
        except UnicodeError:
            continue
    raise ValueError(f"{path} is not text in a known encoding. Save it as CSV UTF-8.")


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip().strip("\ufeff\u200b\0") for cell in cells]


def _header(text: str) -> tuple[int, str, dict[str, int]] | None:
    """The header's line, the delimiter, and the position of each column."""
    for line, content in zip(range(1, _LINES_ABOVE_HEADER), io.StringIO(text, newline=None), strict=False):
        for delimiter in ",;\t|":
            cells = next(_records(content[:10_000], delimiter), (0, []))[1]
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
        return path.suffix.casefold() in (".csv", ".tsv") and _header(_text(path)) is not None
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


def _spelling(value: str) -> str:
    """One key for values that differ only in case, spacing, width, a last full stop or a number's format."""
    key = " ".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")
    if re.fullmatch(r"-?[0-9]+([.,]0+|[.,][0-9]+e\+[0-9]{1,2})", key):
        return f"{Decimal(key.replace(',', '.')).normalize():f}"
    return key


def read_table(path: Path, root: Path) -> list[Row]:
    """Relative paths start at `root`, or else at the table's folder."""
    text = _text(path)
    header = _header(text)
    if header is None:
        raise ValueError(f"{path} has no header with the columns `path` and `label`. Add one, and save it as CSV.")
    header_line, delimiter, columns = header
    below = "".join(io.StringIO(text, newline=None).readlines()[header_line - 1 :])
    locator, labels, rows = _Locator([root, path.parent]), dict[str, str](), list[Row]()
    line, merged = header_line, set[str]()
    try:
        records = _records(below, delimiter)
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
            label = labels.setdefault(_spelling(value["label"]), unicodedata.normalize("NFC", value["label"]))
            if label != value["label"]:
                merged.add(f"{value['label']!r} as {label!r}")
            group = _spelling(value.get("group", ""))
            file = locator.find(value["path"])
            rows.append(Row(line, file, label, value.get("split"), None if group in _MISSING else group))
    except (ValueError, OSError, csv.Error) as error:
        raise ValueError(f"{path}, line {line}: {error}") from None
    if merged:
        log.warning(f"{path.name} spells labels in more than one way; reading {', '.join(sorted(merged))}.")
    if not rows:
        raise ValueError(f"{path} has a header but no rows. List one image a row.")
    return rows
