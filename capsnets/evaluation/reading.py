"""The import of predictions, under the name that users know it by."""

from capsnets.predictions import read_predictions

__all__ = ["read_predictions"]
