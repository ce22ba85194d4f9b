"""Lightning's logger for a run, and what it has no call for: final scores, figures and tables."""

import io
import logging
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from experiments.config.schema import LoggerSettings
from experiments.config.tree import Tree
from experiments.runs.wandb_run import import_wandb, start_wandb

log = logging.getLogger(__name__)

_SECONDS_OF_AN_OUTAGE = 10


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
        self._is_reachable = True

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

    def _log_artifact(self, send: Callable[[], object]) -> bool:
        """Returns whether W&B took it. Each artifact waits for the server, so none is tried after an outage."""
        if not self._is_reachable:
            return False
        start = time.monotonic()
        try:
            send()
        except import_wandb().Error as error:
            log.warning(f"W&B's server does not answer, and the job goes on without it. ({error})")
            self._is_reachable = False
            return False
        self._is_reachable = self.run.offline or time.monotonic() - start < _SECONDS_OF_AN_OUTAGE
        return True

    def table(self, key: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        name = f"tables/{key}"
        new_table = partial(import_wandb().Table, columns=list(header), data=[list(row) for row in rows])
        if not self._log_artifact(lambda: self.run.log({name: new_table()})):
            # As one of the run's files, a table needs no server now, and `wandb sync` uploads it later.
            (table := new_table()).bind_to_run(self.run, name, "summary")
            self.run.log({name: table})

    def checkpoint(self, path: Path) -> None:
        send = partial(self.run.log_artifact, str(path), name=f"model-{self.run.id}", type="model")
        if self.settings.checkpoints and not self._log_artifact(send):
            log.warning(f"The checkpoint was not uploaded. To do so later: wandb artifact put {shlex.quote(str(path))}")

    def finish(self, failed: bool) -> None:
        folder = shlex.quote(str(Path(self.run.dir).parent))
        if self.run.disabled:
            log.info("W&B is disabled.")
        elif self.run.offline:
            log.info(f"W&B logged offline. To upload: wandb sync {folder}")
        else:
            log.info(f"W&B: {self.run.url}")
        try:
            self.run.finish(exit_code=int(failed))
        except TimeoutError:
            log.warning(
                "W&B did not get all of this run. The results are in its folder. To upload the rest: "
                f"wandb sync --include-online {folder}"
            )
        import_wandb().teardown()  # its service and settings would pass to the next job, and to child processes
