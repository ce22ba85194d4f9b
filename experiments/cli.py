"""The command line: Hydra composes each job's configuration, and errors end in one line."""

import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from experiments.console import describe_error, printable, wants_traceback
from experiments.overrides import CONF, explain_hydra_error, quote_path
from experiments.sweep import JobFailed, SweepWatcher, finish_sweep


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


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise SystemExit(128 + number)


def _launch() -> None:
    failure = None
    try:
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(_job)()
    except JobFailed as error:  # Hydra raises the first failure once all jobs have run
        failure = error
    if SweepWatcher.config is not None:
        finish_sweep(SweepWatcher.config, failure)


def main() -> None:
    multirun = bool({"-m", "--multirun"} & set(sys.argv))
    sys.argv[1:] = [quote_path(argument, multirun) for argument in sys.argv[1:]]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, instead of printing a traceback
    signal.signal(signal.SIGTERM, _terminate)
    SweepWatcher.config = None
    try:
        _launch()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        _stop(error)
