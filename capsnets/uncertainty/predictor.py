"""One or more models, sampled and calibrated."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from torch import Tensor

from capsnets.checks import require_count
from capsnets.evaluation.decisions import anonymous_answers, decided_at
from capsnets.evaluation.ood import ood_scores
from capsnets.evaluation.table import answer_columns, scorable
from capsnets.features import cached_features
from capsnets.formats import checkpoint as files
from capsnets.layers.backbone import Backbone
from capsnets.layers.stochastic import is_stochastic
from capsnets.models import Classifier
from capsnets.models.base import stem_owners
from capsnets.provenance import Provenance
from capsnets.uncertainty.calibrating import Batches, fit_calibration
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut
from capsnets.uncertainty.cautions import cautions, decision_rule
from capsnets.uncertainty.density import encode_for_all, features_of
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.prediction import Draws, Prediction, interpret
from capsnets.uncertainty.shift import ShiftTest
from capsnets.uncertainty.tabulate import tabulate, with_unreadable
from capsnets.uncertainty.thresholds import Thresholds, choose_point, find_thresholds, least_coverages
from datamodules.inputs import InputImage, list_inputs, read_all, read_inputs
from datamodules.options import READING_SETTINGS
from datamodules.progress import progress
from datamodules.reading.image import ImageReader

if TYPE_CHECKING:
    from capsnets.explain.explanation import Explanation
    from datamodules.module import ImageDataModule

log = logging.getLogger(__name__)

_BATCH = 64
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
        self._thresholds: tuple[Calibration, Thresholds] | None = None
        for model in self.models[1:]:
            if (model.classes, model.input) != (self.classes, self.input):
                raise ValueError(
                    f"An ensemble's models must share classes and image shape, and one has other classes or another "
                    f"shape: {model.classes}, {model.input} against {self.classes}, {self.input}."
                )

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
        return f"Predictor({self.name}, {self.input.size} pixels, {state}; classes: {', '.join(self.classes)})"

    @property
    def is_calibrated(self) -> bool:
        return self.calibration.is_fitted

    @property
    def thresholds(self) -> Thresholds:
        if self._thresholds is None or self._thresholds[0] is not self.calibration:
            self._thresholds = self.calibration, find_thresholds(self.calibration, self.classes)
        return self._thresholds[1]

    @cached_property
    def reader(self) -> ImageReader:
        """Reads a file as the training images were read."""
        return ImageReader.of(self.origin.get("data", {}))

    def read_alike(self, data: "ImageDataModule") -> "ImageDataModule":
        """The same images, read as the training images were, wherever their own options do not say."""
        stored = self.origin.get("data", {})
        reading = {key: stored[key] for key in READING_SETTINGS if key in stored and not data.options.changed([key])}
        return data.with_options(**reading, image_size=self.input.size, channels=self.input.channels)

    @torch.no_grad()
    def draw(self, images: Tensor, sample: bool = True, layers: str | None = None) -> Draws:
        logits: list[Tensor] = []
        evidence = []
        features = []
        # Members get equal weight: beside a stochastic one, a deterministic one is repeated.
        repeats = self.samples if sample and any(is_stochastic(model) for model in self.models) else 1
        layers = layers or self.calibration.options.layers
        encoded = encode_for_all(self.models, stem_owners(self.models), images, layers)
        for member, (model, (stem, statistics)) in enumerate(zip(self.models, encoded, strict=True)):
            mean = model.classify(stem)
            evidence.append(mean.logits.amax(1))
            features.append(features_of(mean, statistics).cpu())
            if sample and is_stochastic(model):
                logits += model.sample(stem, repeats, self.seed + member).unbind()
            else:
                logits += [mean.logits] * repeats
        return Draws(torch.stack(logits).float().cpu(), torch.stack(evidence).mean(0).float().cpu(), features)

    def draw_all(self, batches: Batches, sample: bool = True, layers: str | None = None) -> tuple[Draws, Tensor]:
        """The draws and the labels of all batches."""
        shown = progress(batches, "Predicting", unit="batch")
        draws, labels = zip(*((self.draw(images, sample, layers), own.cpu()) for images, own in shown), strict=True)
        logits, evidence, features = zip(*draws, strict=True)
        members = [torch.cat(member) for member in zip(*features, strict=True)]
        return Draws(torch.cat(logits, 1), torch.cat(evidence), members), torch.cat(labels)

    def interpret(self, draws: Draws) -> Prediction:
        return interpret(draws, self.calibration, self.thresholds)

    def answers(self, batches: Batches) -> pd.DataFrame:
        """A row for each image, with all that the scores are computed from."""
        return tabulate(self, self.draw_all(batches)[0])

    def __call__(self, images: Any) -> Prediction:
        """The answer as tensors, for floats [batch, channels, size, size] in [0, 1] or what `predict` takes."""
        if not isinstance(images, Tensor):
            images = read_all(list(list_inputs(images)), self.reader, *self.input)
        return self.interpret(self.draw(images))

    @property
    def _columns(self) -> list[str]:
        return answer_columns(self.classes) + ["threshold"] * bool(self.thresholds.operating_point)

    def predict_images(self, images: Tensor, names: Sequence[str], shift: ShiftTest | None = None) -> pd.DataFrame:
        draws = self.draw(images)
        prediction = self.interpret(draws)
        if shift:
            shift.add(prediction)
        table = tabulate(self, draws, prediction).assign(path=pd.Series(names, dtype=object))
        return table[self._columns]

    def predict_batches(self, inputs: Iterator[InputImage], shift: ShiftTest) -> Iterator[pd.DataFrame]:
        """`predict`'s table in parts, so that images are never held beyond their batch."""
        inputs = iter(progress(inputs, "Predicting", unit="image"))
        while batch := list(itertools.islice(inputs, _BATCH)):
            images, errors = read_inputs(batch, self.reader, *self.input)
            table = pd.DataFrame(columns=self._columns)
            if images:
                names = [batch[position].name for position in images]
                table = self.predict_images(torch.stack(list(images.values())), names, shift).set_axis(list(images))
            yield with_unreadable(table, [image.name for image in batch], errors)

    def predict(self, data: Any) -> pd.DataFrame:
        """Classify images, and say which of them a person should look at.

        Args:
            data: A file, a folder, a list of those, a table or DataFrame of paths, one image or several in memory,
                a Dataset, or an `ImageDataModule`, whose test images are taken. Labels are not needed.

        Returns:
            A row for each image, with the columns of predictions.csv. A file that cannot be read has an `error`.
        """
        shift = ShiftTest(self.calibration)
        table = pd.concat(self.predict_batches(list_inputs(data), shift), ignore_index=True)
        if unreadable := table["error"].notna().sum():
            log.warning(f"{unreadable:,} of the images could not be read. The column error says why.")
        if (found := shift.result()) and found.is_found:
            log.warning(found.warning)
        return table

    def explain(self, data: Any, target: str | None = None, method: str | None = None) -> "Explanation":
        """Draw heat maps of what speaks for a class.

        Args:
            data: Anything that `predict` takes.
            target: The class to explain. The default is each image's predicted class.
            method: One of `capsnets.explain.attribute`. The default is the relevance path for a capsule network, and
                Integrated Gradients for any other, on the cells of a pretrained backbone or on the pixels.

        Returns:
            The `heatmaps`, `pictures` and `predictions`. It shows itself in a notebook, and `save` writes that figure.
        """
        from capsnets.explain.cases import explain_inputs

        return explain_inputs(self, list(list_inputs(data)), target, method)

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

    def decided_out_of_fold(self, table: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
        """One fold's predictions, at the operating point that the `others` give."""
        options = self.calibration.options
        point = choose_point(options, HeldOut(**anonymous_answers(others)), self.classes)
        return decided_at(table, (self.classes.index(str(options.positive)), point.threshold)) if point else table

    def warn_of_thin_calibration(self) -> None:
        for caution in cautions(self.calibration, self.classes):
            log.warning(caution)

    @property
    def decision_rule(self) -> str:
        return decision_rule(self.calibration, self.classes)

    def keep_test(self, metrics: Mapping[str, Any], predictions: pd.DataFrame) -> None:
        """Its own test goes into its checkpoint, without names, to set beside another site's."""
        own = {key: value for key, value in metrics.items() if key.startswith("test/") and "second" not in key}
        self.origin["scores"] = own | {"options": vars(self.calibration.options)}
        self.origin["answers"] = anonymous_answers(predictions)

    def count_parameters(self) -> int:
        return sum(map(torch.numel, {own for model in self.models for own in model.parameters()}))

    def facts(self) -> dict[str, float]:
        """The keys of metrics.json that are of the model and its calibration, and not of its answers."""
        calibration, thresholds = self.calibration, self.thresholds
        facts: dict[str, float] = {"params": self.count_parameters()}
        facts |= {"temperature": calibration.temperature, "conformal/target": calibration.options.coverage}
        if self.is_calibrated:
            overall, by_class = least_coverages(calibration, len(self.classes))
            facts |= {"conformal/least_coverage": overall, "conformal/least_class_coverage": min(by_class)}
        if thresholds.operating_point is not None:
            facts["operating_point/threshold"] = thresholds.operating_point[1]
        if calibration.options.risk is not None:
            facts["risk/target"] = calibration.options.risk
            if thresholds.least_confidence is not None and thresholds.least_confidence <= 1:
                facts["risk/least_confidence"] = thresholds.least_confidence
        return facts
