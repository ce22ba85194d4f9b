"""The checkpoint that a task works on, under the settings that the command gives."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from capsnets.devices import choose_device
from capsnets.evaluation.external import open_external
from capsnets.evaluation.result import TestSet
from capsnets.training.calibrating import calibrate_on
from capsnets.training_data import find_training_data, split_for_checkpoint, stored_options
from capsnets.uncertainty.calibration import Calibration, require_operating_point
from capsnets.uncertainty.cautions import unsupported_risks
from capsnets.uncertainty.ensemble import combine
from capsnets.uncertainty.options import DEFAULT_SAMPLES, FIXED_BY_FITTING
from capsnets.uncertainty.predictor import Predictor
from datamodules.discover.inputs import labelled_input
from datamodules.manifest import Manifest
from datamodules.options import READING_SETTINGS, DataOptions
from datamodules.pipeline import build_manifest, build_split_manifest
from experiments.config.schema import Config, DataSettings, ModelSettings
from experiments.config.tree import Tree, as_path, flatten, to_tree, with_values
from experiments.console import describe_error
from experiments.runs.run import Run

log = logging.getLogger(__name__)

_OF_THIS_MACHINE = "download", "download_timeout", "cache_dir", "kaggle_dataset"
_OF_INPUTS = (
    "csv",
    "columns",
    "sample",
    "sequences",
    "masks",
    "covariates",
    "use_tables",
    "find_groups",
    "group_level",
    "group_pattern",
    "dicom_groups",
)
_OPERATING_POINT = "sensitivity", "specificity"


def _given_data(config: Config) -> Tree:
    """The options under `data` that the user or a preset chose, by their dotted names, and those of this machine."""
    flat = flatten(to_tree(config.data))
    given = {key for key in flat if {f"data.{key}", f"data.{key.partition('.')[0]}"} & config.given}
    return {key: flat[key] for key in (*given, *_OF_THIS_MACHINE) if key != "epochs"}


@dataclass
class TrainedModel:
    """Only the settings in `config.given` take precedence over the checkpoints'."""

    predictor: Predictor
    config: Config

    @property
    def is_mixed(self) -> bool:
        """Whether it is an ensemble whose models were trained on different splits."""
        return len(self.predictor.models) > 1 and bool(self._stored) and "fingerprint" not in self._stored

    @property
    def _stored(self) -> Tree:
        stored = self.predictor.origin.get("data", {})
        return dict(stored) if "name" in stored else {}

    def _with_given(self, options: DataOptions) -> DataOptions:
        return self.predictor.options_alike(DataOptions(**with_values(to_tree(options), _given_data(self.config))))

    def find_training_data(self) -> Manifest | None:
        """Where the user points, since the images may have moved, or else where they were."""
        given = _given_data(self.config)
        here = {key: given[key] for key in _OF_THIS_MACHINE}
        moved = {key: given[key] for key in ("root", "csv") if key in given}
        found = moved and find_training_data(self.predictor, here | moved)
        return found or find_training_data(self.predictor, here)

    def open_data(self) -> Manifest:
        """Opens the data set that the user named, and else the checkpoint's own, with its split."""
        config = self.config
        if "data" not in config.given and not self._stored:
            raise ValueError("The checkpoint does not say what it was trained on. Name the data set with data=.")
        if "data" in config.given and config.data.name != self._stored.get("name"):
            return build_split_manifest(self._with_given(DataOptions(name=config.data.name, root=config.data.root)))
        given = _given_data(config)
        place = {key: given[key] for key in ("root", "csv", *_OF_THIS_MACHINE) if key in given}
        stored = stored_options(self.predictor, place)
        asked = self._with_given(stored)
        if asked.changed(list(given.keys() & vars(stored).keys()), stored):
            return build_split_manifest(replace(asked, split_as=None))
        training = find_training_data(self.predictor, place)
        if training and not {"root", "csv"} & given.keys():
            return training
        # splits.csv leads to the model's own images wherever they are, but the user may have named others.
        named = build_manifest(asked)
        if training and np.isin(training.pictures.digests, named.pictures.digests).all():
            return training
        return split_for_checkpoint(self.predictor, named)

    def open_external(self) -> TestSet:
        config = self.config
        inputs = config.require("input", "FOLDER")
        if len(inputs) > 1:
            raise ValueError(f"task={config.task} takes one folder or table as input. Sweep over several with -m.")
        if config.data.name != "folder" and "data" in config.given:
            raise ValueError(f"Both data={config.data.name} and input= name the images to score. Give one of them.")
        options, _ = labelled_input(DataOptions(**with_values({}, _given_data(config))), as_path(inputs[0]))
        return open_external(self.predictor, options, None, config.eval.class_map)

    def was_trained_on(self, data: Manifest) -> bool:
        return self._stored.get("fingerprint") == data.fingerprint

    def require_training_data(self) -> Manifest:
        if self.is_mixed:
            raise ValueError(
                "The ensemble's models have different splits, so no image is held out from all. Give input=."
            )
        if not self._stored:  # saved with no record of its data, so the user's word is all there is
            return self.open_data()
        if (data := self.find_training_data()) is None:
            raise ValueError(
                "The images that this model was trained on are no longer at their place as they were. "
                "Point data.root to them, or use a finished run's best.ckpt, which needs none."
            )
        return data

    def ensure_calibrated(self) -> None:
        """An ensemble, or a checkpoint other than a finished run's best, is calibrated on the spot."""
        if not self.predictor.is_calibrated:
            data = self.require_training_data()
            log.info("No calibration is stored for this model, so it is fitted now on its own validation images.")
            options = replace(self.config.uncertainty, fitted_as=self.predictor.calibration.options.fitted_as)
            calibrate_on(self.predictor, data, **vars(options))

    def calibrate_if_possible(self) -> None:
        if self.predictor.is_calibrated:
            self.predictor.warn_of_thin_calibration()
            return
        self.config = replace(self.config, data=replace(self.config.data, download=False))
        try:
            self.ensure_calibrated()
        except (ValueError, OSError) as error:
            log.warning(
                "This model has no calibration, and none could be fitted, so every image is referred and none is "
                f"flagged as OOD. ({describe_error(error)})"
            )

    def read_as_given(self) -> None:
        """Files of `input` are read as the training images were, but for the options that the user gives."""
        chosen = {key.partition(".")[0] for key in _given_data(self.config)}
        self.predictor.input_options = {
            key: getattr(self.config.data, key) for key in (*_OF_INPUTS, *READING_SETTINGS) if key in chosen
        }

    def require_supported_risk(self) -> None:
        """A risk that a checkpoint brings only warns: its training was not lost over it."""
        is_asked = "uncertainty.risk" in self.config.given and self.predictor.is_calibrated
        if is_asked and (reason := unsupported_risks(self.predictor.questions)):
            raise ValueError(reason)

    def start(self, run: Run, data: Manifest | None = None) -> None:
        """Start a run about this model. Its metrics join the training run's in tables if they are of the same data."""
        predictor = self.predictor
        joins = data is not None and self.was_trained_on(data) and "scores" in predictor.origin  # last.ckpt has none
        spec = dict(predictor.models[0].spec)
        fixed = {"name": spec.pop("name"), "region": spec.pop("region"), "backend": run.config.model.backend}
        fixed["pooling"] = spec.pop("pooling", None)
        run.config = replace(run.config, model=ModelSettings(**fixed, options=spec))
        if data is not None:
            run.config = replace(run.config, data=DataSettings(**vars(data.options)))
        run.start(tags=[predictor.name], trained_run=predictor.origin.get("run_id") if joins else None)
        run.add_metrics({"params": predictor.count_parameters()})


