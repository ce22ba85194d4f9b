"""A study's training runs, one after another or under the Hydra launcher that the command names."""

import logging
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from capsnets.plugins import import_plugins
from datamodules.progress import only_bar
from experiments.config.composing import compose_with
from experiments.config.overrides import quoted, resuming
from experiments.config.tree import Tree, as_path
from experiments.console import only_warnings, start_logging
from experiments.job import execute_among_others
from experiments.runs.machine import keep_freed_memory
from experiments.runs.records import is_run
from experiments.runs.run import Run
from experiments.runs.stopping import Stopping
from experiments.sweep import JobFailed

log = logging.getLogger(__name__)


class _Warnings:
    """Each fold gives much the same warnings, with counts of its own."""

    def __init__(self) -> None:
        self._first_job: dict[str, int] = {}

    def is_new(self, job: int, warning: str) -> bool:
        return self._first_job.setdefault(re.sub(r"\d[\d.,]*", "", warning), job) == job


class _NoCallbacks:
    """Stands for Hydra's, which are meant for the command's own jobs."""

    def __getattr__(self, name: str) -> object:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None


def _run_job(tree: Tree, study: Path, place: str) -> None:
    def make_run() -> Run:
        run = Run(tree, sweep=study.name, resume=is_run(as_path(tree["out"])))
        run.record["study"] = study.name
        return run

    execute_among_others(f"{place}, {as_path(tree['out']).name}", make_run)
    # A finished fold is never resumed, and each of these files would hold the backbone once more.
    folder = as_path(tree["out"])
    (folder / "checkpoints" / "last.ckpt").unlink(missing_ok=True)
    for of_trial in folder.glob("trials/*/checkpoints"):
        shutil.rmtree(of_trial)


def _launched(trees: Sequence[Tree], study: Path, _: DictConfig) -> list[str]:
    """Returns the job's warnings, so that the study can give each once. A job that fails or stops gives its own."""
    start_logging()
    keep_freed_memory()
    number = HydraConfig.get().job.num
    import_plugins(trees[number]["plugins"])
    held: list[str] = []

    def hold(warning: str) -> bool:
        held.append(warning)
        return Stopping.asked  # joblib ends a stopped job's process as soon as it has saved.

    try:
        with only_warnings(hold):
            _run_job(trees[number], study, f"{number + 1} of {len(trees)}")
    except BaseException:
        for warning in held:
            log.warning(warning)
        raise
    return held


def _under_launcher(trees: Sequence[Tree], study: Path) -> list[str]:
    hydra = HydraConfig.get()
    place = [f"out={quoted(str(study / 'folds'))}"]
    overrides = [text for text in hydra.overrides.hydra if not text.startswith("hydra.mode=")]
    master = compose_with([*overrides, "hydra.mode=MULTIRUN", *place], hydra.job.config_name or "config")
    context = HydraContext(GlobalHydra.instance().config_loader(), _NoCallbacks())  # type: ignore[arg-type]
    launcher = Plugins.instance().instantiate_launcher(context, partial(_launched, trees, study), master)
    Stopping.parent_of = study
    results = launcher.launch([place] * len(trees), initial_job_idx=0)
    failures, said = [], _Warnings()
    for number, result in enumerate(results):
        try:
            for warning in filter(partial(said.is_new, number), result.return_value):  # It raises what the job raised.
                log.warning(warning)
        except JobFailed as failure:
            failures.append(str(failure))
    return failures


def _in_turn(trees: Sequence[Tree], study: Path) -> list[str]:
    failures, said = [], _Warnings()
    with only_bar("Study", len(trees), "fit") as bar:
        for number, tree in enumerate(trees, 1):
            try:
                with only_warnings(partial(said.is_new, number)):
                    _run_job(tree, study, f"{number} of {len(trees)}")
            except JobFailed as failure:
                failures.append(str(failure))
            bar.update()
    return failures


def run_fold_jobs(trees: Sequence[Tree], study: Path) -> None:
    hydra = HydraConfig.get()
    is_launched_itself = hydra.mode == RunMode.MULTIRUN
    has_launcher = trees and not is_launched_itself and not hydra.launcher._target_.endswith("BasicLauncher")
    if failures := (_under_launcher if has_launcher else _in_turn)(trees, study):
        command = resuming(study, trees[0]["plugins"])
        raise ValueError(f"{len(failures)} of the study's runs failed, first {failures[0]} Go on with {command}")
