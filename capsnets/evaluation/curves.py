"""Curves and counts, as plain tables."""

import numpy as np
import pandas as pd

from capsnets.checks import require_choice
from capsnets.evaluation.metrics import CALIBRATION_BINS
from capsnets.evaluation.table import classes_of, labels_of, probabilities_of, scorable


def _against_rest(predictions: pd.DataFrame, positive: str) -> tuple[np.ndarray, np.ndarray]:
    table = scorable(predictions)
    require_choice("The positive class", positive, classes_of(table))
    is_positive = labels_of(table) == classes_of(table).index(positive)
    if is_positive.all() or not is_positive.any():
        raise ValueError(f"A curve needs images of {positive} and of other classes.")
    return is_positive, table[f"p_{positive}"].to_numpy()


def roc_curve(predictions: pd.DataFrame, positive: str) -> pd.DataFrame:
    """The ROC curve of one class against the rest.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.
        positive: The name of the class.

    Returns:
        The columns `threshold`, `sensitivity` and `specificity`.
    """
    from sklearn import metrics

    false_alarms, sensitivity, thresholds = metrics.roc_curve(*_against_rest(predictions, positive))
    return pd.DataFrame({"threshold": thresholds, "sensitivity": sensitivity, "specificity": 1 - false_alarms})


def precision_recall_curve(predictions: pd.DataFrame, positive: str) -> pd.DataFrame:
    """The precision-recall curve of one class against the rest.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.
        positive: The name of the class.

    Returns:
        The columns `threshold`, `precision` and `recall`.
    """
    from sklearn import metrics

    pair = _against_rest(predictions, positive)
    precision, recall, thresholds = metrics.precision_recall_curve(*pair, drop_intermediate=True)
    return pd.DataFrame({"threshold": [*thresholds, np.inf], "precision": precision, "recall": recall})


def confusion(table: pd.DataFrame) -> np.ndarray:
    """Images by true and predicted class."""
    count = len(classes_of(table))
    cells = labels_of(table) * count + labels_of(table, "prediction")
    return np.bincount(cells, minlength=count**2).reshape(count, count)


def reliability(table: pd.DataFrame, prefix: str = "p_") -> pd.DataFrame:
    """`confidence`, `accuracy` and the `share` of the images in each bin of confidence that has any."""
    probabilities = probabilities_of(table, prefix)
    images = pd.DataFrame({"confidence": probabilities.max(1), "accuracy": probabilities.argmax(1) == labels_of(table)})
    bins = images.groupby((images["confidence"] * CALIBRATION_BINS).astype(int).clip(upper=CALIBRATION_BINS - 1))
    return bins.mean().assign(share=bins.size() / len(images))


def risk_curve(table: pd.DataFrame) -> np.ndarray:
    """The error rate among the n most confident images, for each n. Tied images share their errors."""
    predicted = labels_of(table, "prediction")
    confidence = probabilities_of(table)[np.arange(len(table)), predicted]
    errors = pd.Series(predicted != labels_of(table)).groupby(confidence).transform("mean").to_numpy()
    return errors[np.argsort(-confidence)].cumsum() / np.arange(1, len(errors) + 1)
