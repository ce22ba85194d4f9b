"""Writing results so that a crash leaves whole files, and users' text stays text."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from capsnets.checkpoint import write_atomically


def write_text(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so a value that could not be measured is null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in content.items()}
    write_text(path, json.dumps(finite, indent=2) + "\n")


def csv_cell(value: object) -> object:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) and not re.fullmatch(r"[+-][\d.]*", value):
        return f"'{value}"
    return value


def write_csv(path: Path, rows: Iterable[Mapping[str, object]], first_columns: Sequence[str] = ()) -> None:
    rows = list(rows)
    columns = list(dict.fromkeys([*first_columns, *(key for row in rows for key in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(csv_cell, columns))
    writer.writerows([csv_cell(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())
