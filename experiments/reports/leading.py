"""Which class a report leads with."""

from capsnets.predictions import Predictions


def disease_of(predictions: Predictions, positive: str | None = None) -> str | None:
    return predictions.target.disease(predictions.table, positive)


def shown_classes(predictions: Predictions, positive: str | None = None) -> list[str]:
    """Of two classes only the disease is shown, since the other's scores mirror it."""
    return [disease] if (disease := disease_of(predictions, positive)) else list(predictions.target.names)


def disease_first(predictions: Predictions, positive: str | None = None) -> list[str]:
    disease = disease_of(predictions, positive)
    return sorted(predictions.target.names, key=lambda name: name != disease)
