"""The start and the end of a Hydra multirun."""

import logging
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from experiments.console import start_logging

log = logging.getLogger(__name__)


class JobFailed(Exception):
    """A job of a sweep failed, and has said why."""


class SweepWatcher(Callback):
    """Keeps the sweep's configuration for its end, since Hydra calls no callback after a failed job."""

    config: DictConfig | None = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        SweepWatcher.config = config


def finish_sweep(config: DictConfig, failure: JobFailed | None) -> None:
    """Write the tables of all finished runs in the sweep's folder, and raise if a job failed."""
    from experiments.reporting.runs import find_runs
    from experiments.tasks.report import write_report
    from experiments.tracking import Tracker

    start_logging()
    folder = Path(str(config.out)).expanduser().absolute()
    if config.task == "train" and not (folder / "run.json").exists() and (runs := find_runs(folder)):
        settings: Any = OmegaConf.to_container(config.logger, resolve=True)
        tracker = Tracker(settings, folder, job_type="report", name="tables", group=folder.name)
        try:
            write_report(runs, folder, tracker)
        except BaseException:
            tracker.finish(failed=True)
            raise
        tracker.finish(failed=False)
    if failure:
        raise ValueError(
            f"Not every job finished. The first to fail was {failure}\n"
            f"The same command with out={folder} runs only what is unfinished."
        )
