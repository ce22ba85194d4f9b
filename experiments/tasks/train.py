"""task=train: fit a model, calibrate its best checkpoint, and test that."""

import importlib
import logging
import time
from typing import Any

import torch

from capsnets.checkpoint import read_checkpoint, restore_model, write_atomically, write_checkpoint
from capsnets.metrics import prefixed, score
from capsnets.models import Classifier
from capsnets.uncertainty import Predictor
from datamodules import ImageDataModule
from datamodules.batches import Split
from experiments.files import write_csv
from experiments.reporting import plots
from experiments.reporting.page import Picture
from experiments.run import Run
from experiments.settings import as_list
from experiments.subject import DEFAULT_SAMPLES, Subject, calibrate, warn_of_data
from experiments.tasks import eval as evaluation
from experiments.training.fit import Training
from experiments.training.processes import helpers

log = logging.getLogger(__name__)

_TIMED_IMAGES = 1024


def require_same_data(run: Run, data: ImageDataModule) -> None:
    if run.record.get("data", data.fingerprint) != data.fingerprint:
        raise ValueError(f"The images have changed since {run.folder} was started. Restore them, or use another out=.")


@torch.no_grad()
def _inference_rate(model: Classifier, split: Split) -> float:
    """Images a second for one forward pass, at the posterior mean."""
    device = next(model.parameters()).device
    model(split.take(slice(split.batch_size))[0].to(device)).cpu()
    start = time.perf_counter()
    for images, _ in split:
        model(images.to(device)).cpu()
    return split.size / (time.perf_counter() - start)


def _fit(run: Run, training: Training) -> None:
    history, settings = training.progress.history, run.config["trainer"]

    def on_epoch(row: dict[str, float]) -> None:
        write_csv(run.folder / "metrics.csv", history)
        run.tracker.log(row, int(row["step"]))

    if training.progress.step:
        log.info(f"Resuming after step {training.progress.step:,} of {training.stop:,}.")
    if training.progress.step < training.stop:
        with helpers(run.folder, settings["devices"], settings["threads"]) as peers:
            training.fit(peers, on_epoch)
    curves = plots.curves({training.model.spec["name"]: [history]})
    write_atomically(run.folder / "curves.png", curves)
    caption = f"The checkpoint with the best validation {settings['monitor'].replace('_', ' ')} is the one tested."
    run.page.add("Training", Picture("curves", curves, caption))


def _calibrated_best(run: Run, training: Training) -> tuple[Subject, dict[str, Any]]:
    config, checkpoint = run.config, read_checkpoint(training.checkpoints.best)
    model = restore_model(checkpoint, config["model"]["backend"]).to(training.device)
    predictor = Predictor(model, config["uncertainty"]["samples"] or DEFAULT_SAMPLES, config["seed"])
    prediction, labels = calibrate(predictor, training.data, config["uncertainty"])
    write_checkpoint(checkpoint | predictor.calibration_state(), training.checkpoints.best)
    run.tracker.checkpoint(training.checkpoints.best)
    subject = Subject(predictor, [checkpoint], config, run.typed)
    subject.data = training.data
    metrics = prefixed("val", score(prediction.probabilities, labels, model.classes))
    return subject, metrics | {"best_step": checkpoint["global_step"]}


def perform(run: Run) -> None:
    config = run.config
    for key in "ckpt", "input":
        if config[key] is not None:
            raise ValueError(f"Training takes no {key}=. Add task=eval, predict or explain, or go on with resume=DIR.")
    training = Training(config, run.folder, run.record["id"])
    data, name, parameters = training.data, config["model"]["name"], training.model.count_parameters()
    require_same_data(run, data)
    log.info(data.describe())
    log.info(f"{name}: {parameters:,} parameters, {training.stop:,} steps of {training.images_per_step} images.")
    then = as_list(config["then"])
    ood_sets = evaluation.ood_sets(config, data, default="eval" in then)
    run.start(data=data.fingerprint)
    run.page.title = f"{name} on {data.options.name}"
    run.page.subtitle = f"{parameters:,} parameters, seed {config['seed']}, {run.record['hardware']}. {data.describe()}"
    warn_of_data(run.page, data)

    _fit(run, training)
    log.info("Calibrating and testing the best checkpoint.")
    subject, metrics = _calibrated_best(run, training)
    test, progress = data.splits["test"], training.progress
    metrics |= {"images_seen": progress.step * training.images_per_step, "train_seconds": progress.seconds}
    metrics |= {key: value for key, value in progress.history[-1].items() if key == "train/kl"}
    metrics["test/majority_accuracy"] = float((test.labels == data.class_counts("train").argmax()).double().mean())
    metrics["test/images_per_second"] = _inference_rate(subject.model, test.sample(_TIMED_IMAGES))
    run.add_metrics({"params": parameters} | metrics)
    evaluation.assess(run, subject, test, ood_sets, thorough="eval" in then)
    for task in then:
        if task != "eval":
            importlib.import_module(f"experiments.tasks.{task}").add_to(run, subject)
    evaluation.summarise(run)
    log.info(f"Checkpoint: {training.checkpoints.best}")
