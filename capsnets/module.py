"""The LightningModule, under the name that users import it by."""

from capsnets.training.module import ClassifierModule

__all__ = ["ClassifierModule"]
