"""Lightning's logger for a run, and what it has no call for: final scores, figures and tables."""

import io
import logging
import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from experiments.config.schema import LoggerSettings
from experiments.config.tree import Tree
from experiments.runs.wandb_run import import_wandb, start_wandb

log = logging.getLogger(__name__)


class Tracker:
    """For `logger=csv`: the curves go to `logs/`, and the rest is in the run's folder anyway."""

    def __init__(self, folder: Path, settings: LoggerSettings | None = None) -> None:
        self.folder = folder
        self.settings = settings or LoggerSettings()

    @staticmethod
    def start(logger: Tree, folder: Path, **description: Any) -> "Tracker":
        """`description` is what `start_wandb` takes."""
        settings = LoggerSettings(**logger)
        if settings.name == "wandb":
            return _Wandb(folder, settings, start_wandb(settings, folder, **description))
        return (_TensorBoard if settings.name == "tensorboard" else Tracker)(folder, settings)

    @cached_property
    def logger(self) -> Any:
        from lightning.pytorch.loggers import CSVLogger

        return CSVLogger(self.folder, name="logs")

    def image(self, key: str, png: bytes, private: bool) -> None:
        if self.settings.name != "csv" and (self.settings.images or not private):
            from PIL import Image

            self._log_image(f"figures/{key}", Image.open(io.BytesIO(png)))

    def _log_image(self, key: str, picture: Any) -> None:
        pass

    def summarise(self, metrics: Mapping[str, Any]) -> None:
        pass

    def table(self, key: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        pass

    def checkpoint(self, path: Path) -> None:
        pass

    def finish(self, failed: bool) -> None:
        pass


class _TensorBoard(Tracker):
    @cached_property
    def logger(self) -> Any:
        from lightning.pytorch.loggers import TensorBoardLogger

        return TensorBoardLogger(self.folder, name="tensorboard", version="", default_hp_metric=False)

    def summarise(self, metrics: Mapping[str, Any]) -> None:
        self.logger.log_metrics({f"final/{key}": value for key, value in metrics.items() if value is not None}, step=0)

    def _log_image(self, key: str, picture: Any) -> None:
        import numpy as np

        self.logger.experiment.add_image(key, np.asarray(picture.convert("RGB")), dataformats="HWC")

    def finish(self, failed: bool) -> None:
        self.logger.finalize("failed" if failed else "success")


class _Wandb(Tracker):
    def __init__(self, folder: Path, settings: LoggerSettings, run: Any) -> None:
        super().__init__(folder, settings)
        self.run = run

    @cached_property
    def logger(self) -> Any:
        from lightning.pytorch.loggers import WandbLogger

        return WandbLogger(experiment=self.run, save_dir=self.folder)

    def summarise(self, metrics: Mapping[str, Any]) -> None:
        # A subgroup's key holds a value from the user's table, which may be a patient's.
        shared = {key: value for key, value in metrics.items() if self.settings.images or "/by/" not in f"/{key}"}
        self.run.summary.update(shared)

    def _log_image(self, key: str, picture: Any) -> None:
        self.run.log({key: import_wandb().Image(picture)})

    def table(self, key: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self.run.log({f"tables/{key}": import_wandb().Table(columns=list(header), data=[list(row) for row in rows])})

    def checkpoint(self, path: Path) -> None:
        if self.settings.checkpoints:
            self.run.log_artifact(str(path), name=f"model-{self.run.id}", type="model")

    def finish(self, failed: bool) -> None:
        if self.run.disabled:
            log.info("W&B is disabled.")
        elif self.run.offline:
            log.info(f"W&B logged offline. To upload: wandb sync {shlex.quote(str(Path(self.run.dir).parent))}")
        else:
            log.info(f"W&B: {self.run.url}")
        self.run.finish(exit_code=int(failed))
        import_wandb().teardown()  # its service and settings would pass to the next job, and to child processes
