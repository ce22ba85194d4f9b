"""A text table, JSON records or a workbook as rows of cells, however a spreadsheet saved it."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

TEXT_SUFFIXES = ".csv", ".tsv", ".txt", ".lst"
JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xls", ".ods"
_MOST_BYTES = 2**30  # of a compressed table, unpacked
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_DELIMITERS = ["\t", ";", ",", "|"]
_TRIAL_ROWS, _TRIAL_LETTERS = 100, 50_000
_MOST_WORDS = 12  # in a file's name
_FENCE = re.compile(r"^```\w*[ \t]*(?=\r?$)", re.MULTILINE)  # A table that is copied from Markdown keeps these.
_GUARDED_FORMULA = re.compile(r"'+(\s*[=+\-@]|[\t\r])")


class Record(NamedTuple):
    line: int
    cells: list[str]


class Sheet(NamedTuple):
    path: Path
    records: list[Record]  # without the blank ones
    tab: str = ""  # in a workbook of several sheets

    def __str__(self) -> str:
        return f"{self.path} (sheet {self.tab})" if self.tab else str(self.path)


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(max(archive.infolist(), key=lambda member: member.file_size))


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


def format_of(path: Path) -> str:
    """The suffix, in lower case and before that of any compression: `.csv` for `labels.CSV.gz`."""
    suffix = path.suffix.casefold()
    return Path(path.stem).suffix.casefold() if suffix in _OPENERS else suffix


def _content(path: Path) -> bytes:
    if path.suffix.casefold() not in _OPENERS:
        return path.read_bytes()
    try:
        with _OPENERS[path.suffix.casefold()](path) as file:
            content: bytes = file.read(_MOST_BYTES + 1)
    except (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        raise ValueError(f"{path} is damaged or cut short. Copy it again, or unpack it.") from None
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{path} unpacks to more than {_MOST_BYTES:,} bytes. Keep only the columns that you need.")
    return content


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    # A table is no prose, so no reading is too chaotic.
    text = from_bytes(_content(path), cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False).best()
    if text is None:
        raise ValueError(f"{path} is not text in a known encoding. Save it as CSV UTF-8.")
    return str(text).rstrip("\x1a\0")


def _clean(cell: str) -> str:
    cell = cell.replace("\0", "").strip().strip("\ufeff\u200b")
    return cell[1:].strip() if cell[:1] == "'" and _GUARDED_FORMULA.match(cell) else cell


def split_records(text: str, delimiter: str) -> Iterator[Record]:
    lines = io.StringIO(text, newline="")
    trimmed = (line.strip().replace("\t", " ") for line in lines)
    reader = csv.reader(trimmed if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield Record(reader.line_num, [_clean(cell) for cell in cells])


def _words(text: str, is_name: Callable[[str], object]) -> Iterator[Record]:
    """A list with spaces between its cells. A file's name may have spaces too, as in `my scan.png 1`."""
    for line, cells in split_records(text, " "):
        stops = range(min(len(cells), _MOST_WORDS), 1, -1)
        stop = next((stop for stop in stops if is_name(" ".join(cells[:stop]))), 1)
        yield Record(line, [" ".join(cells[:stop]), *cells[stop:]])


def _text_records(text: str, is_name: Callable[[str], object]) -> Iterator[Record]:
    from clevercsv import Detector

    text = _FENCE.sub("", text)
    sample = "".join(itertools.islice(io.StringIO(text[:_TRIAL_LETTERS], newline=""), _TRIAL_ROWS))
    dialect = Detector().detect(sample.replace("\0", ""), delimiters=_DELIMITERS)
    return split_records(text, dialect.delimiter) if dialect and dialect.delimiter else _words(text, is_name)


def _as_typed(value: object) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else _clean(str(value))


def _cells(value: object, title: str = "") -> dict[str, str]:
    """A record's values by their titles. A list of labels becomes `a|b`."""
    if isinstance(value, dict):
        nested = (_cells(inner, f"{title}.{key}" if title else key) for key, inner in value.items())
        return {key: cell for cells in nested for key, cell in cells.items()}
    if not isinstance(value, list):
        return {title: "" if value is None else _as_typed(value)}
    if not value:
        return {title: "[]"}
    items = [_cells(item, title) for item in value]
    return {key: "|".join(filter(None, (item.get(key) for item in items))) for item in items for key in item}


def _pairs(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads `{"a.png": "cat"}` and `{"cat": ["a.png", "b.png"]}`. Anything more deeply nested gives no rows."""
    lists = {key: (value or ["[]"]) if isinstance(value, list) else [value] for key, value in content.items()}
    pairs = [{"key": key, "value": item} for key, items in lists.items() for item in items]
    is_even = len({isinstance(value, list) for value in content.values()}) == 1
    return pairs if is_even and not any(isinstance(pair["value"], dict | list) for pair in pairs) else []


def _json_records(path: Path) -> list[Record]:
    text = read_text(path).strip("\ufeff")
    rows: list[tuple[int, Any]] = []
    try:
        if not text.lstrip().startswith("[") and format_of(path) != ".json":
            lines = enumerate(io.StringIO(text, newline=None), 1)
            rows.extend((line, json.loads(written)) for line, written in lines if written.strip())
        elif isinstance(content := json.loads(text), list):
            rows = list(enumerate(content, 1))
        elif isinstance(content, dict):
            rows = list(enumerate(_pairs(content), 1))
    except (ValueError, RecursionError):
        raise ValueError(
            f"{path}, line {rows[-1][0] + 1 if rows else 1} or later: this is not JSON. Mend it."
        ) from None
    if not rows or not all(isinstance(row, dict) for _, row in rows):
        raise ValueError(f"{path} is not a list with a record for each image. Save its labels as CSV.")
    records = [(line, _cells(row)) for line, row in rows]
    titles = list(dict.fromkeys(title for _, cells in records for title in cells))
    return [Record(0, titles), *(Record(line, [cells.get(title, "") for title in titles]) for line, cells in records)]


def _workbook(path: Path) -> dict[str, list[Record]]:
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(_content(path)))
        for name in book.sheet_names:
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            sheets[name] = [Record(line, [_as_typed(value) for value in row]) for line, row in enumerate(rows, 1)]
    except CalamineError:
        raise ValueError(f"{path} is damaged or has a password. Save it again, or as CSV.") from None
    return sheets


def read_sheets(path: Path, is_name: Callable[[str], object] = lambda cell: False) -> list[Sheet]:
    """`is_name` knows the images' names, so that one with spaces stays whole in a list that has no other delimiter."""
    if format_of(path) in WORKBOOK_SUFFIXES:
        tabs = _workbook(path)
    elif format_of(path) in JSON_SUFFIXES:
        tabs = {"": _json_records(path)}
    else:
        text = read_text(path)
        records: list[Record] = []
        try:
            records.extend(_text_records(text, is_name))
        except csv.Error:
            line = records[-1].line + 1 if records else 1
            raise ValueError(f"{path}, line {line}: a quote is never closed. Mend the row.") from None
        tabs = {"": records}
    filled = {tab: kept for tab, rows in tabs.items() if (kept := [row for row in rows if any(row.cells)])}
    return [Sheet(path, records, tab if len(filled) > 1 else "") for tab, records in filled.items()]
