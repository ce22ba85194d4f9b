"""Calibrating a trained model on the parts of its manifest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from capsnets.layers.backbone import Backbone
from capsnets.provenance import digests_of
from capsnets.training.features import cached_features
from capsnets.training.recipe import Recipe
from capsnets.uncertainty.calibrating import Labelled, fit_calibration, fit_novelty
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.prediction import evidence_of
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import FITTED
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.split.parts import divide, shuffled

_DENSITY_IMAGES = 10_000  # More training images add time, and nothing else.
_DENSITY_IMAGES_OF_BACKBONES = 2048  # Each costs more here than in training.


def _for_density(predictor: Predictor, train: Subset) -> Subset:
    is_backbone = isinstance(predictor.models[0].stem, Backbone)
    return train.sample(_DENSITY_IMAGES_OF_BACKBONES if is_backbone else _DENSITY_IMAGES)


def halves_of(images: Subset) -> Sequence[Subset]:
    """Each patient is in one half."""
    manifest = images.manifest
    halves = divide(
        manifest.strata[images.leads], images.units, shuffled(manifest.pictures.digests[images.leads], 0), [0.5]
    )
    return [images.select(np.flatnonzero(halves == half)) for half in (0, 1)]


def divided(val: Subset) -> Sequence[Subset]:
    """Stands in for the validation and the calibration images, where a model has none of the latter."""
    return sorted(halves_of(val), key=lambda half: not half.size)


def fit_on_parts(
    predictor: Predictor, train: Subset, val: Subset, held_out: Subset, options: CalibrationOptions
) -> Labelled:
    """Calibrates with no warning, and returns the evidence of `val`."""
    options = replace(options, samples=predictor.samples)
    with cached_features(predictor.models, train.manifest.options):
        predictor.calibration, validated = fit_calibration(
            predictor, _for_density(predictor, train), val, held_out, options
        )
    return validated


def calibrate_on(predictor: Predictor, manifest: Manifest, **settings: Any) -> None:
    """Calibrates a stored model anew. If it has no calibration images that it did not train on, `val` is divided."""
    train, val, held_out = (Subset.of(manifest, part) for part in FITTED)
    options = CalibrationOptions(**settings)
    trained = predictor.origin.get("trained_images", torch.zeros(0))
    if not options.is_earlier and torch.isin(digests_of(manifest, held_out.leads), trained).all():
        val, held_out = divided(val)
    if predictor.calibration.class_weights is None and "recipe" in predictor.origin:
        recipe, by_frequency = Recipe(**predictor.origin["recipe"]), manifest.options.class_weighting
        weights = recipe.class_weights(predictor.target, train.labels, by_frequency)
        predictor.calibration = replace(predictor.calibration, class_weights=weights)
    predictor.samples = options.samples or predictor.samples
    fit_on_parts(predictor, train, val, held_out, options)
    predictor.warn_of_thin_calibration()


def evidence_of_test(predictor: Predictor, manifest: Manifest, layers: str) -> Labelled:
    """Returns what a model with no calibration says of its test images. The patients have the manifest's numbers."""
    train, test = (Subset.of(manifest, part) for part in ("train", "test"))
    with cached_features(predictor.models, manifest.options):
        novelty, _ = fit_novelty(predictor, _for_density(predictor, train), layers)
        draws, labels = predictor.draw_all(test, layers=layers)
    return Labelled(evidence_of(draws, novelty), labels, torch.from_numpy(test.units).long())
