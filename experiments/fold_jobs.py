"""A study's training runs, one after another or under the Hydra launcher that the command names."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from capsnets.plugins import import_plugins
from experiments.config.composing import compose_with
from experiments.config.overrides import quoted, resuming
from experiments.config.tree import Tree, as_path
from experiments.console import start_logging
from experiments.job import execute_among_others
from experiments.runs.machine import keep_freed_memory
from experiments.runs.records import is_run
from experiments.runs.run import Run
from experiments.runs.stopping import Stopping
from experiments.sweep import JobFailed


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


def _launched(trees: Sequence[Tree], study: Path, _: DictConfig) -> None:
    start_logging()
    keep_freed_memory()
    number = HydraConfig.get().job.num
    import_plugins(trees[number]["plugins"])
    _run_job(trees[number], study, f"{number + 1} of {len(trees)}")


def _under_launcher(trees: Sequence[Tree], study: Path) -> list[str]:
    hydra = HydraConfig.get()
    place = [f"out={quoted(str(study / 'folds'))}"]
    overrides = [text for text in hydra.overrides.hydra if not text.startswith("hydra.mode=")]
    master = compose_with([*overrides, "hydra.mode=MULTIRUN", *place], hydra.job.config_name or "config")
    context = HydraContext(GlobalHydra.instance().config_loader(), _NoCallbacks())  # type: ignore[arg-type]
    launcher = Plugins.instance().instantiate_launcher(context, partial(_launched, trees, study), master)
    Stopping.parent_of = study
    results = launcher.launch([place] * len(trees), initial_job_idx=0)
    failures = []
    for result in results:
        try:
            _ = result.return_value  # raises what the job raised
        except JobFailed as failure:
            failures.append(str(failure))
    return failures


def run_fold_jobs(trees: Sequence[Tree], study: Path) -> None:
    hydra = HydraConfig.get()
    is_launched_itself = hydra.mode == RunMode.MULTIRUN
    failures = []
    if trees and not is_launched_itself and not hydra.launcher._target_.endswith("BasicLauncher"):
        failures = _under_launcher(trees, study)
    else:
        for number, tree in enumerate(trees, 1):
            try:
                _run_job(tree, study, f"{number} of {len(trees)}")
            except JobFailed as failure:
                failures.append(str(failure))
    if failures:
        command = resuming(study, trees[0]["plugins"])
        raise ValueError(f"{len(failures)} of the study's runs failed, first {failures[0]} Go on with {command}")
