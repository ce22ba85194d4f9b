"""One Hydra job, alone or in a sweep: find its folder, run its task, and record how it ended."""

import gc
import importlib
import logging
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from capsnets.formats.upgrade import stored_alike
from experiments.config.composing import as_tree, given_keys, key_of, preset_folders, use_plugins
from experiments.config.identity import deciding_settings, differences, fingerprint, identity, is_incidental
from experiments.config.initial import with_initial_model
from experiments.config.overrides import naming_plugins
from experiments.config.tree import Tree, as_path, flatten, resolve, with_values
from experiments.config.usage import unused_settings
from experiments.console import describe_error, start_logging, wants_traceback
from experiments.runs.launchers import launcher_rank, with_launchers_shape
from experiments.runs.machine import keep_freed_memory, share_threads
from experiments.runs.records import is_run, read_config, read_record
from experiments.runs.run import RESUMABLE, Run, job_name
from experiments.runs.stopping import Stopping, exit_on_signals
from experiments.sweep import JobFailed

log = logging.getLogger(__name__)

_CHOICES = {"model": "model.name", "data": "data.name", "trainer": "trainer.devices", "experiment": "name"}


def _with_incidentals(stored: Tree, asked: Tree, keys: Collection[str]) -> Tree:
    """The stored configuration, with those of the `keys` that cannot change the result."""
    new = flatten(asked)
    values = {key: new[key] for key in keys if key in new and (is_incidental(key) or key == "data.root")}
    if "logger" in keys:
        values["logger"] = asked["logger"]
    if "backend" in keys:
        values["model.backend"] = asked["model"]["backend"]
    return with_values(stored, values | {"resume": None})


def _resumed(asked: Tree, typed: Collection[str]) -> Tree:
    folder = as_path(asked["resume"]).absolute()
    if read_record(folder)["task"] not in RESUMABLE:
        raise ValueError(f"{folder} is not a training run, a study or a search, and only those can be resumed.")
    if "out" in typed and as_path(asked["out"]).absolute() != folder:
        raise ValueError("A resumed run stays in its folder. Leave out= out.")
    stored = read_config(folder)
    # A folder that someone sent must not decide which code is imported.
    if stored.get("plugins") and not asked["plugins"] and "plugins" not in typed:
        override = naming_plugins(stored["plugins"])
        raise ValueError(f"{folder} was started with plugins. If you trust them, add {override}")
    stored["plugins"] = asked["plugins"]
    old = deciding_settings(stored)
    new = deciding_settings(asked)
    old |= {key: value for key, value in stored_alike(stored).items() if new.get(key) == value}
    for key in sorted(typed):
        chosen = _CHOICES.get(key, key)
        compared = {name for name in (*old, *new) if name == chosen or name.startswith(f"{chosen}.")}
        if not (is_incidental(key) or key == "data.root") and any(old.get(k) != new.get(k) for k in compared):
            raise ValueError(f"A resumed run keeps its stored settings, and {key} differs. Leave that override out.")
    return _with_incidentals(stored, asked, typed) | {"out": str(folder)}


def _continued(folder: Path, asked: Tree, given: Collection[str]) -> Tree | None:
    """The stored configuration, if the folder holds the very run that this command asks for."""
    if not (is_run(folder) and (folder / "config.yaml").exists()):
        return None
    stored = read_config(folder)
    if differences(stored, asked, given):
        return None
    return _with_incidentals(stored, asked, flatten(asked).keys()) | {"out": str(folder)}


def _parallel_jobs() -> int:
    hydra = HydraConfig.get() if HydraConfig.initialized() else None
    if hydra is None or hydra.mode != RunMode.MULTIRUN or "n_jobs" not in hydra.launcher:
        return 1
    from joblib import effective_n_jobs

    return int(effective_n_jobs(hydra.launcher.n_jobs))


def _perform(run: Run) -> None:
    config = run.config
    task = importlib.import_module(f"experiments.tasks.{config.task}")
    share_threads(config.trainer.threads, _parallel_jobs())
    if run.is_finished and config.task in RESUMABLE:
        if run.sweep or config.task != "train":
            task.require_same_data(run)
        log.info(f"{run.folder} is already finished.")
    elif launcher_rank(config.trainer):
        if config.task == "train":
            task.perform_as_worker(run)
    else:
        run.refuse_if_taken()
        if unused := unused_settings(config):
            log.warning(
                f"task={config.task} does not use these settings here, so they are ignored: {', '.join(unused)}."
            )
        task.perform(run)
        run.finish()


