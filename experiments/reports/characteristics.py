"""The patients' characteristics, from the columns of the user's table."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from datamodules.columns import REASON
from datamodules.discover.words import is_missing, words_of
from datamodules.labels import NumberLabels
from datamodules.manifest import Manifest
from datamodules.progress import printable
from datamodules.tables import sample_table, users_titles
from experiments.reports.page import Folded, Page, Table

SPLITS = {"train": "Training", "val": "Validation", "calibration": "Calibration", "test": "Test"}
_MOST_CATEGORIES = 10
_MOST_PARTS = 10
_MOST_COLUMNS = 25
_IDS = {"id", "uid", "index", "unnamed", "accession", "mrn"}


def _share(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.0%})" if total else ""


def _quartiles(numbers: pd.Series) -> str:
    texts = (
        np.format_float_positional(value, 3, fractional=abs(value) >= 1000, trim="-")
        for value in numbers.quantile([0.5, 0.25, 0.75])
    )
    return "{} ({} to {})".format(*texts) if numbers.notna().any() else ""


def _lines(title: str, cells: pd.Series, parts: Sequence[pd.Index]) -> list[list[str]]:
    """Returns the lines that describe one column. Ids and free text get none."""
    values = cells.mask(cells.map(is_missing))
    numbers = pd.to_numeric(values, errors="coerce")
    name, lines = printable(title), []
    if _IDS & set(words_of(title)) or not values.count():
        return []
    if values.nunique() <= min(_MOST_CATEGORIES, values.count() / 2):
        for value in sorted(values.dropna().unique()):
            shares = (_share(int((values[part] == value).sum()), values[part].count()) for part in parts)
            lines.append([f"{name}: {printable(value)}", *shares])
    elif 2 * numbers.count() > values.count():
        lines.append([f"{name}, median (quartiles)", *(_quartiles(numbers[part]) for part in parts)])
        if (is_text := values.notna() & numbers.isna()).any():
            lines.append([f"{name}: not one number", *(_share(int(is_text[part].sum()), len(part)) for part in parts)])
    missing = [f"{name}: missing", *(_share(int(values[part].isna().sum()), len(part)) for part in parts)]
    return [*lines, missing] if lines and values.isna().any() else lines


def _table(key: str, title: str, unit: str, rows: pd.DataFrame, parts: Mapping[str, pd.Series]) -> Table:
    chosen = [rows[is_member] for is_member in parts.values()]
    patients = [part.index[(part["group"] == "") | ~part["group"].duplicated()] for part in chosen]
    lines = [[unit.capitalize(), *(f"{len(part):,}" for part in chosen)]]
    caption = "No patient ids were found, so each row of the data counts once."
    if (rows["group"] != "").any():
        lines.insert(0, ["Patients", *(f"{len(part):,}" for part in patients)])
        caption = "A patient counts once in a column, with the values of their first row."
    titles = [column for column in users_titles(rows) if column != REASON]
    described = list(filter(None, (_lines(column, rows[column], patients) for column in titles)))
    lines += [line for of_column in described[:_MOST_COLUMNS] for line in of_column]
    caption += (
        " A category's share is of the known values, and a column with missing values has a row for them."
        if described
        else " Add columns such as age and sex to the table of labels, and they appear here."
    )
    shown = f"These are the first {_MOST_COLUMNS} columns." * (len(described) > _MOST_COLUMNS)
    return Table(key, ["", *map(printable, parts)], lines, private=True, title=title, notes=[caption, shown])


def add_characteristics(
    page: Page, manifest: Manifest, classes: Sequence[str], splits: Mapping[str, np.ndarray]
) -> None:
    """`splits` says of each row of the set whether it is in that part."""
    rows = sample_table(manifest)
    parts = {title: pd.Series(is_member[rows.index], rows.index) for title, is_member in splits.items()}
    is_used = pd.concat(parts, axis=1).any(axis=1)
    members = {name: pd.Series(manifest.labels.members(name)[rows.index], rows.index) for name in classes}
    by_class = {name: is_member & is_used for name, is_member in list(members.items())[:_MOST_PARTS]}
    kind = manifest.labels.noun
    tables = [_table("patients", f"Patients by {kind}", manifest.unit, rows, {"All of them": is_used} | by_class)]
    of_number = f" of {printable(manifest.labels.title)}" if isinstance(manifest.labels, NumberLabels) else ""
    tables[0].caption = f"The columns are by {kind}{of_number}."
    tables[0].caption += f" These are the first {_MOST_PARTS} of {len(classes)}." * (len(classes) > _MOST_PARTS)
    if len(parts := {title: is_member for title, is_member in parts.items() if is_member.any()}) > 1:
        tables.append(
            _table(
                "patients_by_split", "Patients by split", manifest.unit, rows, dict(list(parts.items())[:_MOST_PARTS])
            )
        )
        counts = [
            [
                f"{kind.capitalize()}: {printable(name)}",
                *(
                    _share(int((is_member & part).sum()), int(part.sum()))
                    for part in list(parts.values())[:_MOST_PARTS]
                ),
            ]
            for name, is_member in by_class.items()
        ]
        tables[1].rows = [*tables[1].rows, *counts]
    page.add("The patients", tables[0], *(Folded(table.title, [table]) for table in tables[1:]))
