"""A cross-validation within one fit, where a head is so cheap that no patient need be held out to calibrate it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from capsnets.models import Classifier
from capsnets.training.features import frozen_backbone
from capsnets.training.spec import FitSpec
from datamodules.columns import CALIBRATION, TEST, TRAIN, UNUSED, VAL
from datamodules.manifest import Manifest
from datamodules.options import Augmentation, DataOptions
from datamodules.split.parts import divide, shuffled

INNER_FOLDS = 4
_PATIENTS = range(2 * INNER_FOLDS, 1001)  # Beyond these, the held-out patients are enough.
_MOST_FRAMES = 10_000


def is_cross_validated(spec: FitSpec, model: Classifier, manifest: Manifest) -> bool:
    """Whether a new head learns from cached features, on a small set that brings no validation images of its own."""
    options, trainer, leads = manifest.options, spec.choices.trainer, manifest.leads_in("train", "calibration")
    is_cheap = (
        frozen_backbone(model) is not None
        and not spec.recipe.finetuned_share(model, len(leads))
        and replace(options.augment or Augmentation(), flip=False) == Augmentation()
        and trainer.get("devices", 1) == trainer.get("num_nodes", 1) == 1
    )
    is_new = spec.choices.init is None and model.target is None and model.training  # It has met none of the images.
    is_small = len(np.unique(manifest.units[leads])) in _PATIENTS and manifest.frame_counts[leads].sum() <= _MOST_FRAMES
    is_ours = (
        not manifest.public
        and (manifest.given_parts is None or VAL not in manifest.given_parts or manifest.from_run)
        and not options.train_size
        and options.calibration_fraction == DataOptions().calibration_fraction
    )
    is_open = not (spec.calibration.is_earlier or spec.calibration.awaits_folds)
    return is_cheap and is_new and is_small and is_ours and is_open


def training_on_calibration(manifest: Manifest) -> Manifest:
    assert manifest.parts is not None
    return replace(manifest, parts=np.where(manifest.parts == CALIBRATION, TRAIN, manifest.parts))


def inner_folds(manifest: Manifest) -> Iterator[Manifest]:
    """Yields splits that each test a part of the training patients. The real test images are in none of them."""
    assert manifest.parts is not None
    leads = manifest.leads_in("train")
    ranks = shuffled(manifest.sample_digests[leads], manifest.options.split_seed + 2)
    folds = divide(manifest.strata[leads], manifest.units[leads], ranks, [1 / INNER_FOLDS] * (INNER_FOLDS - 1))
    for fold in np.unique(folds):
        parts = np.where(manifest.parts == TEST, UNUSED, manifest.parts)
        parts[manifest.rows_of(leads[folds == fold])] = TEST
        yield replace(manifest, parts=parts)
