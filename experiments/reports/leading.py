"""Which class a report leads with, and that class's threshold."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from capsnets.predictions import Predictions
from capsnets.uncertainty.predictor import Predictor


def disease_of(predictions: Predictions, positive: str | None = None) -> str | None:
    return predictions.target.disease(predictions.table, positive)


def shown_classes(predictions: Predictions, positive: str | None = None) -> list[str]:
    """Of two classes only the disease is shown, since the other's scores mirror it."""
    return [disease] if (disease := disease_of(predictions, positive)) else list(predictions.target.names)


def disease_first(predictions: Predictions, positive: str | None = None) -> list[str]:
    disease = disease_of(predictions, positive)
    return sorted(predictions.target.names, key=lambda name: name != disease)


def thresholded_class(predictor: Predictor) -> str | None:
    """A class is called from a threshold if the user set an operating point for it, or if it is rare."""
    point = predictor.thresholds.operating_point
    return predictor.classes[point[0]] if point else None


def describe_threshold(row: Mapping[str, Any], positive: str | None) -> str:
    """Sets the threshold beside the probability that it is for, whichever class is predicted."""
    if positive is None or pd.isna(threshold := row.get("threshold")):
        return ""
    return f"Probability of {positive} {row[f'p_{positive}']:.1%}, threshold in use {threshold:.1%}"
