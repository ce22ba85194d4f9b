"""The Bayesian bootstrap of a predictions table: each resample gives each patient a random weight."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from capsnets.evaluation.metrics import FindingsScorer, Replicates, Scorer
from capsnets.predictions.table import (
    classes_of,
    has_findings,
    independent_units,
    labels_of,
    probabilities_of,
    question_tables,
    set_members,
)

RESAMPLES = 1000
LEAST_CASES = 5  # patients with a finding, and patients without, for it to be scored
_WEIGHTS_AT_ONCE = 4_000_000


def scored_findings(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The `question_tables` of the findings that enough patients have, and enough lack."""
    units = independent_units(table)

    def is_scored(own: pd.DataFrame) -> bool:
        return all(len(np.unique(units[own.index[labels_of(own) == mark]])) >= LEAST_CASES for mark in (0, 1))

    return {name: own for name, own in question_tables(table).items() if is_scored(own)}


def scorer_of(table: pd.DataFrame, ranks: Sequence[int] | None = None, ranked: np.ndarray | None = None) -> Scorer:
    means = {"referred": table["refer"].to_numpy(float)} if "refer" in table else {}
    if has_findings(table):
        names, parts = classes_of(table), {}
        for name, own in scored_findings(table).items():
            order = None if ranked is None else ranked[own.index, names.index(name), None] * [-1, 1]
            parts[name] = own.index.to_numpy(), scorer_of(own, ranked=order)
        return FindingsScorer(names, parts, len(table), means)
    true = labels_of(table)
    if "prediction_set" in table:
        means["coverage"] = set_members(table, "prediction_set")[np.arange(len(true)), true]
    predicted = labels_of(table, "prediction")
    return Scorer(probabilities_of(table), true, classes_of(table), predicted, ranks, means, ranked)


def reweighted(scorer: Scorer, weights: Callable[[np.ndarray], np.ndarray], count: int) -> Replicates:
    """The scores under `count` weightings. `weights` makes [rows, some] from the numbers of some, to bound memory."""
    at_once = max(1, _WEIGHTS_AT_ONCE // scorer.rows)
    parts = [scorer(weights(some)) for some in np.split(np.arange(count), range(at_once, count, at_once))]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def resample(scorer: Scorer, units: np.ndarray, seed: int = 0) -> Replicates:
    """No weight is zero, so a rare class is in every resample."""
    draw = np.random.default_rng(seed).standard_exponential
    return reweighted(scorer, lambda some: draw((units.max() + 1, len(some)), np.float32)[units], RESAMPLES)
