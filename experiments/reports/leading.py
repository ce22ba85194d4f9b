"""Which class a report leads with, and that class's threshold."""

from capsnets.predictions import Predictions
from capsnets.uncertainty.predictor import Predictor
from datamodules.manifest import Manifest


def disease_of(predictions: Predictions, positive: str | None = None) -> str | None:
    return predictions.target.disease(predictions.table, positive)


def shown_classes(predictions: Predictions, positive: str | None = None) -> list[str]:
    """Of two classes only the disease is shown, since the other's scores mirror it."""
    return predictions.target.shown_contrasts(predictions.table, positive)


def disease_first(predictions: Predictions, positive: str | None = None) -> list[str]:
    disease = disease_of(predictions, positive)
    return sorted(predictions.target.names, key=lambda name: name != disease)


def described_classes(manifest: Manifest, predictions: Predictions, positive: str | None) -> list[str]:
    """Returns the groups by which patients are described: the model's own names, or the ranges of a number."""
    names = disease_first(predictions, positive)
    return names if predictions.target.has_probabilities else manifest.classes


def thresholded_class(predictor: Predictor) -> str | None:
    """A class is called from a threshold if the user set an operating point for it, or if it is rare."""
    point = predictor.thresholds.operating_point
    return predictor.classes[point[0]] if point else None
