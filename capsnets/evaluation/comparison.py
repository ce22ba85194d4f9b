"""Paired differences between models that were tested on the same images.

The test swaps the two models' answers within patients. Each patient has a part in the difference, and a swap changes
the sign of that part, so the distribution over all swaps can be computed exactly.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from capsnets.checks import require_choice
from capsnets.evaluation.bootstrap import RESAMPLES, reweighted, scorer_for
from capsnets.evaluation.intervals import ALPHA, percentiles
from capsnets.predictions import Predictions
from capsnets.questions.scorer import Replicates, Scorer
from capsnets.questions.scores import effective_patients

# For speed, the patients of a large table are dealt into blocks, which are swapped whole. That costs almost no power.
_LEAST_BLOCKS = 100
_BLOCKS_TIMES_ROWS = 1_000_000
_STEPS = 840  # of the largest part. All numbers up to 8 divide it, so equal sums of small counts stay equal


def holm(p_values: np.ndarray) -> np.ndarray:
    """Applies Holm's correction, which keeps the chance of any false finding among the tests below the level."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def _aligned(predictions: Predictions) -> dict[str, Predictions]:
    table = predictions.table
    if not {"model", "path"} <= set(table.columns) or table["model"].nunique() < 2:
        raise ValueError("A comparison needs the rows of two or more models, with the columns model and path.")
    keys = [title for title in ("repeat", "path") if title in table]
    models = predictions.scorable.table.groupby("model", sort=False)
    tables = {str(name): rows.sort_values(keys, kind="stable", ignore_index=True) for name, rows in models}
    first, *others = tables
    keys += [title for title in predictions.target.label_columns if title in table]
    for name in others:
        if not tables[name][keys].equals(tables[first][keys]):
            raise ValueError(f"{name} and {first} were not tested on the same images, so they cannot be paired.")
    return {name: predictions.with_table(rows) for name, rows in tables.items()}


