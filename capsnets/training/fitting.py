"""One fit, from images to a calibrated Predictor. `capsnets.fit` and the command line both go through it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback

from capsnets.evaluation.leaks import find_leaks
from capsnets.evaluation.metrics import prefixed, validation_scores
from capsnets.formats.checkpoint import Checkpoint, load_weights, origin_of, read_checkpoint
from capsnets.models import covariates
from capsnets.models.base import Classifier
from capsnets.models.registry import AUTO, create_blank_model, create_model, default_options, registration
from capsnets.module import ClassifierModule
from capsnets.provenance import Provenance, data_origin, merged_digests
from capsnets.recipe import Recipe
from capsnets.samples import covariates_of, is_pooled
from capsnets.targets import target_of, target_of_data
from capsnets.training.progress import BestWeights
from capsnets.training.search_space import SearchOptions
from capsnets.training.seeding import seeded
from capsnets.training.trainer import run_trainer
from capsnets.training.transfer import start_from
from capsnets.uncertainty.calibration import require_operating_point
from capsnets.uncertainty.options import DEFAULT_SAMPLES, CalibrationOptions
from capsnets.uncertainty.predictor import Predictor
from datamodules.discover.covariates import describe_covariates
from datamodules.load.module import ImageDataModule
from datamodules.options import Augmentation


@dataclass(frozen=True, kw_only=True)
class Procedure:
    """All that decides a fit, other than the data."""

    model: Mapping[str, Any]  # its `name`, and the options that are not left to their defaults
    recipe: Recipe  # completed
    seed: int = 0
    init: str | Path | None = None
    calibration: CalibrationOptions = field(default_factory=CalibrationOptions)
    trainer: Mapping[str, Any] = field(default_factory=dict)  # arguments of Lightning's Trainer
    search: SearchOptions | None = None  # if settings are tuned on the validation images first

    def with_values(self, values: Mapping[str, Any]) -> "Procedure":
        """With a trial's settings, by their names on the command line. Those of the batches stay with the data."""

        def under(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}

        of_data = {name: value for name, value in under("data.").items() if name in ("image_size", "epochs")}
        augment = replace(self.recipe.augment or Augmentation(), **under("data.augment."))
        recipe = replace(self.recipe, **under("recipe."), **of_data, augment=augment)
        model = {**self.model, **{name: value for name, value in under("model.").items() if "." not in name}}
        if priors := under("model.priors."):
            model["priors"] = {**(model.get("priors") or default_options(model["name"])["priors"]), **priors}
        return replace(self, model=model, recipe=recipe, trainer={**self.trainer, **under("trainer.")})

    def without_operating_point(self) -> "Procedure":
        """For a study's fits. The study chooses thresholds itself, from all its folds."""
        return replace(self, calibration=self.calibration.without_point())

    def for_data(self, data: ImageDataModule) -> "Procedure":
        """With what the data decides: whether frames are pooled, and whether the classes are findings."""
        model, recipe = dict(self.model), self.recipe
        if model.get("name") == covariates.NAME and not data.covariates:
            raise ValueError("The model covariates sees no image. Name its columns with data.covariates.")
        if (pooling := model.pop("pooling", None)) and not data.has_frames:
            raise ValueError(
                "model.pooling is for samples of several frames. Join files with data.sample, or leave it out."
            )
        if data.options.joins_files and not data.has_frames:
            raise ValueError(f"data.sample={data.options.sample} finds no files to join. Correct it, or leave it out.")
        if not data.has_frames and self.init is None:
            data.options.refuse(["window", "planes"], "the data set has no volumes.")
        model |= {"pooling": pooling or AUTO} if data.has_frames else {}
        if "name" in model and (for_frames := registration(model["name"]).for_frames):
            model |= for_frames(default_options(model["name"]) | model, data.splits["train"].mean_frames)
        if data.has_findings:
            model["findings"] = True
            recipe = replace(recipe, monitor="auroc") if recipe.monitor == "accuracy" else recipe  # they have none
        # A rare category is no unfamiliar image.
        calibration = (
            replace(self.calibration, flatten=False) if model.get("name") == covariates.NAME else self.calibration
        )
        return replace(self, model=model, recipe=recipe, calibration=calibration)

    def prepare(self, data: ImageDataModule) -> ImageDataModule:
        """The same images and split, at the recipe's size and with its augmentation."""
        prepared = data.with_options(image_size=self.recipe.image_size, augment=self.recipe.augment)
        prepared.seed = self.seed
        return prepared

    def create_model(self, channels: int, classes: Sequence[str], blank: bool = False, **more: Any) -> Classifier:
        """With the weights that `create_model` gives after `torch.manual_seed(seed)`. A `blank` one downloads none."""
        spec = {**self.model, **more}
        if clash := {"in_channels", "num_classes", "image_size"} & spec.keys():
            raise ValueError(f"model.{clash.pop()} follows from the data. Set data.channels or data.image_size.")
        if "mirror" in default_options(spec["name"]) and self.recipe.augment:
            spec.setdefault("mirror", self.recipe.augment.flip)
        spec.update(in_channels=channels, num_classes=len(classes), image_size=self.recipe.image_size)
        with seeded(self.seed):
            model = (create_blank_model if blank or self.init else create_model)(**spec)
        model.classes = list(classes)
        return model


