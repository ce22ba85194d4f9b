"""One Hydra job, alone or in a sweep: find its folder, run its task, and record how it ended."""

import gc
import importlib
import logging
import traceback
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from datamodules import ImageDataModule
from experiments.console import describe_error, start_logging, wants_traceback
from experiments.machine import keep_freed_memory, share_threads
from experiments.overrides import flatten
from experiments.run import Run, job_name, read_config, read_record
from experiments.settings import Config, as_path, check, data_options, identity, is_incidental
from experiments.sweep import JobFailed
from experiments.tasks.train import require_same_data

log = logging.getLogger(__name__)


def _resumed_config(given: Config, typed: Collection[str]) -> Config:
    """The stored configuration, with the overrides that cannot change the result."""
    folder = as_path(given["resume"]).absolute()
    if read_record(folder)["task"] != "train":
        raise ValueError(f"{folder} is not a training run, and only those can be resumed.")
    stored = read_config(folder)
    old, new = flatten(stored), flatten(given)
    if "out" in typed and as_path(given["out"]).absolute() != folder:
        raise ValueError("A resumed run stays in its folder. Leave out= out.")
    for key in sorted(typed):
        group, _, option = key.partition(".")
        compared = {"model": "model.name", "data": "data.name", "trainer": "trainer.devices", "experiment": "name"}
        if key == "logger":
            stored["logger"] = given["logger"]
        elif is_incidental(key) or key == "data.root":
            (stored[group] if option else stored)[option or group] = new[key]
        elif old.get(compared.get(key, key)) != new.get(compared.get(key, key)):
            raise ValueError(f"A resumed run keeps its stored settings, and {key} differs. Leave that override out.")
    if "backend" in typed:
        stored["model"]["backend"] = given["model"]["backend"]
    return stored | {"out": str(folder), "resume": None}


def _parallel_jobs(launcher: DictConfig) -> int:
    if "n_jobs" not in launcher:
        return 1
    from joblib import effective_n_jobs

    return int(effective_n_jobs(launcher.n_jobs))


def _execute(run: Run) -> None:
    try:
        check(run.config)
        if run.record.get("status") == "finished" and run.config["task"] == "train":
            if run.sweep:
                require_same_data(run, ImageDataModule(data_options(run.config["data"])))
            log.info(f"{run.folder} is already finished.")
            return
        share_threads(run.config["trainer"]["threads"], _parallel_jobs(HydraConfig.get().launcher) if run.sweep else 1)
        importlib.import_module(f"experiments.tasks.{run.config['task']}").perform(run)
        run.finish()
    except BaseException as error:
        if run.sweep and isinstance(error, Exception) and run.record.get("status") != "finished":
            with suppress(Exception):  # so that the failure shows in the sweep's folder and in W&B
                run.start()
        run.abandon("failed" if isinstance(error, Exception) else "interrupted")
        raise


def _run_in_sweep(config: Config, typed: Collection[str]) -> None:
    """The folder is named after the settings, so a repeated command finds its own runs and no others."""
    sweep, name = as_path(config["out"]).absolute(), f"{job_name(config)}-{identity(config)}"
    log.info(f"\nJob {name}")
    try:
        if config["resume"] is not None or (sweep / "run.json").exists():
            raise ValueError("A sweep needs a folder of its own as out=, and resumes by being run again with it.")
        folder = sweep / name
        _execute(Run(config | {"out": str(folder)}, folder, typed, sweep.name, resume=(folder / "run.json").exists()))
    except Exception as error:
        if wants_traceback():
            traceback.print_exc()
        log.error(f"The job {name} failed: {describe_error(error)}")
        raise JobFailed(f"{name}: {describe_error(error).splitlines()[0]}") from None
    finally:
        gc.collect()  # a trainer's reference cycles would keep its model alive through the next job


def run_job(composed: DictConfig) -> None:
    start_logging()
    keep_freed_memory()
    hydra = HydraConfig.get()
    config: Any = OmegaConf.to_container(composed, resolve=True)
    typed = {str(override).lstrip("+~").partition("=")[0] for override in hydra.overrides.task}
    for group in "data", "model", "trainer", "logger":
        if not isinstance(config.get(group), dict):
            raise ValueError(f"{group} cannot be removed or replaced. Choose one, as in {group}=NAME.")
    if config["data"]["root"] is not None or config["data"]["name"] == "folder":
        with suppress(ValueError):  # `check` reports it. An absolute path lets the run be resumed from any folder.
            config["data"]["root"] = str(data_options(config["data"]).folder)
    if hydra.mode == RunMode.MULTIRUN:
        _run_in_sweep(config, typed)
    elif config["resume"] is not None:
        config = _resumed_config(config, typed)
        _execute(Run(config, as_path(config["out"]), typed, resume=True))
    else:
        _execute(Run(config, as_path(config["out"]), typed))
