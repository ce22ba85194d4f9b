"""95% intervals, by a Bayesian bootstrap over patients with one imagined patient added.

A plain bootstrap knows only the errors that were seen, so it is far too narrow where they are few. For each end of an
interval, the imagined patient pulls that way in most resamples, and the other way in the rest. For a rate of
independent images, the result lies between the Clopper-Pearson interval and its mid-p form.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from capsnets.evaluation.bootstrap import resample, scored_findings, scorer_of
from capsnets.evaluation.metrics import ECE_NOISE
from capsnets.predictions.table import (
    classes_of,
    has_findings,
    independent_units,
    labels_of,
    probabilities_of,
    question_tables,
)
from capsnets.targets import PRESENT

ALPHA = 0.05
_OUTWARD = 0.75  # of the resamples. At 1/2 (mid-p) a binomial rate's coverage dips to 91.8%, and at 3/4 to 93.7%


def effective_patients(units: np.ndarray) -> float:
    """Kish's count: the number of patients if all have as many rows, and fewer if some outweigh the others."""
    return len(units) ** 2 / max(1.0, float(np.square(np.bincount(units)).sum()))


def _behind_findings(table: pd.DataFrame, units: np.ndarray) -> dict[str, float]:
    behind, rarest = {"accuracy": effective_patients(units)}, []
    for name, own in scored_findings(table).items():
        counts = patients_behind(own, units[own.index], None)
        behind |= {key.replace(PRESENT, name): count for key, count in counts.items() if key.endswith(f"/{PRESENT}")}
        rarest.append(behind[f"auroc/{name}"])
    means = "macro_auroc", "macro_aupr", "macro_f1", "balanced_accuracy"
    return behind | dict.fromkeys(means, len(rarest) * min(rarest, default=1))


def patients_behind(table: pd.DataFrame, units: np.ndarray, ranks: Sequence[int] | None) -> dict[str, float]:
    """For each score, the n such that one more patient can move it by about 1/n. `accuracy` stands for plain means."""
    if has_findings(table):
        return _behind_findings(table, units)
    true, predicted = labels_of(table), labels_of(table, "prediction")
    behind = {"accuracy": effective_patients(units)}
    present = []
    for k, name in enumerate(classes_of(table)):
        rows = {"sensitivity": true == k, "specificity": true != k, "ppv": predicted == k, "npv": predicted != k}
        own = {score: effective_patients(units[chosen]) for score, chosen in rows.items()}
        own["auroc"] = min(own["sensitivity"], own["specificity"])
        own["aupr"] = own["sensitivity"]
        behind |= {f"{score}/{name}": count for score, count in own.items()}
        if own["sensitivity"]:
            present.append((own["sensitivity"], own["specificity"], own["ppv"]))
    (rarest, _, _), *others = sorted(present)
    behind["balanced_accuracy"] = behind["macro_aupr"] = len(present) * rarest
    behind["macro_f1"] = len(present) * min(ill + called for ill, _, called in present) / 2
    behind["macro_auroc"] = len(present) / (1 / rarest + sum(1 / rest for _, rest, _ in others))
    if ranks is not None:
        first, second = np.array(ranks)[true], np.array(ranks)[predicted]
        by_chance = first.var() + second.var() + (first.mean() - second.mean()) ** 2
        behind["quadratic_kappa"] = behind["accuracy"] * by_chance / max(ranks) ** 2
    return behind


def _largest_loss(table: pd.DataFrame) -> float:
    """NLL has no worst value. This is the largest seen or, if that is more, the loss of a typical mistake."""
    losses = -np.log(probabilities_of(table).clip(1e-30))
    seen = losses[np.arange(len(losses)), labels_of(table)].max()
    return float(max(seen, np.sort(losses, 1)[:, 1].mean()))


def percentiles(replicates: np.ndarray, ends: tuple[float, float], behind: float) -> tuple[float, float]:
    """The interval, once a patient whose own score is one of the `ends` has joined `behind` others."""
    count = len(replicates)
    share = 1 - ((np.arange(count) + 0.5) / count) ** (1 / behind)  # its Dirichlet weight, without sampling noise
    drawn = np.concatenate([replicates + share * (end - replicates) for end in ends])
    weights = np.repeat([_OUTWARD, 1 - _OUTWARD], count)
    low = np.quantile(drawn, ALPHA / 2, weights=weights, method="inverted_cdf")
    return float(low), float(np.quantile(drawn, 1 - ALPHA / 2, weights=1 - weights, method="inverted_cdf"))


def _corrected(name: str, value: float, replicates: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """The replicates, without the errors that many small classes add up to in a mean over classes."""
    if name not in ("balanced_accuracy", "macro_f1", "macro_auroc", "macro_aupr"):
        return replicates
    # The variance of a class of n is too small by (n - 1) / (n + 1). The imagined patient makes up for two classes.
    typical = max(2, len(class_sizes) / (1 / class_sizes).sum())
    stretch = math.sqrt(1 + max(0, 1 - 2 / len(class_sizes)) * 2 / (typical - 1))
    bias = replicates.mean() - value  # of F1: the value has it once, and the replicates twice
    return value - bias + stretch * (replicates - replicates.mean())


def intervals(table: pd.DataFrame, ranks: Sequence[int] | None = None, seed: int = 0) -> dict[str, tuple[float, float]]:
    """For each score that the `Scorer` gives. One patient alone gives no interval."""
    scorer = scorer_of(table, ranks)
    values = scorer.scores()
    units = independent_units(table)
    found = dict.fromkeys(values, (math.nan, math.nan))
    if not units.any():
        return found
    replicates = resample(scorer, units, seed)
    behind = patients_behind(table, units, ranks)
    ends = {
        "nll": (0.0, max(_largest_loss(own) for own in question_tables(table).values() if len(own))),
        "brier": (0.0, 2.0),
    }
    ends["quadratic_kappa"] = (max(-1, values.get("quadratic_kappa", 0) - 1), 1.0)
    class_sizes = np.array([count for name, count in behind.items() if name.startswith("sensitivity/") and count])
    for name, value in values.items():
        if math.isnan(value):
            continue
        least, most = ends.get(name, (0.0, 1.0))
        # A patient whom the model misses is ranked like the other classes, and not below them all.
        worst = max(0.0, value - 0.5) if name.startswith(("auroc/", "macro_auroc")) else least
        drawn = _corrected(name, value, replicates[name], class_sizes)
        low, high = percentiles(drawn, (worst, most), behind.get(name, behind["accuracy"]))
        if name == "ece":
            # Noise only ever adds to ECE, so percentiles lie too high. It cannot add more than the bins' own movement.
            low = value - np.quantile(replicates[ECE_NOISE], 1 - ALPHA / 2)
            high -= replicates[name].mean() - value
        found[name] = min(value, max(least, float(low))), max(value, min(most, float(high)))
    return found