def _covariates(data: ImageDataModule) -> dict[str, Any]:
    """As options of the model. The categories are the training samples'."""
    if not data.covariates:
        return {}
    training, whole = (
        data.samples.cells(data.covariates, rows) for rows in (data.splits["train"].rows, data.samples.leads)
    )
    return {"covariates": describe_covariates(training, whole)}


def _require_fit(model: Classifier, data: ImageDataModule) -> None:
    """Of a model that the caller created."""
    needs = {
        f"num_classes={len(data.classes)}": model.num_classes != len(data.classes),
        "a pooling, such as pooling='auto'": data.has_frames and not is_pooled(model),
        f"findings={data.has_findings}": data.has_findings != target_of(model).are_findings,
        "the covariates of data.covariates": set(data.covariates) != set(covariates_of(model)),
    }
    for need in filter(needs.get, needs):
        raise ValueError(f"The model does not fit the data. Create it with {need}, or give it by its name.")


def _without_leaks(data: ImageDataModule, initial: Predictor) -> ImageDataModule:
    """No test image that `initial` has met, and no validation image that it was trained on."""
    if data.options.keep_leaks:
        return data
    split = data.manifest["split"].to_numpy()
    is_own = initial.origin.get("data", {}).get("fingerprint") == data.fingerprint
    (met, unchecked), (trained, _) = (find_leaks(initial, data, is_own, only) for only in (False, True))
    reasons = np.where(split == "test", met, np.where(np.isin(split, ["val", "calibration"]), trained, ""))
    for name in {"val", "test"} & set(split) - set(split[reasons == ""]):
        raise ValueError(
            f"init was fitted on every {name} image, or on its patient, so nothing is left to score. Start from a "
            "checkpoint of other patients, or give that run's splits.csv as data.csv."
        )
    if unchecked:
        data.source.remarks.warn(f"For init: {unchecked}")
    return data.excluding(reasons)


