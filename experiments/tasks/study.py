"""task=study: cross-validate several models on the same folds, compare them, and write it up."""

import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd

from capsnets.evaluation.reading import read_predictions
from capsnets.evaluation.result import rare_findings_note, require_scorable
from capsnets.evaluation.study import FoldResult, Study, first_models_folds
from capsnets.formats.tables import read_table, write_table
from capsnets.formats.upgrade import upgrade_config
from capsnets.targets import target_of_data
from capsnets.uncertainty.calibration import require_operating_point
from capsnets.uncertainty.ensemble import combine
from capsnets.uncertainty.predictor import Predictor
from datamodules import ImageDataModule
from datamodules.split.folds import FoldPlan, plan_folds
from experiments.config.identity import is_incidental
from experiments.config.schema import Config
from experiments.config.study_models import model_trees
from experiments.config.tree import Tree, flatten, to_config, to_tree, with_values
from experiments.console import print_table
from experiments.fold_jobs import run_fold_jobs
from experiments.reports.study import comparison_table, write_study
from experiments.runs.launchers import launcher_of
from experiments.runs.records import is_run, read_metrics, read_record
from experiments.runs.run import Run
from experiments.runs.training import check_trainer, procedure_of
from experiments.tasks.search import checked_space
from experiments.tasks.train import require_no_checkpoint

log = logging.getLogger(__name__)

_REFIT = "all-images"


def require_same_data(run: Run) -> FoldPlan:
    """A study that has started keeps its folds."""
    config, settings = run.config, run.config.study
    today = ImageDataModule(config.data), settings.folds, settings.repeats, settings.leave_out
    if not (run.resume and (run.folder / "splits.csv").exists()):
        return plan_folds(*today)
    for find in partial(plan_folds, *today), partial(read_folds, config.data, run.folder, settings.leave_out):
        with suppress(ValueError):
            if ((plan := find()).fingerprint, plan.data.classes) == (run.record["data"], run.record["classes"]):
                return plan
    raise ValueError(f"The images have changed since {run.folder} was started. Restore them, or change out=.")


def _check(config: Config, models: dict[str, Config], data: ImageDataModule) -> None:
    require_no_checkpoint(config)
    if launcher_of(config.trainer):
        raise ValueError("A study starts its own jobs. Run it without torchrun or srun, with hydra/launcher=NAME.")
    require_scorable(target_of_data(data), data.listing, config.eval.by, config.eval.order)
    require_operating_point(config.uncertainty, target_of_data(data))
    for own in models.values():
        check_trainer(own)
        procedure_of(own).for_data(data).create_model(data.channels, data.classes)
        if own.study.search:
            checked_space(own, data)


def _job(config: Config, model: Tree, table: Path, folder: Path) -> Tree:
    """Where and how fast it runs is the present command's to say."""
    incidental = {key: value for key, value in flatten(to_tree(config)).items() if is_incidental(key)}
    own: Tree = dict.fromkeys(
        ["uncertainty.positive", "uncertainty.sensitivity", "uncertainty.specificity"]
    )  # the study's
    own |= {
        "task": "search" if model["study"]["search"] else "train",
        "out": str(folder),
        "resume": None,
        "data.csv": str(table),
        "data.root": config.data.root,
    }
    return with_values(model, incidental | own | {"then": [], "ood": None, "eval.by": []})


def _train_all(run: Run, models: dict[str, Tree], plan: FoldPlan) -> dict[tuple[str, int], Path]:
    """The folder of each model and fold."""
    home = run.folder / "folds"
    folders, jobs = {}, []
    for place, name in enumerate(plan.file_names):
        write_table(home / f"{name}.csv", plan.table(plan.folds[place].split))
        for model, tree in models.items():
            folders[model, place] = home / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', model)}-{name}"
            jobs.append(_job(run.config, tree, home / f"{name}.csv", folders[model, place]))
    write_table(run.folder / "splits.csv", plan.table(plan.final))
    if run.config.study.final == "refit":
        jobs.append(_job(run.config, next(iter(models.values())), run.folder / "splits.csv", home / _REFIT))
    waiting = [job for job in jobs if not is_run(out := Path(job["out"])) or read_record(out)["status"] != "finished"]
    if len(waiting) < len(jobs):
        log.info(f"{len(jobs) - len(waiting)} of the study's {len(jobs)} runs are already finished.")
    run_fold_jobs(waiting, run.folder)
    return folders


def _read_fold(folder: Path) -> FoldResult:
    predictor = Predictor.load(folder / "checkpoints" / "best.ckpt")
    table, frames = folder / "predictions.csv", folder / "frames.csv"
    predictions = read_predictions(table) if table.exists() else pd.DataFrame()
    return FoldResult(predictor, predictions, read_metrics(folder), read_table(frames) if frames.exists() else None)


def perform(run: Run) -> None:
    config = run.config
    stored = run.record.get("models")
    trees = {name: upgrade_config(tree) for name, tree in stored.items()} if stored else model_trees(config)
    models = {name: to_config(tree) for name, tree in trees.items()}
    plan = require_same_data(run)
    _check(config, models, plan.data)
    run.start(tracked=False, data=plan.fingerprint, classes=plan.data.classes, models=trees)
    folders = _train_all(run, trees, plan)

    run.start_tracking(list(models))
    log.info("\nScoring and comparing the models.")
    procedures = {name: procedure_of(own) for name, own in models.items()}
    results = {key: _read_fold(folder) for key, folder in folders.items()}
    is_refit = config.study.final == "refit"
    final = (
        _read_fold(run.folder / "folds" / _REFIT)
        if is_refit
        else FoldResult(combine(first_models_folds(results, plan)))
    )
    study = Study(plan, procedures, results, final, config.eval.by, config.eval.order)
    run.add_metrics(study.metrics)
    write_study(study, run.folder, read_record(next(iter(folders.values()))).get("hardware")).publish(
        run.folder, run.tracker
    )
    run.tracker.checkpoint(best := run.folder / "checkpoints" / "best.ckpt")
    for by_patient in (False,) if study.group_predictions is None else (False, True):
        table = comparison_table(study, by_patient)
        print_table(["By patient" if by_patient else "Model", *table.header[1:]], table.rows)
    log.info(" ".join([study.decision_rule, *rare_findings_note(study.metrics)]))
    log.info(f"Report: {run.folder / 'report.html'}")
    log.info(f"The final model, {study.predictor.name}: {best}")
