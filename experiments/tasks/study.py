"""task=study: cross-validate several models on the same folds, compare them, and write it up."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from capsnets.evaluation.result import rare_findings_note
from capsnets.evaluation.review import describe_review
from capsnets.evaluation.study import FoldResult
from capsnets.evaluation.study_loop import REFIT, FoldJob, run_study, without_calibration_parts
from capsnets.formats.checkpoint import store_once
from capsnets.formats.tables import read_table, write_table
from capsnets.formats.upgrade import upgrade_config
from capsnets.predictions import Predictions
from capsnets.questions.evidence import Evidence
from capsnets.training.spec import FitSpec
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import SPLIT_NAMES
from datamodules.earlier.splits import folds_as_stored
from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.pipeline import build_manifest
from datamodules.read.files import natural_order
from datamodules.split.folds import Fold, FoldPlan, column_of
from experiments.config.identity import is_incidental
from experiments.config.schema import Config
from experiments.config.study_models import model_trees
from experiments.config.tree import Tree, flatten, to_config, to_tree, with_values
from experiments.console import print_table, without_notes
from experiments.fold_jobs import run_fold_jobs
from experiments.reports.headings import data_in_brief
from experiments.reports.study import comparison_table, write_study
from experiments.runs.launchers import launcher_of
from experiments.runs.records import is_run, read_metrics, read_record
from experiments.runs.run import Run
from experiments.runs.training import check_trainer, choices_of
from experiments.tasks.search import check_space
from experiments.tasks.train import EVIDENCE, require_no_checkpoint

log = logging.getLogger(__name__)

_BEST = Path("checkpoints", "best.ckpt")


def _stored_plan(options: DataOptions, study: Path, leave_out: str | None) -> FoldPlan:
    manifest = build_manifest(options.with_splits_file(study / "splits.csv"))
    with suppress(ValueError):  # That table lists only the images that were used.
        manifest.remarks.left_out = build_manifest(options).remarks.left_out

    def split_in(file: Path) -> np.ndarray:
        return np.array(SPLIT_NAMES, object)[build_manifest(options.with_splits_file(file)).given_parts]

    folds = []
    for file in sorted((study / "folds").glob("*.csv"), key=lambda file: natural_order(file.name)):
        *repeat, number = re.findall(r"\d+", file.stem)
        split = split_in(file)
        name = column_of(manifest, leave_out)[split == "test"][0] if leave_out else number
        folds.append(Fold(name, int(repeat[0]) if repeat else 1, split))
    return FoldPlan(manifest, folds, split_in(study / "splits.csv"), leave_out)


def require_same_data(run: Run, image_size: int | None = None) -> FoldPlan:
    """A study that has started keeps its folds."""
    settings, options = run.config.study, replace(run.config.data, image_size=image_size or run.config.data.image_size)

    def new_plan() -> FoldPlan:
        plan = folds_as_stored(build_manifest(options), settings.folds, settings.repeats, settings.leave_out)
        return plan if run.config.uncertainty.is_earlier else without_calibration_parts(plan)

    if not (run.resume and (run.folder / "splits.csv").exists()):
        return new_plan()
    for find in new_plan, partial(_stored_plan, options, run.folder, settings.leave_out):
        with suppress(ValueError):
            if ((plan := find()).fingerprint, plan.manifest.classes) == (run.record["data"], run.record["classes"]):
                return plan
    raise ValueError(f"The images have changed since {run.folder} was started. Restore them, or change out=.")


def _check(config: Config, models: Iterable[Config], manifest: Manifest) -> None:
    require_no_checkpoint(config)
    if launcher_of(config.trainer):
        raise ValueError("A study starts its own jobs. Run it without torchrun or srun, with hydra/launcher=NAME.")
    for model in models:
        check_trainer(model)
        FitSpec.resolve(choices_of(model), manifest).create_model()
        if model.study.search:
            check_space(model, manifest)


def _job(config: Config, model: Tree, table: Path, folder: Path) -> Tree:
    """Where and how fast it runs is the present command's to say."""
    incidental = {key: value for key, value in flatten(to_tree(config)).items() if is_incidental(key)}
    # The study calibrates each fit itself, and chooses the operating point.
    of_fold: Tree = dict.fromkeys(["uncertainty.positive", "uncertainty.sensitivity", "uncertainty.specificity"])
    of_fold |= {"task": "search" if model["study"]["search"] else "train", "out": str(folder), "resume": None}
    of_fold |= {} if config.uncertainty.is_earlier else {"uncertainty.awaits_folds": True}
    of_fold |= {"data.csv": str(table), "data.root": config.data.root}
    return with_values(model, incidental | of_fold | {"then": [], "ood": None, "eval.by": []})


