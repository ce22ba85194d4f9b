"""Calibrating a trained model on the held-out parts of its manifest."""

from typing import Any

from torch import Tensor

from capsnets.layers.backbone import Backbone
from capsnets.training.features import cached_features
from capsnets.uncertainty.prediction import Prediction
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import FITTED
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest

_DENSITY_IMAGES = 10_000  # More training images add time, and nothing else.
_DENSITY_IMAGES_OF_BACKBONES = 2048  # Each costs more here than in training.


def calibrate_on(predictor: Predictor, manifest: Manifest, **settings: Any) -> tuple[Prediction, Tensor]:
    """Calibrates on a manifest's `train`, `val` and `calibration` parts."""
    train, val, held_out = (Subset.of(manifest, part) for part in FITTED)
    count = _DENSITY_IMAGES_OF_BACKBONES if isinstance(predictor.models[0].stem, Backbone) else _DENSITY_IMAGES
    with cached_features(predictor.models, manifest.options):
        return predictor.calibrate(train.sample(count), val, held_out, **settings)
