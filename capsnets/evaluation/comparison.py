"""Paired differences between models that were tested on the same images."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from capsnets.checks import require_choice
from capsnets.evaluation.bootstrap import resample, scorer_of
from capsnets.evaluation.intervals import critical_value, standard_error
from capsnets.evaluation.scores import grade_ranks
from capsnets.evaluation.table import classes_of, independent_units, scorable

COMPARED = "accuracy", "balanced_accuracy", "macro_auroc", "nll"


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's correction, which keeps the chance of any false finding among the tests below the level."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def _aligned(predictions: pd.DataFrame) -> dict[str, pd.DataFrame]:
    if not {"model", "path"} <= set(predictions.columns) or predictions["model"].nunique() < 2:
        raise ValueError("A comparison needs the rows of two or more models, with the columns model and path.")
    keys = [name for name in ("repeat", "path") if name in predictions]
    models = scorable(predictions).groupby("model", sort=False)
    tables = {str(name): rows.sort_values(keys, kind="stable", ignore_index=True) for name, rows in models}
    first, *others = tables
    for name in others:
        if not tables[name][[*keys, "label"]].equals(tables[first][[*keys, "label"]]):
            raise ValueError(f"{name} and {first} were not tested on the same images, so they cannot be paired.")
    return tables


def _test(difference: float, replicates: np.ndarray, units: int) -> dict[str, float]:
    error = standard_error(replicates, units) if units > 1 else math.nan
    margin = critical_value(units) * error
    statistic = abs(difference) / max(error, 1e-12) if abs(difference) > 1e-9 else 0 * error
    p_value = float(2 * stats.t.sf(statistic, units - 1))
    return {"difference": difference, "low": difference - margin, "high": difference + margin, "p": p_value}


def compare_models(
    predictions: pd.DataFrame, scores: Sequence[str] = COMPARED, order: Sequence[object] | None = None
) -> pd.DataFrame:
    """A row for each score and pair of models: `first` less `second`, its 95% interval, `p` and `p_corrected`.

    Both models meet the same resamples of the patients. Holm's correction is over the pairs, for each score.

    Args:
        predictions: The rows of two or more models on the same images, with the columns `model` and `path`.
        scores: The names of the scores to compare, such as `accuracy` or `sensitivity/<class>`.
        order: The classes from the lowest grade to the highest, for the quadratic kappa.

    Returns:
        The columns `score`, `first`, `second`, `difference`, `low`, `high`, `p` and `p_corrected`.
    """
    tables = _aligned(predictions)
    units = independent_units(next(iter(tables.values())))
    ranks = grade_ranks(classes_of(predictions), order)
    scorers = {name: scorer_of(table, ranks) for name, table in tables.items()}
    values = {name: scorer.scores() for name, scorer in scorers.items()}
    for score in scores:
        require_choice("A score to compare", score, list(next(iter(values.values()))))
    replicates = {name: resample(scorer, units) for name, scorer in scorers.items()}
    rows = []
    for score, (first, second) in itertools.product(scores, itertools.combinations(tables, 2)):
        difference = values[first][score] - values[second][score]
        test = _test(difference, replicates[first][score] - replicates[second][score], int(units.max()) + 1)
        rows.append({"score": score, "first": first, "second": second} | test)
    table = pd.DataFrame(rows)
    return table.assign(p_corrected=table.groupby("score")["p"].transform(lambda p: holm(p.to_numpy())))
