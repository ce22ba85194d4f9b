"""The networks. Each module in this folder is imported, and registers its own models."""

import importlib
import pkgutil

from capsnets.models.base import Classifier, Output
from capsnets.models.matrix import MatrixCapsNet
from capsnets.models.registry import create_model, list_models, register_model

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["Classifier", "MatrixCapsNet", "Output", "create_model", "list_models", "register_model"]
