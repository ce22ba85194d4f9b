"""task=train: fit a model, calibrate its best checkpoint, and test that."""

import logging
import math
from collections.abc import Mapping

from capsnets.benchmark import inference_rate
from capsnets.evaluation.result import TestSet
from capsnets.explain.cases import target_index
from capsnets.formats.atomic import write_atomically
from capsnets.formats.checkpoint import read_checkpoint, write_checkpoint
from capsnets.layers.backbone import Backbone
from capsnets.questions.scorer import prefixed
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.subset import Subset
from datamodules.pipeline import build_split_manifest
from experiments.config.schema import Config
from experiments.reports import parts, plots
from experiments.reports.headings import page_about
from experiments.reports.page import Page, Picture
from experiments.runs.processes import joined_processes
from experiments.runs.run import Run
from experiments.runs.training import RunTraining, check_trainer, data_of_run
from experiments.tasks import eval as evaluation
from experiments.tasks import explain, export

log = logging.getLogger(__name__)

EVIDENCE = "evidence.pt"  # A study calibrates its folds from these raw predictions.
_TIMED_IMAGES = 1024
_TIMED_IMAGES_OF_SLOW_MODELS = 2  # a backbone fills a CPU with so few


def require_same_data(run: Run) -> None:
    data_of_run(run.config, run.folder)


def require_no_checkpoint(config: Config) -> None:
    for key in "ckpt", "input":
        if getattr(config, key) is not None:
            raise ValueError(f"Training takes no {key}=. Add task=eval, predict or explain, or go on with resume=DIR.")


def plan_test(training: RunTraining) -> dict[str, Subset]:
    """Checks all that comes after the fit, before it. Returns the unfamiliar images."""
    config, manifest = training.config, training.manifest
    if "explain" in config.then:
        target_index(training.spec.target.explained, config.explain.target)
    return evaluation.plan_scoring(config, training.spec.target, TestSet.of(manifest), "eval" in config.then)


def _test(run: Run, page: Page, predictor: Predictor, test: TestSet, ood: Mapping[str, Subset]) -> None:
    baselines = predictor.target.baseline_scores(Subset.of(test.manifest, "train").labels, test.images.labels)
    run.add_metrics(prefixed("test", baselines))
    model = predictor.models[0]
    is_slow = isinstance(model.stem, Backbone) and model.stem.mean.device.type == "cpu"
    timed = test.images.sample(
        math.ceil((_TIMED_IMAGES_OF_SLOW_MODELS if is_slow else _TIMED_IMAGES) / test.images.mean_frames)
    )
    run.add_metrics({"test/images_per_second": inference_rate(model, timed)})
    result = evaluation.score(run, page, predictor, test, ood)
    if (evidence := result.by_sample.evidence) and predictor.calibration.options.awaits_folds:
        write_checkpoint(evidence._asdict(), run.folder / EVIDENCE)
    predictor.keep_test(run.metrics, result.by_sample)
    predictor.save_in_run(run.folder)
    if not predictor.calibration.options.awaits_folds:  # A study shows the parts of one fold.
        parts.add_parts(page, predictor, test.manifest, test.manifest.split_names)
    if "eval" in run.config.then:
        evaluation.analyse(run, page, result, ood)
    if "explain" in run.config.then:
        explain.add_to(run, page, predictor, test.manifest)


def conclude(run: Run, page: Page, training: RunTraining, ood: Mapping[str, Subset]) -> None:
    """All that follows the fit. A study's last model has no test images."""
    curves = plots.curves({training.config.model.name: [training.tracked.progress.history]})
    write_atomically(run.folder / "curves.png", curves)
    monitor = training.tracked.monitor.replace("_", " ")
    page.add(
        "Training",
        Picture(
            "curves",
            curves,
            f"The checkpoint is chosen by trainer.monitor: {monitor}. The right panel shows the validation NLL.",
        ),
    )
    log.info("Calibrating and testing the best checkpoint.")
    predictor = training.finish(read_checkpoint(training.checkpoints.best))
    best = predictor.save_in_run(run.folder)
    run.add_metrics(training.metrics)
    if has_test := len(training.manifest.leads_in("test")):
        _test(run, page, predictor, TestSet.of(training.manifest), ood)
    if "export" in run.config.then:
        export.add_to(run, predictor)
    run.tracker.checkpoint(best)
    page.put_last("Training")
    page.publish(run.folder, run.tracker)
    if has_test and not predictor.calibration.options.awaits_folds:  # A fold's referrals are not calibrated yet.
        evaluation.summarise(run, predictor)
    log.info(f"Checkpoint: {best}")


def perform_as_worker(run: Run) -> None:
    """As a launcher's process other than the first, which only trains and writes nothing."""
    for package in "experiments", "capsnets":
        logging.getLogger(package).setLevel(logging.ERROR)
    training = RunTraining(run.config, run.folder)
    with joined_processes(run.folder, run.config.trainer) as processes:
        training.fit(processes, is_first=False)


def perform(run: Run) -> None:
    config = run.config
    require_no_checkpoint(config)
    check_trainer(config)  # A mistake there should not wait for the images to be read.
    training = RunTraining(
        config, run.folder, run.record["id"], None if run.resume else build_split_manifest(config.data)
    )
    manifest = training.manifest
    training.checkpoints.read_last()
    parameters = training.model.count_parameters()
    log.info(manifest.describe())
    log.info(f"{config.model.name}: {parameters:,} parameters, {training.spec.batch_size} {manifest.unit} a batch.")
    ood = plan_test(training)
    run.start(data=manifest.fingerprint, classes=manifest.classes)
    training.write_data(run.folder)
    with joined_processes(run.folder, config.trainer) as processes:
        training.fit(processes, run.tracker.logger, resume=run.to_resume)
    facts = f"{parameters:,} parameters, seed {config.seed}, {run.record['hardware']}."
    conclude(run, page_about(config.model.name, facts, manifest), training, ood)