def _blocks(units: np.ndarray, comes_last: np.ndarray | None = None) -> np.ndarray:
    """Returns each row's block. Patients are dealt in a random order, but those with `comes_last` after the others."""
    keys = np.random.default_rng(0).random(units.max() + 1) + (0 if comes_last is None else comes_last)
    return (keys.argsort().argsort() % max(_LEAST_BLOCKS, _BLOCKS_TIMES_ROWS // len(units)))[units]


def _effects(scorer: Scorer, blocks: np.ndarray, change: np.ndarray | float) -> Replicates:
    """Returns the scores when the weights of one block's rows change, for each block."""
    change = np.reshape(change, (-1, 1))
    return reweighted(scorer, lambda some: 1 + change * (blocks[:, None] == some), blocks.max() + 1)


def _ranked(predictions: Predictions) -> np.ndarray:
    return stats.rankdata(predictions.probabilities, axis=0) / len(predictions)


def _differ(first: Predictions, second: Predictions) -> np.ndarray:
    return np.asarray((first.decisions != second.decisions).any(1))


def _parts(first: Predictions, second: Predictions, units: np.ndarray, ranks: Sequence[int] | None) -> Replicates:
    """Returns what each block adds to the difference: the score with its first model's rows against its second's."""
    # Ranks, since an AUROC does not depend on the scale of a model's probabilities.
    both = first.with_table(pd.concat([first.table, second.table]))
    pooled = scorer_for(both, ranks, np.concatenate([_ranked(first), _ranked(second)]))
    agrees = np.bincount(units, _differ(first, second)) == 0
    blocks = np.tile(_blocks(units, agrees), 2)  # the few who disagree have a block each
    kept, swapped = (_effects(pooled, blocks, np.repeat([sign, -sign], len(units))) for sign in (1.0, -1.0))
    return {name: np.nan_to_num(kept[name] - swapped[name]) for name in kept}


def _p_value(difference: float, parts: np.ndarray) -> float:
    """Returns the share of all swaps whose difference is at least as large, either way."""
    if abs(difference) < 1e-9 or difference * parts.sum() <= 0:
        return 1.0
    steps = np.rint(parts / np.abs(parts).max() * _STEPS).astype(int)
    chances, reach = np.append(1.0, np.zeros(np.abs(steps).sum())), 1
    for step in np.sort(np.abs(steps[steps != 0])):
        chances[:reach] /= 2
        chances[step : reach + step] += chances[:reach]
        reach += step
    sums = 2 * np.arange(len(chances)) - (len(chances) - 1)
    observed = abs(steps.sum()) * min(1, difference / parts.sum())  # ECE's parts can add up to more than its difference
    return min(1.0, float(chances[np.abs(sums) >= observed - 1e-6].sum()))


def _disagreements(first: Predictions, second: Predictions, units: np.ndarray) -> dict[str, float]:
    """Returns for each score how far the models may differ in one patient. `accuracy` stands for all decisions."""

    def typical(gaps: np.ndarray) -> float:
        return float(np.sqrt(np.square(gaps).max(1).mean()))

    p, q = first.probabilities, second.probabilities
    differing = np.bincount(units, _differ(first, second)).max()
    return {
        "accuracy": min(1.0, differing * effective_patients(units) / len(units)) or 1.0,
        "nll": typical(np.log(p.clip(1e-30)) - np.log(q.clip(1e-30))),
        **dict.fromkeys(["brier", "ece"], typical(p - q)),
        **dict.fromkeys(["auroc", "macro_auroc", "aupr", "macro_aupr"], typical(_ranked(first) - _ranked(second))),
    } | first.target.disagreements(first.questions, second.questions)


def _interval(difference: float, influences: np.ndarray, gap: float, behind: float, p: float) -> tuple[float, float]:
    """Bootstraps the blocks' `influences`, with an imagined patient in whom the models differ by `gap`."""
    weights = np.random.default_rng(0).standard_exponential((RESAMPLES, len(influences)))
    low, high = percentiles(difference + weights @ (influences - influences.mean()), (-gap, gap), behind)
    low, high = min(low, difference), max(high, difference)
    # The test decides whether zero is inside.
    if p >= ALPHA:
        return min(low, 0.0), max(high, 0.0)
    return (max(low, math.ulp(1)), high) if difference > 0 else (low, min(high, -math.ulp(1)))


def compare_models(
    predictions: pd.DataFrame | Predictions, scores: Sequence[str] | None = None, order: Sequence[object] | None = None
) -> pd.DataFrame:
    """Compare each pair of models by a permutation test of patients.

    Holm's correction is over the pairs, for each score. The 95% interval holds zero exactly when `p` is at least 0.05.

    Args:
        predictions: The rows of two or more models on the same images, with the columns `model` and `path`.
        scores: The names of the scores to compare, such as `accuracy` or `sensitivity/<class>`. The default is
            accuracy, balanced accuracy, macro AUROC and NLL; for findings, macro AUROC, average precision and NLL.
            Grades add the quadratic kappa and the mean error. For a number, it is MAE, RMSE and R².
        order: The classes from the lowest grade to the highest, for the quadratic kappa.

    Returns:
        A row for each score and pair: `score`, `first`, `second`, `difference` (first minus second), its interval
        `low` and `high`, `p` and `p_corrected`.
    """
    target = (predictions := Predictions.of(predictions)).target
    tables = _aligned(predictions)
    units = next(iter(tables.values())).units
    ranks, scores = target.ranks(order), target.compared_scores if scores is None else scores
    scorers = {name: scorer_for(table, ranks) for name, table in tables.items()}
    values = {name: scorer.scores() for name, scorer in scorers.items()}
    for score in scores:
        require_choice("A score to compare", score, list(next(iter(values.values()))))
    blocks = _blocks(units)
    halved = {name: _effects(scorer, blocks, -0.5) for name, scorer in scorers.items()}
    behind = {name: target.patients_behind(table.questions, units, ranks) for name, table in tables.items()}
    in_block = (units.max() + 1) / (blocks.max() + 1)
    pairs = list(itertools.combinations(tables, 2))
    parts = {(a, b): _parts(tables[a], tables[b], units, ranks) for a, b in pairs}
    apart = {(a, b): _disagreements(tables[a], tables[b], units) for a, b in pairs}
    rows = []
    for score, pair in itertools.product(scores, pairs):
        first, second = pair
        difference = values[first][score] - values[second][score]
        low = high = p = math.nan
        if units.any() and not math.isnan(difference):
            p = _p_value(difference, parts[pair][score])
            patients = min(behind[name].get(score, behind[name]["accuracy"]) for name in pair) or 1.0
            largest_seen = patients * np.abs(parts[pair][score]).max() / math.sqrt(in_block)
            gap = max(largest_seen, apart[pair].get(score.partition("/")[0], apart[pair]["accuracy"]))
            influences = 2 * (halved[second][score] - halved[first][score])
            low, high = _interval(difference, influences, gap, patients, p)
        test = {"difference": difference, "low": low, "high": high, "p": p}
        rows.append({"score": score, "first": first, "second": second} | test)
    table = pd.DataFrame(rows)
    return table.assign(p_corrected=table.groupby("score")["p"].transform(lambda p: holm(p.to_numpy())))
