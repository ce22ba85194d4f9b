"""One fit, from images to a calibrated Predictor. `capsnets.fit` and the command line both go through it."""

import copy
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning import Callback

from capsnets.formats.checkpoint import Checkpoint, load_weights, origin_of, read_checkpoint
from capsnets.leaks import find_leaks
from capsnets.models.base import Classifier
from capsnets.models.with_parts import WithParts, parts_head_of
from capsnets.provenance import Provenance, data_origin, merged_digests
from capsnets.questions.scorer import prefixed
from capsnets.training.calibrating import divided, evidence_of_test, fit_on_parts
from capsnets.training.features import cached_features
from capsnets.training.frozen import aids_for
from capsnets.training.inner_folds import inner_folds, is_cross_validated, training_on_calibration
from capsnets.training.mixing import heads_on, mix_heads
from capsnets.training.module import ClassifierModule
from capsnets.training.progress import BestWeights
from capsnets.training.spec import Choices, FitSpec
from capsnets.training.trainer import run_trainer
from capsnets.training.transfer import start_from
from capsnets.uncertainty.calibrating import Labelled, fit_out_of_fold, joined_labelled
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.options import DEFAULT_SAMPLES
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import FITTED
from datamodules.earlier.splits import keeps_leaks
from datamodules.load.module import ImageDataModule
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.progress import progress
from datamodules.split.audit import audited
from datamodules.split.parts import excluding

log = logging.getLogger(__name__)

_OF_INNER_FITS = "max_epochs", "max_steps", "precision", "gradient_clip_val", "accumulate_grad_batches"


def _unmet_by(initial: Predictor, manifest: Manifest) -> Manifest:
    """Excludes the test images that `initial` has met, and the validation images that it was trained on."""
    if keeps_leaks(manifest.options):
        return manifest
    split = manifest.split_names
    is_own = initial.origin.get("data", {}).get("fingerprint") == manifest.fingerprint
    (met, unchecked), (trained, _) = (find_leaks(initial, manifest, is_own, only) for only in (False, True))
    reasons = np.where(split == "test", met, np.where(np.isin(split, ["val", "calibration"]), trained, ""))
    for name in {"val", "test"} & set(split) - set(split[reasons == ""]):
        raise ValueError(
            f"init was fitted on every {name} image, or on its patient, so nothing is left to score. Start from a "
            "checkpoint of other patients, or give that run's splits.csv as data.csv."
        )
    manifest = audited(excluding(manifest, reasons))
    if unchecked:
        manifest.remarks.warn(f"For init: {unchecked}")
    return manifest


def _copy_of_head(model: Classifier) -> Classifier:
    return copy.deepcopy(model, {id(model.stem): model.stem})


