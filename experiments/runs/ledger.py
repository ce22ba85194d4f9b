"""A CSV with a row for each run, which outlives the runs' folders."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from filelock import FileLock

from capsnets.formats.tables import read_table, write_table
from experiments.config.identity import identity
from experiments.runs.records import read_config
from experiments.runs.results import Result, spell_out

_RUN_METRICS = "params", "images_seen", "train_seconds", "test/accuracy"
_PER_CLASS = tuple(
    f"/{name}/"
    for name in ("recall", "sensitivity", "specificity", "ppv", "npv", "calibration_slope", "calibration_intercept")
)
_DETAILS = "test/auroc/", "test/aupr/", "group/auroc/", "group/aupr/", "by/", "unseen/"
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
    row |= {key.replace("/", "_"): run.metrics.get(key) for key in _RUN_METRICS}
    row["variant"] = _variant(run)
    others = [key for key in run.metrics if not key.startswith(_DETAILS) and not any(p in key for p in _PER_CLASS)]
    row |= {key.replace("/", "_"): run.metrics[key] for key in sorted(others)}
    settings = run.record["settings"] if config.get("started_in") else identity(read_config(run.folder))
    origin = run.record.get("commit"), run.record.get("hardware"), settings, run.record["data"]
    return row | dict(zip(_LAST, origin, strict=True))


def read_ledger(path: Path) -> list[Row]:
    """Refuses any other file, since it is about to be rewritten."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return []
    try:
        table = read_table(path)
        if set(_KEY) <= set(table.columns) and isinstance(table.index, pd.RangeIndex):
            return list(table.to_dict("records"))
    except (ValueError, IsADirectoryError):
        pass
    raise ValueError(
        f"{path} is not a runs.csv as task=report writes it, in UTF-8 with commas. Name such a file, or a new one."
    )


def write_ledger(path: Path, runs: Sequence[Result], earlier: Sequence[Row] = ()) -> None:
    """A run replaces the earlier row of its experiment that had the same settings, seed and images."""
    new = [_row(run) for run in runs]

    def key(row: Row) -> tuple[str, ...]:
        return tuple("" if row[name] is None else str(row[name]) for name in _KEY)

    replaced = set(map(key, new))
    table = pd.DataFrame([*(row for row in earlier if key(row) not in replaced), *new], dtype=object)
    write_table(path, table[[*table.columns.drop(list(_LAST)), *_LAST]])


def add_to_ledger(path: Path, runs: Sequence[Result]) -> None:
    """Other reports may be adding to the same file."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        write_ledger(path, runs, read_ledger(path))
