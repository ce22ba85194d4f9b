"""The trained model that a task works on, and the data that it was trained on."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from capsnets.checkpoint import read_checkpoint, restore_model
from capsnets.models import Classifier
from capsnets.uncertainty import Prediction, Predictor
from capsnets.uncertainty.predictor import stored_calibration
from datamodules import ImageDataModule
from datamodules.sets.covid import PUBLISHED
from experiments.machine import choose_device
from experiments.reporting.page import Page
from experiments.run import Run
from experiments.settings import Config, as_list, as_path, data_options, required
from experiments.training.fit import STORED_DATA_KEYS

log = logging.getLogger(__name__)

CALIBRATION_SETTINGS = "coverage", "sets", "ood_score", "ood_keep"
DEFAULT_SAMPLES, PREDICTION_SAMPLES = 20, 100
_DENSITY_IMAGES = 10_000


def calibrate(predictor: Predictor, data: ImageDataModule, settings: Config) -> tuple[Prediction, Any]:
    splits = data.splits
    chosen = {key: settings[key] for key in CALIBRATION_SETTINGS}
    return predictor.calibrate(splits["train"].sample(_DENSITY_IMAGES), splits["val"], splits["calibration"], **chosen)


def warn_of_data(page: Page, data: ImageDataModule) -> None:
    if data.options.name == "covid":
        page.warnings.append(
            "In this X-ray set, class and hospital are confounded: a network scores well from the images' borders "
            "alone. Run experiment=shortcut_audit before you trust a score."
        )
        if len(data.source.labels) != sum(PUBLISHED.values()):
            page.warnings.append("This is not the whole published set, so scores are not comparable with the paper's.")


@dataclass
class Subject:
    """`typed` are the keys of the user's overrides, which alone take precedence over the checkpoint."""

    predictor: Predictor
    checkpoints: list[dict[str, Any]]
    config: Config
    typed: Collection[str]

    @property
    def model(self) -> Classifier:
        return self.predictor.models[0]

    @property
    def name(self) -> str:
        names = [model.spec["name"] for model in self.predictor.models]
        return names[0] if len(names) == 1 else f"ensemble of {', '.join(names)}"

    @property
    def stored_data(self) -> Config:
        return dict(self.checkpoints[0].get("data", {}))

    @property
    def bit_depth(self) -> int | None:
        return self.config["data"]["bit_depth"] or self.stored_data.get("bit_depth")

    def _module(self, data: Config) -> ImageDataModule:
        channels, size = self.model.input
        data = self.config["data"] = data | {"channels": channels, "image_size": size}  # for the run's config.yaml
        module = ImageDataModule(data_options(data))
        if module.classes != self.model.classes:
            raise ValueError(
                f"The checkpoint is for other classes ({', '.join(self.model.classes)}) than {data['name']} has "
                f"({', '.join(module.classes)}). Choose the data that it was trained on, or use task=predict."
            )
        return module

    def _stored_options(self) -> Config:
        given, stored = self.config["data"], self.stored_data
        options = given | {key: stored[key] for key in STORED_DATA_KEYS if key in stored}
        if options["name"] != "folder" and not Path(options["root"] or ".").exists():  # trained on another machine
            options["root"] = given["root"]
        return options

    @cached_property
    def data(self) -> ImageDataModule:
        """The checkpoint's own set and split, with what the user overrode."""
        given, stored = self.config["data"], self.stored_data
        if "data" not in self.typed and not stored:
            raise ValueError("The checkpoint does not say what it was trained on. Name the set with data=.")
        if "data" in self.typed and given["name"] != stored.get("name"):
            return self._module(given)
        overridden = {key: value for key, value in given.items() if f"data.{key}" in self.typed}
        if "root" in overridden and given["name"] == "folder":
            overridden["csv"] = given["csv"]
        return self._module(self._stored_options() | overridden)

    @property
    def has_own_data(self) -> bool:
        return all(part.get("data", {}).get("fingerprint") == self.data.fingerprint for part in self.checkpoints)

    def ensure_calibrated(self) -> None:
        """An ensemble, or a checkpoint other than a finished run's best, is calibrated on the spot."""
        if self.predictor.is_calibrated:
            return
        if any(
            part.get("data", {}).get("fingerprint") != self.stored_data.get("fingerprint") for part in self.checkpoints
        ):
            raise ValueError("The ensemble's models were trained on different data or splits. Train them on one.")
        log.info("No calibration is stored for this model, so it is fitted now on the validation images.")
        calibrate(self.predictor, self.data, self.config["uncertainty"])

    def start(self, run: Run, title: str, data: ImageDataModule | None = None) -> None:
        """Start a run about this model. Its metrics join the training run's in tables if they are of the same data."""
        joins = data is not None and len(self.checkpoints) == 1 and self.has_own_data
        joins = joins and "training" not in self.checkpoints[0]  # last.ckpt is not the model that the tables show
        run.config["model"] = self.model.spec | {"backend": run.config["model"]["backend"]}
        run.start(tags=[self.name], trained_run=self.checkpoints[0].get("run_id") if joins else None)
        run.page.title = f"{title}: {self.name}" + (f" on {data.options.name}" if data else "")
        parameters = sum(model.count_parameters() for model in self.predictor.models)
        run.page.subtitle = f"{parameters:,} parameters. " + (data.describe() if data else "")
        run.add_metrics({"params": parameters})
        if data:
            warn_of_data(run.page, data)
            if not self.has_own_data:
                warning = "These images, or their split, differ from training's: test images may have been trained on."
                log.warning(warning)
                run.page.warnings.append(warning)


def load_subject(config: Config, typed: Collection[str], ensemble: bool = False) -> Subject:
    paths = as_list(required(config, "ckpt", "RUN/checkpoints/best.ckpt"))
    if len(paths) > 1 and not ensemble:
        raise ValueError(f"task={config['task']} takes one checkpoint, not a list.")
    checkpoints = [read_checkpoint(as_path(path)) for path in paths]
    device, settings = choose_device(config["trainer"]["accelerator"]), config["uncertainty"]
    models = [restore_model(checkpoint, config["model"]["backend"]).to(device) for checkpoint in checkpoints]
    calibration = stored_calibration(checkpoints[0]) if len(paths) == 1 else None
    if calibration:
        overridden = {key: settings[key] for key in CALIBRATION_SETTINGS if f"uncertainty.{key}" in typed}
        calibration = replace(calibration, **overridden)
    samples = settings["samples"] or (PREDICTION_SAMPLES if config["task"] == "predict" else DEFAULT_SAMPLES)
    if ignored := [key for key in typed if key.partition(".")[0] in ("model", "recipe") and key != "model.backend"]:
        log.warning(f"The checkpoint fixes the model, so these are ignored: {', '.join(sorted(ignored))}.")
    return Subject(Predictor(models, samples, config["seed"], calibration), checkpoints, config, typed)