def _folder(run: Run, model: str, fold: str) -> Path:
    return run.folder / "folds" / (REFIT if fold == REFIT else f"{re.sub(r'[^A-Za-z0-9_.-]', '_', model)}-{fold}")


def _read_fold(folder: Path) -> FoldResult:
    predictor = Predictor.load(folder / _BEST)
    table, frames = folder / "predictions.csv", folder / "frames.csv"
    predictions = Predictions.read(table, predictor.target) if table.exists() else None
    if predictions is not None and not predictor.calibration.options.is_earlier:
        predictions = replace(predictions, evidence=Evidence(**torch.load(folder / EVIDENCE, weights_only=True)))
    return FoldResult(predictor, predictions, read_metrics(folder), read_table(frames) if frames.exists() else None)


def _run_jobs(run: Run, trees: dict[str, Tree], plan: FoldPlan, jobs: Sequence[FoldJob]) -> list[FoldResult]:
    """Each job is a training run with a folder of its own, and one that has finished is not run again."""
    run.start(tracked=False, data=plan.fingerprint, classes=plan.manifest.classes, models=trees)
    tables = {REFIT: run.folder / "splits.csv"} | {
        name: run.folder / "folds" / f"{name}.csv" for name in plan.file_names
    }
    for name, split in ({job.name: job.split for job in jobs} | {REFIT: plan.final}).items():
        write_table(tables[name], plan.table(split))
    folders = [_folder(run, job.model, job.name) for job in jobs]
    waiting = [
        _job(run.config, trees[job.model], tables[job.name], folder)
        for job, folder in zip(jobs, folders, strict=True)
        if not is_run(folder) or read_record(folder)["status"] != "finished"
    ]
    log.info(data_in_brief(plan.manifest))
    log.info(f"Cross-validating {', '.join(trees)} in {len(jobs)} fits. task=inspect shows more about the data.")
    if len(waiting) < len(jobs):
        log.info(f"{len(jobs) - len(waiting)} of the study's {len(jobs)} runs are already finished.")
    run_fold_jobs(waiting, run.folder)
    run.start_tracking(list(trees))
    log.info("Scoring and comparing the models.")
    return list(map(_read_fold, folders))


@without_notes("datamodules.remarks", "capsnets.backend")  # The report says how the files were understood.
def perform(run: Run) -> None:
    config = run.config
    stored = run.record.get("models")
    trees = {name: upgrade_config(tree) for name, tree in stored.items()} if stored else model_trees(config)
    models = {name: to_config(tree) for name, tree in trees.items()}
    first = next(iter(models))
    plan = require_same_data(run, models[first].data.image_size)
    _check(config, models.values(), plan.manifest)
    choices = {name: choices_of(model) for name, model in models.items()}
    study = run_study(
        plan, choices, partial(_run_jobs, run, trees, plan), config.study.final, config.eval.by, config.eval.order
    )

    for (model, place), fit in () if study.options.is_earlier else study.results.items():
        fit.predictor.save(_folder(run, model, plan.file_names[place]) / _BEST)
    hardware = read_record(_folder(run, first, plan.file_names[0])).get("hardware")
    page = write_study(study, run.folder, hardware)
    run.add_metrics(study.metrics)
    page.publish(run.folder, run.tracker)
    run.tracker.checkpoint(best := run.folder / _BEST)
    if not study.options.is_earlier:
        fits = [(model, plan.file_names) for model in models] + [(first, [REFIT])] * (config.study.final == "refit")
        store_once(best, ([_folder(run, model, fold) / _BEST for fold in folds] for model, folds in fits))
    for by_patient in (False,) if study.group_predictions is None else (False, True):
        table = comparison_table(study, by_patient)
        print_table(["By patient" if by_patient else "Model", *table.header[1:]], table.rows)
    log.info(describe_review(study.target, study.metrics, study.predictor.unit))
    log.info(" ".join([study.decision_rule, *rare_findings_note(study.metrics)]))
    log.info(f"Report: {run.folder / 'report.html'}")
    log.info(f"The final model, {study.predictor.name}: {best}")