class Training:
    """Creating one checks the settings. `model` is trained in place of a new one; one that `resumes` starts blank."""

    def __init__(
        self, procedure: Procedure, data: ImageDataModule, model: Classifier | None = None, resumes: bool = False
    ) -> None:
        self.data = data = procedure.prepare(data)
        self.procedure = procedure = procedure.for_data(data)
        require_operating_point(procedure.calibration, target_of_data(data))
        self.model = model or procedure.create_model(data.channels, data.classes, resumes, **_covariates(data))
        _require_fit(self.model, data)
        self.model.classes = list(data.classes)
        initial = None if procedure.init is None or resumes else Predictor.load(procedure.init)
        if initial is not None:
            start_from(self.model, read_checkpoint(str(procedure.init)))
            self.data = data = _without_leaks(data, initial)
        self.finetuned_share = procedure.recipe.finetuned_share(self.model, data.splits["train"].size)
        self.origin = data_origin(data)
        self.provenance = Provenance.of(data)
        if initial is not None:
            self.origin |= merged_digests(self.origin, initial.origin)
            self.provenance = self.provenance.with_seen(*initial.provenance.seen)
        self.tracked = BestWeights(procedure.recipe.monitor or "accuracy")
        self.device = torch.device("cpu")
        self.metrics: dict[str, float] = {}

    @property
    def images_per_batch(self) -> int:
        """In all processes together."""
        devices, nodes = (self.procedure.trainer.get(name, 1) for name in ("devices", "num_nodes"))
        processes = nodes * (devices if isinstance(devices, int) and devices > 0 else 1)
        train = self.data.splits["train"]
        return max(1, min(train.samples_in_a_step(self.data.options.batch_size), train.size // processes)) * processes

    def has_idle_parameters(self) -> bool:
        """Whether the loss leaves some without a gradient, which DDP must be told."""
        if self.finetuned_share:
            return True
        with seeded(0):
            module = ClassifierModule(copy.deepcopy(self.model), self.procedure.recipe, train_size=1).train()
            module.loss(*self.data.splits["train"].take(slice(2)), 0.5)[0].backward()
        return any(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())

    def run(self, callbacks: Sequence[Callback] = (), compile: bool = False, **arguments: Any) -> None:
        """`arguments` go to the Trainer, beside the procedure's."""
        recipe = self.procedure.recipe
        arguments = {**self.procedure.trainer, **arguments}
        module = ClassifierModule(self.model, recipe, seed=self.procedure.seed)
        if compile:  # a CUDA graph would overwrite the gradients that are being accumulated
            mode = "reduce-overhead" if arguments.get("accumulate_grad_batches", 1) == 1 else "default"
            module.run_network = torch.compile(self.model.run, mode=mode, dynamic=False)
        epochs = recipe.epochs_for(self.data.splits["train"].size)
        self.device = run_trainer(module, self.data, self.tracked, callbacks, epochs, **arguments).strategy.root_device

    def finish(self, best: Checkpoint | None = None) -> Predictor:
        """Calibrate the best weights, which a fit that ran to its end in this process has at hand."""
        best = best or self.tracked.best or {}
        load_weights(self.model, best)
        options = self.procedure.calibration
        predictor = Predictor(self.model.to(self.device), options.samples or DEFAULT_SAMPLES, self.procedure.seed)
        predictor.origin = origin_of(best) | self.origin
        predictor.training_data, predictor.provenance = self.data, self.provenance
        prediction, labels = predictor.calibrate_on(self.data, **vars(replace(options, samples=None)))
        progress = self.tracked.progress
        scores = validation_scores(prediction.probabilities, labels, predictor.target)
        self.metrics |= predictor.facts() | prefixed("val", scores)
        self.metrics |= {"best_step": best["global_step"], "train_seconds": progress.seconds}
        weights = self.procedure.recipe.class_weights(self.data)
        self.metrics["class_weight_ratio"] = 1.0 if weights is None else float(weights.max() / weights.min())
        self.metrics |= {f"{name}/images": self.data.splits[name].size for name in ("train", "val", "calibration")}
        self.metrics |= {"excluded_as_leaks": self.data.leaks, "batch_size": self.images_per_batch}
        if self.finetuned_share:
            self.metrics["finetuned_share"] = self.finetuned_share
        self.metrics["images_seen"] = progress.batches * self.images_per_batch
        self.metrics |= {key: value for row in progress.history[-1:] for key, value in row.items() if key == "train/kl"}
        return predictor
