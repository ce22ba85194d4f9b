"""A CSV with a row for each run, which outlives the runs' folders."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from experiments.files import write_csv
from experiments.reporting.runs import Result, spell_out
from experiments.settings import identity

_RUN_METRICS = "params", "images_seen", "train_seconds", "test/accuracy"
_PER_CLASS = "/recall/", "/sensitivity/", "/specificity/"
_KEY = "experiment", "settings", "images"
_LAST = "commit", "hardware", "settings", "images"

Row = dict[str, object]


def _variant(run: Result) -> str:
    """The recipe is set against the model's own, since rows that were reported apart come to stand side by side."""
    marks = {key: value for key, value in run.marks.items() if not key.startswith("recipe.")}
    subset = run.config["data"]["train_size"]
    return spell_out(marks | run.departures_in("recipe") | ({"data.train_size": str(subset)} if subset else {}))


def _row(run: Result) -> Row:
    config = run.config
    row = {"experiment": config["name"], "model": run.model, "data": run.data_name, "seed": config["seed"]}
    row |= {key.replace("/", "_"): run.metrics[key] for key in _RUN_METRICS}
    row["variant"] = _variant(run)
    others = sorted(key for key in run.metrics if not any(part in key for part in _PER_CLASS))
    row |= {key.replace("/", "_"): run.metrics[key] for key in others}
    origin = run.record.get("commit"), run.record.get("hardware"), identity(config), run.record["data"]
    return row | dict(zip(_LAST, origin, strict=True))


def read_ledger(path: Path) -> list[Row]:
    """Refuses any other file, since it is about to be rewritten."""
    if not path.exists():
        return []
    try:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.DictReader(io.StringIO(text, newline=""))
        rows: list[Row] = list(reader)
        if not text or (set(_KEY) <= set(reader.fieldnames or ()) and not any(None in row for row in rows)):
            return rows
    except (UnicodeError, csv.Error, IsADirectoryError):
        pass
    raise ValueError(
        f"{path} is not a runs.csv as task=report writes it, in UTF-8 with commas. Name such a file, or a new one."
    )


def write_ledger(path: Path, runs: Sequence[Result], earlier: Sequence[Row] = ()) -> None:
    """A run replaces the earlier row of its experiment that had the same settings, seed and images."""
    new = [_row(run) for run in runs]

    def key(row: Row) -> tuple[str, ...]:
        return tuple(str(row[name] or "") for name in _KEY)

    replaced = set(map(key, new))
    rows = [*(row for row in earlier if key(row) not in replaced), *new]
    columns = dict.fromkeys(name for row in rows for name in row if name not in _LAST)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_csv(path, rows, [*columns, *_LAST])
