"""95% intervals, by a bootstrap over patients."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from capsnets.evaluation.bootstrap import resample, scorer_of
from capsnets.evaluation.metrics import ECE_NOISE
from capsnets.evaluation.table import classes_of, independent_units, labels_of

_UNBOUNDED = "nll", "brier", "quadratic_kappa"


def standard_error(replicates: np.ndarray, units: int) -> float:
    """The bootstrap's variance is too small by one unit's share."""
    finite = replicates[np.isfinite(replicates)]
    return float(finite.std() * math.sqrt(units / (units - 1))) if len(finite) > 1 else math.nan


def critical_value(units: int) -> float:
    return float(stats.t.ppf(0.975, units - 1))


def _wilson(rate: float, count: float, z: float) -> tuple[float, float]:
    centre = rate + z**2 / (2 * count)
    spread = z * math.sqrt(rate * (1 - rate) / count + z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / (1 + z**2 / count)), min(1.0, (centre + spread) / (1 + z**2 / count))


def _interval(name: str, value: float, replicates: np.ndarray, units: int, behind: int) -> tuple[float, float]:
    """`behind` counts the units that the score rests on, such as the ill patients for a sensitivity."""
    error = standard_error(replicates, units)
    if math.isnan(value) or math.isnan(error) or not behind:
        return math.nan, math.nan
    if name in _UNBOUNDED:
        low, high = np.nanquantile(replicates, [0.025, 0.975])
        return low, high
    # Percentiles of a rate near one are far too narrow, and have no width at all where no image was wrong. So the
    # bootstrap gives the number of independent images that the rate is worth, and Wilson's rule the interval.
    rate = min(max(value, 0.0), 1.0)
    worth = rate * (1 - rate) / error**2 if error > 1e-6 and 0 < rate < 1 else behind
    return _wilson(rate, worth, critical_value(units))


def _units_behind(table: pd.DataFrame, units: np.ndarray) -> dict[str, int]:
    true = labels_of(table)
    predicted = labels_of(table, "prediction")
    behind: dict[str, int] = {}
    for k, name in enumerate(classes_of(table)):
        rows = {"sensitivity": true == k, "specificity": true != k, "ppv": predicted == k, "npv": predicted != k}
        behind |= {f"{score}/{name}": len(np.unique(units[chosen])) for score, chosen in rows.items()}
        behind[f"auroc/{name}"] = min(behind[f"sensitivity/{name}"], behind[f"specificity/{name}"])
    rarest = min(count for score, count in behind.items() if score.startswith("sensitivity/") and count)
    return behind | dict.fromkeys(["balanced_accuracy", "macro_f1", "macro_auroc"], rarest)


def intervals(table: pd.DataFrame, ranks: Sequence[int] | None = None, seed: int = 0) -> dict[str, tuple[float, float]]:
    """For each score that the `Scorer` gives. One patient alone gives no interval."""
    scores = scorer_of(table, ranks)
    values = scores.scores()
    units = independent_units(table)
    count = int(units.max()) + 1
    if count < 2:
        return dict.fromkeys(values, (math.nan, math.nan))
    replicates = resample(scores, units, seed=seed)
    behind = _units_behind(table, units)
    found = {
        name: _interval(name, own, replicates[name], count, behind.get(name, count)) for name, own in values.items()
    }
    # Noise only ever adds to ECE, so percentiles lie too high. It cannot add more than the bins' own movement.
    least = max(0.0, values["ece"] - float(np.quantile(replicates[ECE_NOISE], 0.95)))
    return found | {"ece": (least, values["ece"] + critical_value(count) * standard_error(replicates["ece"], count))}
