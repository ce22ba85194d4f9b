"""Scores for each value, or range of values, of a column such as the site or the age."""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from capsnets.evaluation.keys import interval_keys
from capsnets.evaluation.review import REVIEWED
from capsnets.evaluation.scores import score
from capsnets.predictions import Predictions, title_in_predictions

MISSING = "(missing)"
LEAST_PATIENTS = 10  # for a subgroup to have any score
LEAST_OF_CLASS = 5  # for a score that rests on the patients of one class
_MOST_VALUES = 10  # a column with more numbers is cut into ranges
_OF_ALL_CLASSES = "balanced_accuracy", "macro_f1", "macro_auroc", "macro_aupr", "quadratic_kappa"
_OF_REVIEWS = [f"balanced_accuracy_after_review_{percent}" for percent in REVIEWED]
_WORST_CLASS = [f"conformal/{kind}worst_class_coverage" for kind in ("", "marginal/", "per_class/")]


def subgroup_column(columns: Sequence[str], name: object) -> str:
    """Returns the column that the user means, whatever its case."""
    spellings = {column.casefold(): column for column in columns} | {column: column for column in columns}
    for spelling in title_in_predictions(str(name)), str(name), str(name).casefold():
        if spelling in spellings:
            return spellings[spelling]
    shown = [column for column in columns if title_in_predictions(column) == column]
    raise ValueError(f"There is no column {name!r} to score by. Choose from {', '.join(shown)}.")


def _edges(numbers: pd.Series) -> list[float]:
    """Returns round numbers near the quartiles, or near the median where quarters would be small."""
    parts = int(np.clip(len(numbers) // (2 * LEAST_PATIENTS), 2, 4))
    spread = np.ptp(numbers.quantile([0.25, 0.75])) or numbers.std()
    power = 10.0 ** math.floor(math.log10(spread / 4))
    step = max(size * power for size in (1, 2, 5) if size * power <= spread / 2)
    edges = {float(f"{step * round(edge / step):.12g}") for edge in numbers.quantile(np.arange(1, parts) / parts)}
    # Where most patients have the least value, such as zero, the first range holds that value alone.
    return sorted(edge for edge in edges if edge > numbers.min()) or [numbers[numbers > numbers.min()].min()]


def _subgroups(column: pd.Series, units: np.ndarray) -> pd.Categorical:
    """Returns each row's subgroup. Text among numbers, such as `90+`, is a subgroup of its own."""
    texts = column.astype(object).where(column.notna(), "").astype(str).replace("", MISSING)
    numbers = pd.to_numeric(texts, errors="coerce").replace([-np.inf, np.inf], np.nan)
    if numbers.nunique() <= _MOST_VALUES:
        return pd.Categorical(texts)
    edges = _edges(pd.DataFrame({"unit": units, "number": numbers}).dropna().drop_duplicates()["number"])
    between = [f"{low:.12g} to under {high:.12g}" for low, high in itertools.pairwise(edges)]
    names = [f"under {edges[0]:.12g}", *between, f"{edges[-1]:.12g} and over"]
    ranges = np.array(names)[np.searchsorted(edges, numbers, "right")]
    return pd.Categorical(
        texts.where(numbers.isna(), ranges), list(dict.fromkeys([*names, *sorted(texts[numbers.isna()])]))
    )


def _unsupported(members: Predictions, labelled: Collection[str]) -> set[str]:
    """Returns the scores that rest on too few of a subgroup's patients. Means are over the `labelled` classes."""
    found: set[str] = set()
    for name, rows in members.contrasts.items():
        true, called = rows["is_true"], rows["is_called"]
        sides = {"sensitivity": true, "specificity": ~true, "ppv": called, "npv": ~called}
        rare = {key for key, side in sides.items() if rows["unit"][side].nunique() < LEAST_OF_CLASS}
        if rare & {"sensitivity", "specificity"}:
            rare |= {"auroc", "aupr"}
            found |= {*_OF_ALL_CLASSES, *_OF_REVIEWS, *_WORST_CLASS} if name in labelled else set()
        found |= {f"{key}/{name}" for key in rare}
    return found


def score_subgroups(
    predictions: pd.DataFrame | Predictions, by: str | Sequence[str], order: Sequence[object] | None = None
) -> pd.DataFrame:
    """Score each subgroup of one model's predictions.

    Args:
        predictions: A table as for `score`.
        by: The columns whose values are the subgroups. More than ten different numbers are cut into up to four ranges.
        order: The classes from the lowest grade to the highest, for the quadratic kappa.

    Returns:
        A row for each subgroup: `column`, `value`, its size in `images` and `groups`, and its scores with their
        intervals. All scores are NaN for fewer than 10 patients, and so is a score that needs a class of fewer than 5.
    """
    scorable = Predictions.of(predictions).scorable
    table, units = scorable.table, scorable.units
    labelled = scorable.target.scored_names(scorable.questions)
    rows = []
    for name in [by] if isinstance(by, str) else by:
        values = _subgroups(table[subgroup_column(list(table.columns), name)], units)
        for value, subgroup in table.groupby(values, observed=True):
            members = scorable.with_table(subgroup)
            scores = {key.removeprefix("test/"): number for key, number in score(members, order=order).items()}
            unsupported = {
                key for kind in _unsupported(members, labelled) for key in (kind, *interval_keys(scores, kind))
            }
            if scores["groups"] < LEAST_PATIENTS:
                unsupported = scores.keys() - {"images", "groups"}
            rows.append(
                {"column": name, "value": value} | scores | dict.fromkeys(unsupported & scores.keys(), math.nan)
            )
    return pd.DataFrame(rows)
