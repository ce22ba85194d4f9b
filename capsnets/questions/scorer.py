"""The scorer. It scores many weightings of the rows at once, so a validation and a bootstrap use the same formulas.

Index letters: n row, k class, b weighting.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

if TYPE_CHECKING:
    from torch import Tensor

CALIBRATION_BINS = 15
ECE_NOISE = "ece_noise"  # how far a weighting's bins lie from those of the rows as they are

Metrics = dict[str, float]
Replicates = dict[str, np.ndarray]  # each score under each weighting; NaN where a weighting cannot give it


def _summer(keys: np.ndarray, count: int, values: np.ndarray | None = None) -> csr_array:
    """Returns a matrix [count, n] whose product with weights [n, b] sums the weighted `values` of each key."""
    values = np.ones(len(keys)) if values is None else values
    return csr_array((values.astype(np.float32), (keys, np.arange(len(keys)))), shape=(count, len(keys)))


class _Ranking:
    """This ranks one class against the rest, and sorts once for all weightings."""

    def __init__(self, scores: np.ndarray, is_positive: np.ndarray) -> None:
        positives, negatives = np.flatnonzero(is_positive), np.flatnonzero(~is_positive)
        self.positives = positives[np.argsort(scores[positives])]
        self.negatives = negatives[np.argsort(scores[negatives])]
        of_positives = scores[self.positives]
        self.below = np.searchsorted(scores[self.negatives], of_positives, "left")
        self.not_above = np.searchsorted(scores[self.negatives], of_positives, "right")
        self.first_equal = np.searchsorted(of_positives, of_positives, "left")

    def areas(self, weights: np.ndarray) -> np.ndarray:
        """Returns the AUROC and the average precision as [2, b]."""
        passed = np.zeros((len(self.negatives) + 1, weights.shape[1]), np.float32)
        np.cumsum(weights[self.negatives], axis=0, out=passed[1:])
        cases = weights[self.positives].astype(np.float64)
        below = passed[self.below]
        auroc = (cases * (below + passed[self.not_above])).sum(0) / 2 / (cases.sum(0) * passed[-1])
        hits = cases[::-1].cumsum(0)[::-1][self.first_equal]
        precision = (cases * hits / (hits + (passed[-1] - below)).clip(min=1e-30)).sum(0) / cases.sum(0)
        return np.stack([auroc, np.where(np.isnan(auroc), np.nan, precision)])


def macro_mean(values: np.ndarray) -> np.ndarray:
    """Returns the mean over the classes that have images."""
    return np.nansum(values, 0) / np.isfinite(values).sum(0)


class Scorer:
    """A scorer is built from probabilities `p` [n, k]. The predicted class is by default the most probable one.

    `ranks` is each class's place in an order, if the classes are grades. `means` are further columns to average.
    `ranked` [n, k] orders the rows for the AUROC in place of `p`.
    """

    def __init__(
        self,
        p: np.ndarray,
        true: np.ndarray,
        classes: Sequence[str],
        predicted: np.ndarray | None = None,
        ranks: Sequence[int] | None = None,
        means: Mapping[str, np.ndarray] | None = None,
        ranked: np.ndarray | None = None,
    ) -> None:
        self.classes, self.rows = classes, len(true)
        self.ranks = None if ranks is None else np.array(ranks)
        predicted = p.argmax(1) if predicted is None else predicted
        count = len(classes)
        self.true = _summer(true, count)
        self.predicted = _summer(predicted, count)
        self.hits = _summer(true, count, true == predicted)
        confidence = p.max(1)
        bins = np.fmin(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)  # fmin gives NaN a bin too
        self.overconfidence = _summer(bins, CALIBRATION_BINS, confidence - (p.argmax(1) == true))
        self.rankings = [_Ranking(column, true == k) for k, column in enumerate((p if ranked is None else ranked).T)]
        of_true = p[np.arange(len(p)), true]
        self.means = {"nll": -np.log(of_true.clip(1e-30)), "brier": np.square(p).sum(1) - 2 * of_true + 1}
        self.means |= {name: values.astype(np.float32) for name, values in (means or {}).items()}
        if self.ranks is not None:
            self.means["squared_gap"] = np.square(self.ranks[true] - self.ranks[predicted]).astype(np.float32)

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, weights: np.ndarray) -> Replicates:
        """Returns each score under the weights [n, b]."""
        true, predicted, hits = ((part @ weights).astype(float) for part in (self.true, self.predicted, self.hits))
        total = true.sum(0)
        rejections = total - true - predicted + hits
        auroc, aupr = np.stack([ranking.areas(weights) for ranking in self.rankings], 1)
        by_class = {
            "sensitivity": hits / true,
            "specificity": rejections / (total - true),
            "ppv": hits / predicted,
            "npv": rejections / (total - predicted),
            "auroc": auroc,
            "aupr": aupr,
        }
        scores = {"accuracy": hits.sum(0) / total, "balanced_accuracy": macro_mean(by_class["sensitivity"])}
        scores["macro_f1"] = macro_mean(np.where(true > 0, 2 * hits / (true + predicted), np.nan))
        scores["macro_auroc"], scores["macro_aupr"] = macro_mean(auroc), macro_mean(aupr)
        scores |= {name: values @ weights / total for name, values in self.means.items()}
        gaps = self.overconfidence @ weights / total
        scores["ece"] = np.abs(gaps).sum(0)
        scores[ECE_NOISE] = np.abs(gaps - self.overconfidence.mean(1)[:, None]).sum(0)
        if self.ranks is not None:
            by_chance = np.einsum("kb,kl,lb->b", true, np.square(self.ranks[:, None] - self.ranks), predicted)
            scores["quadratic_kappa"] = 1 - scores.pop("squared_gap") / (by_chance / total**2)
        for name, values in by_class.items():
            scores |= {f"{name}/{label}": row for label, row in zip(self.classes, values, strict=True)}
        return scores

    def scores(self) -> dict[str, float]:
        """Returns the scores of the rows as they are."""
        scores = self(np.ones((self.rows, 1)))
        return {name: float(value[0]) for name, value in scores.items() if name != ECE_NOISE}


def basic_scores(probabilities: "Tensor", labels: "Tensor", classes: Sequence[str]) -> dict[str, float]:
    """Compute the scores that a validation logs.

    Args:
        probabilities: [images, classes], on any device.
        labels: Each image's true class, as a number.
        classes: The names of the classes.

    Returns:
        `accuracy`, `balanced_accuracy`, `nll`, `ece`, `auroc` and `sensitivity/<class>`. A class with no images has no
        sensitivity and no part in the means. There is no `auroc` if all images are of one class.
    """
    scores = Scorer(probabilities.detach().cpu().float().numpy(), labels.cpu().numpy(), classes).scores()
    optional = {"auroc": scores["macro_auroc"]} | {f"sensitivity/{c}": scores[f"sensitivity/{c}"] for c in classes}
    always = {name: scores[name] for name in ("accuracy", "balanced_accuracy", "nll", "ece")}
    return always | {name: value for name, value in optional.items() if not np.isnan(value)}


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
