"""A calibrated model that reads files, writes tables and is kept in a checkpoint."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from capsnets.checks import require_choice
from capsnets.formats import checkpoint as files
from capsnets.models import Classifier
from capsnets.predictions import Predictions
from capsnets.provenance import Provenance
from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.calibrating import Batches, fit_calibration
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.groups import answer_groups
from capsnets.uncertainty.new_covariates import require_known_covariates, require_known_in_batches
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.predicting import answer_samples, predict_batches
from capsnets.uncertainty.prediction import Prediction
from capsnets.uncertainty.shift import ShiftTest
from datamodules.discover.covariates import with_covariates
from datamodules.discover.inputs import Precedent, is_path
from datamodules.discover.measurements import is_measurement
from datamodules.earlier.readers import reader_for
from datamodules.load.batch import Batch
from datamodules.load.stream import ReadSample, as_batch, read_sample
from datamodules.manifest import Manifest
from datamodules.options import READING_SETTINGS, DataOptions
from datamodules.pipeline import build_manifest
from datamodules.read.image import ImageReader
from datamodules.sampling import require_sampled_as, sampling_as_stored

if TYPE_CHECKING:
    from capsnets.explain.explanation import Explanation

log = logging.getLogger(__name__)


class Predictor(CalibratedModel):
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
        super().__init__(models, samples, seed, calibration)
        self.origin: dict[str, Any] = {}  # what its checkpoint says of the run and the data; `save` keeps it
        self.provenance = Provenance()  # paths and patient ids, which `save` does not keep
        self.training_data: Manifest | None = None  # once it is at hand
        self.input_options: dict[str, Any] = {}  # of `DataOptions`, for the files that it predicts
        self._predicted: Manifest | None = None  # the files of the latest `predict`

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

    def __repr__(self) -> str:
        state = "calibrated" if self.is_calibrated else "not calibrated"
        names = f"{self.target.kind}: {', '.join(self.target.explained)}"
        return f"Predictor({self.name}, {self.input.size} pixels, {state}; {names})"

    @property
    def _stored_data(self) -> dict[str, Any]:
        return dict(self.origin.get("data", {}))

    def options_alike(self, options: DataOptions) -> DataOptions:
        """Returns options that read and join files as in training, wherever the given ones do not say."""
        if options.covariates and not all(map(is_measurement, set(options.covariates) ^ set(self.covariates))):
            raise ValueError("A model keeps the covariates that it was trained with. Leave data.covariates out.")
        stored = self._stored_data
        trained = {key: stored[key] for key in READING_SETTINGS if key in stored} | dict(self.target.data_options)
        unsaid: dict[str, Any] = {key: value for key, value in trained.items() if not options.changed([key])}
        unsaid |= sampling_as_stored(stored, options, self.is_pooled) | {"covariates": self.covariates}
        unsaid |= {"image_size": self.input.size, "channels": self.input.channels}
        return replace(options, **unsaid)

    @property
    def reader(self) -> ImageReader:
        """It reads a file as the training images were read."""
        return reader_for(self.options_alike(DataOptions(**self.input_options)))

    def find_samples(self, data: Any) -> tuple[Manifest, np.ndarray]:
        """Returns the manifest of anything that `predict` takes, and the leads of the samples to answer for."""
        if hasattr(type(data), "test_dataloader"):  # Importing ImageDataModule would bring in Lightning.
            require_sampled_as(self._stored_data, data.split())
            split = with_covariates(data.split(), self.covariates)
            require_known_covariates(self.models, self.origin, split, split.leads_in("test"))
            unlabelled = replace(split, is_labelled=False, parts=None, reasons=None, copies=None)
            return replace(unlabelled, reader=self.reader), np.sort(split.leads_in("test"))
        options = self.options_alike(DataOptions(**self.input_options))
        if options.joins_files and not self.is_pooled:
            raise ValueError("This model takes single images, so leave data.sample out. Patients get an answer anyway.")
        rule, columns = self.origin.get("group_rule", {}), self._stored_data.get("columns") or {}
        manifest = build_manifest(options, data, Precedent(self.reader, self.is_pooled, self.classes, rule, columns))
        require_known_covariates(self.models, self.origin, manifest, manifest.leads)
        return manifest, manifest.leads

    def _as_predicted(self, data: Any) -> tuple[Manifest, np.ndarray] | None:
        """A path in the latest predictions stands for its whole sample, with its other files and its covariates."""
        paths = [data] if is_path(data) else data if isinstance(data, pd.Series | list | tuple) else []
        if (manifest := self._predicted) is None or not len(paths) or not all(map(is_path, paths)):
            return None
        leads = {manifest.name_of(lead): lead for lead in manifest.leads[::-1].tolist()}
        found = [leads.get(str(path)) for path in paths]
        return None if None in found else (manifest, np.array(found))

    def answer(self, samples: Sequence[ReadSample]) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        return answer_samples(self, samples)

    def __call__(self, images: Any) -> Prediction:
        """The answer as tensors, for floats [batch, channels, size, size] in [0, 1] or what `predict` takes."""
        if not isinstance(images, Tensor | Batch):
            manifest, leads = self.find_samples(images)
            images = as_batch([read_sample(manifest, lead, *self.input) for lead in leads.tolist()])
        return self.interpret(self.draw(Batch.of(images)))

    def predict(self, data: Any, per: str = "sample") -> pd.DataFrame:
        """Answer for images, and say which of them a person should look at.

        Args:
            data: A file, a folder, a list of those, a table or DataFrame of paths, one image or several in memory,
                a Dataset, or an `ImageDataModule`, whose test images are taken. Labels are not needed.
            per: What gets a row: each `sample`, each `group` (patient), or each `frame` of the samples.

        Returns:
            The table of predictions.csv, group_predictions.csv or frames.csv. An unreadable file has an `error`.
        """
        require_choice("per", per, ("sample", "group", "frame"))
        if per == "frame" and not self.is_pooled:
            raise ValueError("This model takes single images, so it has no frames to rank. Leave per out.")
        (manifest, leads), shift = self.find_samples(data), ShiftTest(self.calibration)
        if per == "group" and not any(manifest.groups or ()):
            raise ValueError("No patients were found in the input. Give a table with a column of patients.")
        _, parts, frames = zip(*predict_batches(self, manifest, leads, shift), strict=True)
        table = pd.concat([part.table for part in parts], ignore_index=True)
        self._predicted = manifest if manifest.paths else None
        if unreadable := table["error"].notna().sum():
            log.warning(f"{unreadable:,} of the {self.unit}s could not be read. The column error says why.")
        if (found := shift.result()) and found.is_found:
            log.warning(found.warning)
        if per == "frame":
            return pd.concat([pd.DataFrame(), *frames], ignore_index=True)
        return answer_groups(self, Predictions(self.target, table)).table if per == "group" else table

    def explain(self, data: Any, target: str | None = None, method: str | None = None) -> "Explanation":
        """Draw heat maps of what speaks for a class.

        Args:
            data: Anything that `predict` takes, or paths from its latest table, which stand for their samples. Of a
                sample with several frames, the one that decided is drawn.
            target: The class or finding to explain. The default is each image's predicted class.
            method: One of `capsnets.explain.attribute`. The default is the relevance path for a capsule network, and
                Integrated Gradients for any other, on the cells of a pretrained backbone or on the pixels.

        Returns:
            The `heatmaps`, `pictures` and `predictions`. It shows itself in a notebook, and `save` writes that figure.
            For volumes, `save_volumes` writes each heat map as NIfTI on its scan's grid.
        """
        from capsnets.explain.cases import explain_samples

        return explain_samples(self, *(self._as_predicted(data) or self.find_samples(data)), target, method)

    def calibrate(
        self, train: Batches | None, val: Batches, held_out: Batches, **settings: Any
    ) -> tuple[Prediction, Tensor]:
        """Fit the calibration. `fit` has done this already.

        Args:
            train: Batches of (images, labels) for the density. With None, as at a new site, it stays as it is.
            val: Batches for the temperature and the flattening.
            held_out: Batches that have chosen nothing else, for the prediction sets and a risk. The threshold for
                unfamiliar images and an operating point use these and `val`.
            **settings: The options that `capsnets --help all` lists under `uncertainty`.

        Returns:
            The prediction on `val`, and its labels.
        """
        require_known_in_batches(self.models, self.origin, val, held_out)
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
        self.calibration, validated = fit_calibration(self, train, val, held_out, options)
        self.warn_of_thin_calibration()
        return self.interpret(validated.evidence), validated.labels

    @property
    def group_decision_rule(self) -> str:
        return self.judge.group_decision_rule

    def keep_test(self, metrics: Mapping[str, Any], predictions: Predictions) -> None:
        """Its own test goes into its checkpoint, without names, to set beside another site's."""
        scores = {key: value for key, value in metrics.items() if key.startswith("test/") and "second" not in key}
        self.origin["scores"] = scores | {"options": vars(self.calibration.options)}
        self.origin["answers"] = predictions.anonymous()
