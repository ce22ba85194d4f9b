"""Capsule networks that know when they don't know, and can show why they decided."""

from capsnets import explain, layers, routing, uncertainty
from capsnets.checkpoint import load, save
from capsnets.models import create_model, list_models, register_model
from capsnets.uncertainty import Predictor

__version__ = "0.1.0"
__all__ = [
    "Predictor",
    "create_model",
    "explain",
    "layers",
    "list_models",
    "load",
    "register_model",
    "routing",
    "save",
    "uncertainty",
]
