"""The command line: Hydra composes each job's configuration, and errors end in one line."""

import atexit
import gc
import io
import itertools
import os
import sys
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datamodules.progress import printable
from experiments.config.composing import CONF, as_tree, compose_with, key_of, requeue_at_time_limit, use_plugins
from experiments.config.help import help_text
from experiments.config.overrides import explain_hydra_error, for_hydra
from experiments.config.tree import resolve
from experiments.console import describe_error, wants_traceback
from experiments.runs.stopping import Stopping, exit_on_signals
from experiments.sweep import JobFailed, SweepWatcher, finish_sweep

_MULTIRUN = {"-m", "--multirun"}


def _stop(error: Exception) -> NoReturn:
    if wants_traceback():
        raise error
    from_hydra = isinstance(error, HydraException | OmegaConfBaseException)
    sys.exit(f"Error: {printable(explain_hydra_error(error) if from_hydra else describe_error(error))}")


def _job(config: DictConfig) -> None:
    from experiments.job import run_job

    try:
        run_job(config)
    except JobFailed:
        raise
    except Exception as error:  # here, before Hydra adds a line of its own
        _stop(error)


def _overrides(arguments: list[str]) -> list[str]:
    return [argument for argument in arguments if "=" in argument and not argument.startswith("-")]


def _for_a_study(arguments: list[str]) -> list[str]:
    if any(
        override.is_sweep_override() for override in OverridesParser.create().parse_overrides(_overrides(arguments))
    ):
        return arguments
    return [text for text in arguments if text not in _MULTIRUN]  # it hands its folds to the launcher itself


def _use_typed_plugins(arguments: list[str]) -> None:
    """Hydra has to know their models and data sets before it composes a job."""
    flags = "--config-dir", "-cd", "--config-path", "-cp"
    words = [word for text in arguments for word in (text.split("=", 1) if text.startswith("-") else [text])]
    folders = [Path(folder) for flag, folder in itertools.pairwise(words) if flag in flags]
    typed = [text for text in _overrides(arguments) if key_of(text) == "plugins"]
    for override in OverridesParser.create().parse_overrides(typed):
        if override.is_sweep_override():
            raise ValueError("All jobs share their plugins. Write several as a list: plugins=[a.py,b.py].")
        use_plugins(override.value(), folders)


def _launch(arguments: list[str]) -> None:
    _use_typed_plugins(arguments)
    requeue_at_time_limit()
    if {"-h", "--help"} & set(arguments):
        print(help_text(_overrides(arguments), "all" in arguments))
        return
    if "--cfg job" in " ".join(arguments).replace("--cfg=", "--cfg "):  # Hydra would print null for a model's values
        print(OmegaConf.to_yaml(resolve(as_tree(compose_with(_overrides(arguments))))))
        return
    sys.argv[1:] = _for_a_study(arguments) if "task=study" in arguments else arguments
    failure = None
    try:
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(_job)()
    except JobFailed as error:  # Hydra raises the first failure once all jobs have run
        failure = error
    if SweepWatcher.config is not None:
        finish_sweep(SweepWatcher.config, failure)


def main() -> None:
    multirun = bool(_MULTIRUN & set(sys.argv))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, instead of printing a traceback
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a redirected output cannot encode every class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The collector would walk the libraries' million objects again and again as they are imported, and at the end.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    SweepWatcher.config = None
    Stopping.asked = False
    Stopping.parent_of = None
    exit_on_signals()
    try:
        _launch([for_hydra(argument, multirun) for argument in sys.argv[1:]])
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        _stop(error)
