"""Curves and counts, as plain tables."""

import numpy as np
import pandas as pd

from capsnets.checks import require_choice
from capsnets.predictions import Predictions
from capsnets.questions.answers import Answers
from capsnets.questions.scorer import CALIBRATION_BINS


def _against_rest(table: pd.DataFrame, positive: str) -> pd.DataFrame:
    predictions = Predictions.of(table)
    contrasts = predictions.scorable.contrasts
    if not contrasts:
        raise ValueError("A curve needs classes, findings or grades, and these predictions are of a number.")
    require_choice("The positive class", positive, list(contrasts))
    rows = contrasts[positive]
    if rows["is_true"].nunique() < 2:
        raise ValueError(f"A curve needs images of {positive} and of other classes.")
    return rows


def roc_of(contrast: pd.DataFrame) -> pd.DataFrame:
    from sklearn import metrics

    false_alarms, sensitivity, thresholds = metrics.roc_curve(contrast["is_true"], contrast["p"])
    return pd.DataFrame({"threshold": thresholds, "sensitivity": sensitivity, "specificity": 1 - false_alarms})


def precision_recall_of(contrast: pd.DataFrame) -> pd.DataFrame:
    from sklearn import metrics

    precision, recall, thresholds = metrics.precision_recall_curve(
        contrast["is_true"], contrast["p"], drop_intermediate=True
    )
    return pd.DataFrame({"threshold": [*thresholds, np.inf], "precision": precision, "recall": recall})


def net_benefit_of(contrast: pd.DataFrame) -> pd.DataFrame:
    is_true, p = contrast["is_true"].to_numpy(), contrast["p"].to_numpy()
    thresholds = np.arange(1, 100) / 100
    hits, alarms = (len(side) - np.searchsorted(np.sort(side), thresholds) for side in (p[is_true], p[~is_true]))
    cost, prevalence = thresholds / (1 - thresholds), is_true.mean()
    benefits = {"net_benefit": (hits - cost * alarms) / len(p), "treat_all": prevalence - cost * (1 - prevalence)}
    return pd.DataFrame({"threshold": thresholds} | benefits)


def roc_curve(predictions: pd.DataFrame, positive: str) -> pd.DataFrame:
    """Compute the ROC curve of one class against the rest.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.
        positive: The name of the class or finding.

    Returns:
        The columns `threshold`, `sensitivity` and `specificity`.
    """
    return roc_of(_against_rest(predictions, positive))


def precision_recall_curve(predictions: pd.DataFrame, positive: str) -> pd.DataFrame:
    """Compute the precision-recall curve of one class against the rest.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.
        positive: The name of the class or finding.

    Returns:
        The columns `threshold`, `precision` and `recall`.
    """
    return precision_recall_of(_against_rest(predictions, positive))


def decision_curve(predictions: pd.DataFrame, positive: str) -> pd.DataFrame:
    """Compute the net benefit of acting on one class from each threshold (Vickers and Elkin, 2006).

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.
        positive: The name of the class or finding.

    Returns:
        The columns `threshold`, `net_benefit`, and `treat_all` for acting on everyone. Acting on no one has 0.
    """
    return net_benefit_of(_against_rest(predictions, positive))


def calibration_curve(contrast: pd.DataFrame) -> pd.DataFrame:
    """Returns the mean `p` and the share `is_true` in up to ten bins of equal size, from a table of `against_rest`."""
    bins = np.ceil(np.clip(len(contrast) // 20, 2, 10) * contrast["p"].rank(pct=True))
    return contrast[["p", "is_true"]].groupby(bins).mean()


def confusion(answers: Answers) -> np.ndarray:
    """Counts the images by true and predicted class."""
    count = len(answers.classes)
    cells = answers.labels * count + answers.predicted
    return np.bincount(cells, minlength=count**2).reshape(count, count)


def reliability(answers: Answers, prefix: str = "p_") -> pd.DataFrame:
    """Returns `confidence`, `accuracy` and the `share` of the images in each bin of confidence that has any."""
    probabilities = answers.by_class(prefix)
    images = pd.DataFrame({"confidence": probabilities.max(1), "accuracy": probabilities.argmax(1) == answers.labels})
    bins = images.groupby((images["confidence"] * CALIBRATION_BINS).astype(int).clip(upper=CALIBRATION_BINS - 1))
    return bins.mean().assign(share=bins.size() / len(images))
