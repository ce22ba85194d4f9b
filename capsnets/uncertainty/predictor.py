"""One or more models, sampled and calibrated."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from torch import Tensor

from capsnets.checks import require_choice, require_count
from capsnets.formats import checkpoint as files
from capsnets.layers.backbone import Backbone
from capsnets.models import Classifier
from capsnets.predictions.decisions import anonymous_answers
from capsnets.predictions.table import ood_scores, scorable
from capsnets.provenance import Provenance
from capsnets.samples import covariates_of, is_pooled
from capsnets.targets import target_of
from capsnets.training.features import cached_features
from capsnets.uncertainty.calibrating import Batches, fit_calibration
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut
from capsnets.uncertainty.cautions import cautions, decision_rule, referral_rule
from capsnets.uncertainty.drawing import Draws, draw, joined_draws
from capsnets.uncertainty.groups import GroupPooling, answer_groups, for_groups
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.predicting import Answered, answer_batch, answer_images, list_samples, predict_batches
from capsnets.uncertainty.prediction import Prediction, interpret
from capsnets.uncertainty.questions import Question, questions_of
from capsnets.uncertainty.shift import ShiftTest
from capsnets.uncertainty.tabulate import tabulate
from capsnets.uncertainty.thresholds import Thresholds, least_coverages
from datamodules.load.stream import ReadSample, read_sample
from datamodules.options import BY_SERIES, NO_COLUMN, READING_SETTINGS
from datamodules.progress import progress
from datamodules.read.image import ImageReader

if TYPE_CHECKING:
    from capsnets.explain.explanation import Explanation
    from datamodules.load.module import ImageDataModule

log = logging.getLogger(__name__)

_DENSITY_IMAGES = 10_000  # more training images add time, and nothing else
_DENSITY_IMAGES_OF_BACKBONES = 2048  # each costs more here than in training


class Predictor:
    """A trained model with its calibration. It averages draws of the weights, the same for every image.

    Args:
        models: One model, or several with the same classes and image shape, as an ensemble.
        samples: The number of draws. The default is the number that the calibration was fitted with, or 100.
        seed: Decides the draws. The default is the calibration's, or 0.
        calibration: Another predictor's. Without one, every image is referred until `calibrate` is called.
    """

    def __init__(
        self,
        models: Classifier | Sequence[Classifier],
        samples: int | None = None,
        seed: int | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.calibration = calibration or Calibration()
        self.samples = (self.calibration.options.samples or 100) if samples is None else samples
        self.seed = self.calibration.seed if seed is None else seed
        require_count("samples", self.samples)
        self.origin: dict[str, Any] = {}  # what its checkpoint says of the run and the data; `save` keeps it
        self.provenance = Provenance()  # paths and patient ids, which `save` does not keep
        self.training_data: ImageDataModule | None = None  # once it is at hand
        self.models = [model.eval() for model in ([models] if isinstance(models, Classifier) else models)]
        self.classes = self.models[0].classes
        self.input = self.models[0].input
        self.target = target_of(self.models[0])
        self.input_options: dict[str, Any] = {}  # of `DataOptions`: how new files form samples and groups
        self._questions: tuple[Calibration, list[Question]] | None = None
        for model in self.models[1:]:
            if (model.classes, model.input) != (self.classes, self.input):
                raise ValueError(
                    f"An ensemble's models must share classes and image shape, and one has other classes or another "
                    f"shape: {model.classes}, {model.input} against {self.classes}, {self.input}."
                )
        if len({(is_pooled(own), target_of(own).are_findings, *covariates_of(own)) for own in self.models}) > 1:
            raise ValueError("An ensemble's models must take the same samples and covariates. Train them on one set.")

    @classmethod
    def load(cls, path: str | Path, samples: int | None = None, seed: int | None = None, backend: str = "auto") -> Self:
        """Read a checkpoint's model or ensemble, with its calibration, onto the CPU."""
        checkpoint = files.read_checkpoint(path)
        predictor = cls(files.restore_models(checkpoint, backend), samples, seed, Calibration.stored_in(checkpoint))
        predictor.origin = files.origin_of(checkpoint)
        predictor.provenance = Provenance.beside(Path(path).expanduser().absolute(), predictor.origin)
        return predictor

    def save(self, path: str | Path) -> None:
        """Write the models and their calibration to one file, which `load` and the command line's `ckpt=` read."""
        for model in self.models:
            files.require_registered(model)
        calibration = replace(self.calibration.with_options(samples=self.samples), seed=self.seed)
        parts = {name: vars(part) if is_dataclass(part) else part for name, part in vars(calibration).items()}
        files.write_checkpoint(self.origin | files.pack_ensemble(*self.models) | {"calibration": parts}, path)

    def save_in_run(self, folder: Path) -> Path:
        """As a run's best.ckpt, with its provenance beside it."""
        self.provenance.write(folder, self.origin)
        self.save(path := folder / "checkpoints" / "best.ckpt")
        return path

    def to(self, device: str | torch.device) -> Self:
        """Move the networks to a device. Answers still arrive on the CPU."""
        self.models = [model.to(device) for model in self.models]
        return self

    @property
    def name(self) -> str:
        names = [model.spec.get("name", type(model).__name__) for model in self.models]
        kinds = names if len(set(names)) > 1 else [f"{len(names)} {names[0]}"]
        return names[0] if len(names) == 1 else f"ensemble of {', '.join(kinds)}"

    def __repr__(self) -> str:
        state = "calibrated" if self.is_calibrated else "not calibrated"
        kind = "findings" if self.target.are_findings else "classes"
        return f"Predictor({self.name}, {self.input.size} pixels, {state}; {kind}: {', '.join(self.classes)})"

    @property
    def is_calibrated(self) -> bool:
        return self.calibration.is_fitted

    @property
    def unit(self) -> str:
        """What gets an answer."""
        return "sample" if is_pooled(self.models[0]) else "image"

    @property
    def questions(self) -> list[Question]:
        if self._questions is None or self._questions[0] is not self.calibration:
            self._questions = self.calibration, questions_of(self.calibration, self.target, self.unit)
        return self._questions[1]

    @property
    def group_questions(self) -> list[tuple[GroupPooling, Question]]:
        return list(map(for_groups, self.questions))

    @property
    def thresholds(self) -> Thresholds:
        """Of findings, the first one's."""
        return self.questions[0].thresholds

    @cached_property
    def reader(self) -> ImageReader:
        """Reads a file as the training images were read."""
        return ImageReader.of(self.origin.get("data", {}))

    @property
    def form(self) -> Form:
        return Form(self.reader, *self.input, is_pooled(self.models[0]), covariates_of(self.models[0]))

    @property
    def usual_sample(self) -> str | int:
        """As `data.sample`. A model of volumes takes a DICOM series as one, whatever it was trained on."""
        stored = self.origin.get("data", {}).get("sample")
        return NO_COLUMN if not self.form.is_pooled else BY_SERIES if stored in (None, NO_COLUMN) else stored

    def read_alike(self, data: "ImageDataModule") -> "ImageDataModule":
        """The same images, read as the training images were, wherever their own options do not say."""
        stored = self.origin.get("data", {})
        usual = {key: stored[key] for key in READING_SETTINGS if key in stored}
        usual |= {"sample": self.usual_sample, "covariates": list(self.form.covariates)}
        usual = {key: value for key, value in usual.items() if not data.options.changed([key])}
        if set(data.options.covariates) not in (set(), set(self.form.covariates)):
            raise ValueError("A model keeps the covariates that it was trained with. Leave data.covariates out.")
        return data.with_options(**usual, image_size=self.input.size, channels=self.input.channels)

    def draw(self, inputs: Inputs, sample: bool = True, layers: str | None = None) -> Draws:
        count = self.samples if sample else None
        return draw(self.models, inputs, count, self.seed, layers or self.calibration.options.layers)

    def draw_all(self, batches: Batches, sample: bool = True, layers: str | None = None) -> tuple[Draws, Tensor]:
        """The draws and the labels of all batches."""
        shown = progress(batches, "Predicting", unit="batch")
        draws, labels = zip(*((self.draw(images, sample, layers), own.cpu()) for images, own in shown), strict=True)
        return joined_draws(draws), torch.cat(labels)

    def interpret(self, draws: Draws) -> Prediction:
        return interpret(draws, self.target, self.questions)

    def answers(self, batches: Batches) -> pd.DataFrame:
        """A row for each sample, with all that the scores are computed from."""
        return tabulate(self, self.draw_all(batches)[0])

    def list_samples(self, data: Any) -> Iterable[InputSample]:
        return list_samples(self, data)

    def answer_samples(self, read: Sequence[ReadSample]) -> Answered:
        return answer_batch(self, read)

    def answer_images(self, images: Tensor, paths: Sequence[str]) -> pd.DataFrame:
        return answer_images(self, images, paths)

    def __call__(self, images: Any) -> Prediction:
        """The answer as tensors, for floats [batch, channels, size, size] in [0, 1] or what `predict` takes."""
        if not isinstance(images, Tensor | SampleBatch):
            images = as_inputs([read_sample(own, self.form) for own in list_samples(self, images)], self.form)
        return self.interpret(self.draw(images))

    def predict(self, data: Any, per: str = "sample") -> pd.DataFrame:
        """Classify images, and say which of them a person should look at.

        Args:
            data: A file, a folder, a list of those, a table or DataFrame of paths, one image or several in memory,
                a Dataset, or an `ImageDataModule`, whose test images are taken. Labels are not needed.
            per: What gets a row: each `sample`, each `group` (patient), or each `frame` of the samples.

        Returns:
            The table of predictions.csv, group_predictions.csv or frames.csv. An unreadable file has an `error`.
        """
        require_choice("per", per, ("sample", "group", "frame"))
        if per == "frame" and not self.form.is_pooled:
            raise ValueError("This model takes single images, so it has no frames to rank. Leave per out.")
        samples, shift = list_samples(self, data), ShiftTest(self.calibration)
        if per == "group" and not (isinstance(samples, list) and any(own.group for own in samples)):
            raise ValueError("No patients were found in the input. Give a table with a column of patients.")
        tables, frames = zip(*predict_batches(self, samples, shift), strict=True)
        table = pd.concat(tables, ignore_index=True)
        if unreadable := table["error"].notna().sum():
            log.warning(f"{unreadable:,} of the {self.unit}s could not be read. The column error says why.")
        if (found := shift.result()) and found.is_found:
            log.warning(found.warning)
        if per == "frame":
            return pd.concat([pd.DataFrame(), *frames], ignore_index=True)
        return answer_groups(self, table) if per == "group" else table

    def explain(self, data: Any, target: str | None = None, method: str | None = None) -> "Explanation":
        """Draw heat maps of what speaks for a class.

        Args:
            data: Anything that `predict` takes. Of a sample with several frames, the one that decided is drawn.
            target: The class or finding to explain. The default is each image's predicted class.
            method: One of `capsnets.explain.attribute`. The default is the relevance path for a capsule network, and
                Integrated Gradients for any other, on the cells of a pretrained backbone or on the pixels.

        Returns:
            The `heatmaps`, `pictures` and `predictions`. It shows itself in a notebook, and `save` writes that figure.
        """
        from capsnets.explain.cases import explain_inputs

        return explain_inputs(self, list_samples(self, data), target, method)

    def calibrate(
        self, train: Batches | None, val: Batches, held_out: Batches, **settings: Any
    ) -> tuple[Prediction, Tensor]:
        """Fit the calibration. `fit` has done this already.

        Args:
            train: Batches of (images, labels) for the density. With None, as at a new site, it stays as it is.
            val: Batches for the temperature and the flattening.
            held_out: Batches that have chosen nothing else, for the prediction sets and a risk. The threshold for
                unfamiliar images and an operating point use these and `val`.
            **settings: The options that `capsnets --help` lists under `uncertainty`.

        Returns:
            The prediction on `val`, and its labels.
        """
        if train is None:
            layers = self.calibration.options.layers
            if not self.calibration.novelty.density:
                raise ValueError("This model has no calibration yet, so the first one needs its training images.")
            if not self.calibration.novelty.neighbours:
                settings.setdefault("ood_score", "density")
            if settings.setdefault("layers", layers) != layers:
                raise ValueError("A density of other layers needs the training images. Calibrate on those first.")
        self.samples = settings.pop("samples", None) or self.samples
        options = CalibrationOptions(**settings, samples=self.samples)
        self.calibration, draws, labels = fit_calibration(self, train, val, held_out, options)
        self.warn_of_thin_calibration()
        return self.interpret(draws), labels

    def calibrate_on(self, data: "ImageDataModule", **settings: Any) -> tuple[Prediction, Tensor]:
        """`calibrate` on a datamodule's `train`, `val` and `calibration` splits."""
        splits = data.splits
        count = _DENSITY_IMAGES_OF_BACKBONES if isinstance(self.models[0].stem, Backbone) else _DENSITY_IMAGES
        with cached_features(self.models, data.options):
            return self.calibrate(splits["train"].sample(count), splits["val"], splits["calibration"], **settings)

    def calibrate_out_of_fold(self, predictions: pd.DataFrame, **options: Any) -> None:
        """Rest the sets, a risk and an operating point on a cross-validation, which has an answer for every image."""
        folds = HeldOut(**anonymous_answers(predictions))
        parts: dict[str, Any] = {"conformal": ConformalScores.of(folds), "operating": folds, "out_of_fold": folds}
        if len(self.models) > 1:  # the folds' own networks, so their scores say what is usual for it
            scores = ood_scores(scorable(predictions).drop_duplicates("path"))
            usual = {name: torch.tensor(scores[name]).float() for name in self.calibration.novelty.ood_scores}
            parts |= {"known": folds, "novelty": replace(self.calibration.novelty, ood_scores=usual)}
        self.calibration = replace(self.calibration, **parts).with_options(**options)
        self.warn_of_thin_calibration()

    def cautions(self, advice: bool = True) -> list[str]:
        return cautions(self.questions, self.calibration.options, advice)

    def warn_of_thin_calibration(self) -> None:
        for caution in self.cautions():
            log.warning(caution)

    @property
    def decision_rule(self) -> str:
        return decision_rule(self.questions)

    @property
    def group_decision_rule(self) -> str:
        return decision_rule([question for _, question in self.group_questions])

    @property
    def referral_rule(self) -> str:
        return referral_rule(self.questions)

    def keep_test(self, metrics: Mapping[str, Any], predictions: pd.DataFrame) -> None:
        """Its own test goes into its checkpoint, without names, to set beside another site's."""
        own = {key: value for key, value in metrics.items() if key.startswith("test/") and "second" not in key}
        self.origin["scores"] = own | {"options": vars(self.calibration.options)}
        self.origin["answers"] = anonymous_answers(predictions)

    def count_parameters(self) -> int:
        return sum(map(torch.numel, {own for model in self.models for own in model.parameters()}))

    def facts(self) -> dict[str, float]:
        """The keys of metrics.json that are of the model and its calibration, and not of its answers."""
        calibration, questions = self.calibration, self.questions
        facts: dict[str, float] = {"params": self.count_parameters()}
        facts |= {"temperature": calibration.temperature, "conformal/target": calibration.options.coverage}
        if self.is_calibrated:
            overall, by_class = zip(
                *(least_coverages(own.calibration, len(own.answers)) for own in questions), strict=True
            )
            facts |= {
                "conformal/least_coverage": min(overall),
                "conformal/least_class_coverage": min(map(min, by_class)),
            }
        for own in questions:
            if own.thresholds.operating_point is not None:
                facts[f"operating_point/threshold/{own.name}".removesuffix("/")] = own.thresholds.operating_point[1]
        if calibration.options.risk is not None:
            facts["risk/target"] = calibration.options.risk
            if (least := max(own.thresholds.least_confidence or 0 for own in questions)) <= 1:
                facts["risk/least_confidence"] = least
        return facts