def _with_given_options(calibration: Calibration, config: Config) -> Calibration:
    given = {k: v for k, v in vars(config.uncertainty).items() if f"uncertainty.{k}" in config.given and k != "samples"}
    if given.keys() & set(_OPERATING_POINT) or given.get("positive", "") is None:
        given = dict.fromkeys(_OPERATING_POINT) | given
    for name in FIXED_BY_FITTING:
        fitted = getattr(calibration.options, name)
        if given.pop(name, fitted) != fitted and config.task != "calibrate":
            raise ValueError(f"Another uncertainty.{name} needs a new calibration. Give it to task=calibrate first.")
    changed = calibration.with_options(**given)
    if "risk_confidence" in given and changed.options.risk is None:
        raise ValueError("uncertainty.risk_confidence is of a risk. Name one, as in uncertainty.risk=0.02.")
    return changed


def load_trained(config: Config) -> TrainedModel:
    paths = config.require("ckpt", "RUN/checkpoints/best.ckpt")
    members = [Predictor.load(as_path(path), backend=config.model.backend) for path in paths]
    predictor = members[0] if len(members) == 1 else combine(members)
    predictor.to(choose_device(config.trainer.accelerator))
    predictor.samples = config.uncertainty.samples or predictor.calibration.options.samples or DEFAULT_SAMPLES
    predictor.seed = config.seed if "seed" in config.given else predictor.seed
    if predictor.is_calibrated:
        predictor.calibration = _with_given_options(predictor.calibration, config)
        require_operating_point(predictor.calibration.options, predictor.target)
    if config.task != "calibrate":
        _ = predictor.thresholds  # refuses those that cannot be had
    trained = TrainedModel(predictor, config)
    trained.read_as_given()
    return trained