class Training:
    """Creating one checks the settings. `model` is trained in place of a new one; one that `resumes` starts blank."""

    def __init__(
        self, choices: Choices, manifest: Manifest, model: Classifier | None = None, resumes: bool = False
    ) -> None:
        self.spec = spec = FitSpec.resolve(choices, manifest)
        self.model = model or spec.create_model(resumes)
        self.has_inner_folds = is_cross_validated(spec, self.model, manifest)
        spec.adopt(self.model)
        self._untrained = _copy_of_head(model) if model and self.has_inner_folds else None
        initial = None if choices.init is None or resumes else Predictor.load(choices.init)
        if initial is not None:
            start_from(self.model, read_checkpoint(str(choices.init)))
            manifest = _unmet_by(initial, manifest)
        self.manifest = self.fitted = manifest  # Its split is the same for all models, so that they can be compared.
        if self.has_inner_folds:
            self.fitted = training_on_calibration(manifest)
            self.spec = spec = replace(FitSpec.resolve(choices, self.fitted), model_options=spec.model_options)
        self.finetuned_share = spec.recipe.finetuned_share(self.model, len(manifest.leads_in("train")))
        self.aids = aids_for(self.model, spec.recipe, Subset.of(self.fitted, "train"))
        self.origin, self.provenance = data_origin(self.fitted), Provenance.of(self.fitted)
        self.origin["data"]["fingerprint"] = manifest.fingerprint
        if initial is not None:
            self.origin |= merged_digests(self.origin, initial.origin)
            self.provenance = self.provenance.with_seen(*initial.provenance.seen)
        self.tracked = BestWeights(spec.recipe.monitor or "accuracy")
        self.device = torch.device("cpu")
        self.metrics: dict[str, float] = {}

    def run(self, callbacks: Sequence[Callback] = (), compile: bool = False, **arguments: Any) -> None:
        """`arguments` go to the Trainer, beside those of the choices."""
        spec, seed = self.spec, self.spec.choices.seed
        arguments = {**spec.choices.trainer, **arguments}
        module = ClassifierModule(self.model, spec.recipe, class_weights=spec.class_weights, seed=seed)
        if compile:  # A CUDA graph would overwrite the gradients that are being accumulated.
            mode = "reduce-overhead" if arguments.get("accumulate_grad_batches", 1) == 1 else "default"
            module.run_network = torch.compile(self.model.run, mode=mode, dynamic=False)
        data = ImageDataModule.of(self.fitted, seed)
        self.device = run_trainer(module, data, self.tracked, callbacks, spec.epochs, **arguments).strategy.root_device

    def _inner_models(self, folds: Sequence[Manifest]) -> list[Classifier]:
        """Trains a new head for each inner fold, on the same backbone."""
        spec, seed, models = self.spec, self.spec.choices.seed, []
        untrained = self._untrained or spec.create_model(blank=True)
        untrained.stem, untrained.target = self.model.stem, self.model.target
        arguments = {name: value for name, value in spec.choices.trainer.items() if name in _OF_INNER_FITS}
        arguments |= {"accelerator": self.device.type, "check_val_every_n_epoch": sys.maxsize}
        log.info(
            f"Calibrating by {len(folds)} inner folds, so the calibration {self.manifest.unit} were trained on too."
        )
        for fold in progress(folds, "Inner folds", unit="fold"):
            module = ClassifierModule(
                _copy_of_head(untrained), spec.recipe, class_weights=spec.class_weights, seed=seed
            )
            data, epochs = ImageDataModule.of(fold, seed), spec.recipe.epochs_for(len(fold.leads_in("train")))
            run_trainer(module, data, BestWeights("last"), (), epochs, **arguments)
            models.append(module.model.to(self.device).eval())
        return models

    def _inner_evidence(self, predictor: Predictor) -> list[Labelled]:
        """Returns what each inner model says of its fold. All of them, and the model, mix their heads by that."""
        spec, folds = self.spec, list(inner_folds(self.fitted))
        models = self._inner_models(folds)
        if mixed := [model for model in (*models, self.model) if isinstance(model, WithParts) and model.parts]:
            with cached_features([self.model], self.fitted.options):
                held_out = [heads_on(model, Subset.of(fold, "test")) for model, fold in zip(mixed, folds, strict=False)]
            mix_heads(mixed, held_out, spec.class_weights)
        inner = (Predictor(model, predictor.samples, spec.choices.seed) for model in models)
        return [evidence_of_test(*pair, spec.calibration.layers) for pair in zip(inner, folds, strict=True)]

    def _calibrate(self, predictor: Predictor) -> Labelled:
        """Returns the evidence of the validation images."""
        spec = self.spec
        train, val, held_out = (Subset.of(self.fitted, part) for part in FITTED)
        if not (held_out.size or self.has_inner_folds or spec.calibration.is_earlier or spec.calibration.awaits_folds):
            val, held_out = divided(val)
        folds = self._inner_evidence(predictor) if self.has_inner_folds else []
        validated = fit_on_parts(predictor, train, val, held_out, spec.calibration)
        if self.has_inner_folds:
            if spec.recipe.monitor == "last" and spec.choices.search is None:  # Then they have chosen nothing.
                folds.append(validated._replace(groups=torch.from_numpy(val.units).long()))
            predictor.calibration = fit_out_of_fold(predictor.calibration, spec.target, joined_labelled(folds))
        if not spec.calibration.awaits_folds:
            predictor.warn_of_thin_calibration()
        return validated

    def finish(self, best: Checkpoint | None = None) -> Predictor:
        """Calibrates the best weights, which a fit that ran to its end in this process has at hand."""
        spec, manifest, reached = self.spec, self.manifest, self.tracked.progress
        best = best or self.tracked.best or {}
        load_weights(self.model, best)
        predictor = Predictor(
            self.model.to(self.device), spec.calibration.samples or DEFAULT_SAMPLES, spec.choices.seed
        )
        predictor.origin = origin_of(best) | self.origin
        predictor.training_data, predictor.provenance = manifest, self.provenance
        predictor.calibration = Calibration(class_weights=spec.class_weights)
        evidence, labels, _ = self._calibrate(predictor)
        prediction = predictor.interpret(evidence)
        self.metrics |= predictor.facts() | prefixed(
            "val", spec.target.validation_scores(prediction.probabilities, labels)
        )
        self.metrics |= {"best_step": best["global_step"], "train_seconds": reached.seconds}
        weights = spec.class_weights
        self.metrics["class_weight_ratio"] = 1.0 if weights is None else float(weights.max() / weights.min())
        self.metrics |= {f"{part}/images": len(self.fitted.leads_in(part)) for part in FITTED}
        self.metrics |= {"excluded_as_leaks": manifest.leaks, "batch_size": spec.batch_size}
        views = self.aids.views
        if head := parts_head_of(self.model):
            self.metrics["parts/share"], views = float(head.mix[1, 0]), int(head.views)
        self.metrics |= {
            name: value for name, value in (("views", views), ("guided", int(self.aids.is_guided))) if value
        }
        if self.finetuned_share:
            self.metrics["finetuned_share"] = self.finetuned_share
        self.metrics["images_seen"] = reached.batches * spec.batch_size
        self.metrics |= {key: value for row in reached.history[-1:] for key, value in row.items() if key == "train/kl"}
        return predictor