def execute(run: Run) -> None:
    if Stopping.asked:  # a worker of joblib is handed further jobs while its parent is stopping
        raise SystemExit(143)
    exit_on_signals()
    try:
        _perform(run)
    except BaseException as error:
        Stopping.asked |= not isinstance(error, Exception)
        if run.sweep and isinstance(error, Exception) and not run.is_finished:
            with suppress(Exception):  # so that the failure shows in the sweep's folder and in W&B
                run.start()
        run.abandon("failed" if isinstance(error, Exception) else "interrupted")
        raise


def execute_among_others(name: str, make_run: Callable[[], Run]) -> None:
    """A failure is reported at once, and leaves the other jobs to run."""
    log.info(f"\nJob {name}")
    try:
        execute(make_run())
    except Exception as error:
        if wants_traceback():
            traceback.print_exc()
        log.error(f"The job {name} failed: {describe_error(error)}")
        raise JobFailed(f"{name}: {describe_error(error).splitlines()[0]}") from None
    finally:
        gc.collect()  # a trainer's reference cycles would keep its model alive through the next job


def _like_other_seeds(sweep: Path, asked: Tree, given: Collection[str]) -> Tree:
    """A seed that joins an earlier release's jobs takes their split and recipe, or it could not be averaged in."""
    for folder in sorted(sweep.glob(f"{job_name(asked | {'seed': '0'}).removesuffix('0')}*")):
        with suppress(ValueError):  # another job's damage
            stored = read_config(folder) if (folder / "config.yaml").exists() else {}
            if stored.get("started_in") and set(differences(stored, asked, given)) <= {"seed"}:
                return _with_incidentals(stored, asked, flatten(asked).keys()) | {"seed": asked["seed"]}
    return asked


def _run_of_sweep(asked: Tree, given: Collection[str]) -> Run:
    """The folder is named after the settings, so a repeated command finds its own runs and no others."""
    sweep = as_path(asked["out"]).absolute()
    if asked["resume"] is not None or is_run(sweep):
        raise ValueError("A sweep needs a folder of its own as out=, and resumes by being run again with it.")
    asked = _like_other_seeds(sweep, resolve(asked), given)
    name = job_name(asked)
    folder = sweep / f"{name}-{identity(asked)}"
    for candidate in dict.fromkeys([folder, *sorted(sweep.glob(f"{name}-*"))]):
        try:
            stored = _continued(candidate, asked, given)
        except ValueError:
            if candidate == folder:
                raise
            continue  # another job's damage
        if stored:
            return Run(stored, given, sweep.name, resume=True)
    if (folder / "config.yaml").exists():  # an earlier release's job, whose later settings differ from the given ones
        folder = sweep / f"{name}-{fingerprint(deciding_settings(asked))}"
    return Run(asked | {"out": str(folder)}, given, sweep.name, resume=is_run(folder))


def _numbered(run: Run, number: int) -> Run:
    """The tables compare each model with the one that the sweep named first."""
    run.record.setdefault("job", number)
    return run


def run_job(composed: DictConfig) -> None:
    start_logging()
    keep_freed_memory()
    hydra = HydraConfig.get()
    asked = as_tree(composed)
    # A launcher's process has not imported them yet, and a preset may name some.
    use_plugins(asked["plugins"], preset_folders(hydra))
    given = given_keys(hydra, asked)
    for group in "data", "model", "trainer", "logger":
        if not isinstance(asked.get(group), dict):
            raise ValueError(f"{group} cannot be removed or replaced. Choose one, as in {group}=NAME.")
    if asked["resume"] is None:
        asked = with_initial_model(asked, given, hydra.overrides.task)
    if asked["task"] == "study" and "study.search" not in given and any(key.startswith("search.") for key in given):
        asked = with_values(asked, {"study.search": True})
    asked = with_launchers_shape(asked, given)
    if hydra.mode == RunMode.MULTIRUN:
        name = f"{hydra.job.num + 1}, {job_name(asked)}"
        execute_among_others(name, lambda: _numbered(_run_of_sweep(asked, given), hydra.job.num))
    elif asked["resume"] is not None:
        execute(Run(_resumed(resolve(asked), {key_of(text) for text in hydra.overrides.task}), resume=True))
    elif asked["task"] in ("study", "search") and (stored := _continued(as_path(asked["out"]), resolve(asked), given)):
        execute(Run(stored, given, resume=True))
    else:
        execute(Run(asked, given))
