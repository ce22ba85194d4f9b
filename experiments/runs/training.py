"""The library's fit in a run's folder: with checkpoints to resume from, and in several processes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import ClusterEnvironment

from capsnets.devices import choose_device
from capsnets.formats.tables import write_table
from capsnets.provenance import Provenance
from capsnets.training.display import ProgressDisplay
from capsnets.training.fitting import Training
from capsnets.training.resuming import Resumable
from capsnets.training.spec import Choices
from capsnets.training.trainer import require_trainer_arguments
from capsnets.training_data import reopen
from datamodules.manifest import Manifest
from datamodules.pipeline import build_manifest, build_split_manifest
from datamodules.settings import as_list
from datamodules.tables import splits_table
from experiments.config.instantiating import instantiate, make_callbacks, make_metrics
from experiments.config.overrides import resuming
from experiments.config.schema import Config
from experiments.runs.launchers import require_launchers_shape
from experiments.runs.records import is_run, read_record

log = logging.getLogger(__name__)

_OF_TRAINER = (
    *("max_epochs", "max_steps", "devices", "num_nodes", "precision", "gradient_clip_val"),
    *("accumulate_grad_batches", "sparse_validation"),
)


def choices_of(config: Config) -> Choices:
    model = config.model
    pooling = {"pooling": model.pooling} if model.pooling else {}
    return Choices(
        model={"name": model.name, "region": model.region, "backend": model.backend, **pooling, **model.options},
        recipe=config.whole_recipe,
        seed=config.seed,
        init=config.init,
        calibration=config.uncertainty,
        search=config.search if config.task == "search" or (config.task == "study" and config.study.search) else None,
        trainer={name: getattr(config.trainer, name) for name in _OF_TRAINER},
    )


def check_trainer(config: Config) -> torch.device:
    settings = config.trainer
    require_launchers_shape(settings)
    device = choose_device(settings.accelerator)
    if device.type == "cuda" and settings.devices > torch.cuda.device_count():
        raise ValueError(f"There are only {torch.cuda.device_count()} GPUs here. Lower trainer.devices.")
    require_trainer_arguments(list(settings.others), "trainer.")
    for group in {"callbacks", "logger"} & settings.others.keys():
        raise ValueError(f"trainer.{group} is set by the group {group}. Choose with {group}=NAME.")
    return device


def data_of_run(config: Config, folder: Path) -> Manifest:
    """A run that has started keeps its split, even where its options would now give another."""
    record = read_record(folder) if is_run(folder) else {}
    if "data" not in record:
        return build_split_manifest(config.data)
    manifest = reopen(config.data, record["data"], folder / "splits.csv")
    if manifest is None:
        build_manifest(config.data)  # A missing folder has a better message.
        raise ValueError(f"The images have changed since {folder} was started. Restore them, or change out=.")
    if record.get("classes", manifest.classes) != manifest.classes:
        raise ValueError(f"{folder} was started with the classes {', '.join(record['classes'])}. Restore those names.")
    return manifest


class RunTraining(Training):
    """Creating one checks the settings and writes nothing."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        run_id: str = "",
        manifest: Manifest | None = None,
        choices: Choices | None = None,
    ) -> None:
        device = check_trainer(config)
        self.config = config
        self.folder = folder
        self.others = instantiate("trainer", config.trainer.others)
        self.callbacks = make_callbacks(config.callbacks)
        resumes = (folder / "checkpoints" / "last.ckpt").exists()  # and then needs no other file of weights
        super().__init__(choices or choices_of(config), manifest or data_of_run(config, folder), resumes=resumes)
        self.callbacks += make_metrics(config.metrics, self.model.num_classes)
        self.device = device
        self.origin["run_id"] = run_id
        # A study's fold often takes seconds, and writing its backbone again would be a good part of those.
        is_fold = config.uncertainty.awaits_folds
        self.checkpoints = Resumable(
            folder / "checkpoints", self.origin, self.tracked, config.trainer.checkpoint_seconds, not is_fold
        )

    def write_history(self, folder: Path) -> None:
        """metrics.csv. A logger's own file would repeat or lack rows after a resume."""
        if self.tracked.progress.history:
            write_table(folder / "metrics.csv", pd.DataFrame(self.tracked.progress.history))

    def write_data(self, folder: Path) -> None:
        """splits.csv and the provenance. A resumed run has not read its `init`, so what that had met is kept."""
        earlier = Provenance.beside(folder / "checkpoints" / "best.ckpt", self.origin).seen[1:]
        self.provenance = self.provenance.with_seen(*earlier) if len(self.provenance.seen) == 1 else self.provenance
        write_table(folder / "splits.csv", splits_table(self.manifest))
        self.provenance.write(folder, self.origin)

    def fit(
        self,
        processes: ClusterEnvironment,
        logger: Any = False,
        callbacks: Sequence[Callback] = (),
        is_first: bool = True,
        resume: Path | None = None,
    ) -> None:
        """Call `checkpoints.read_last` before, in the first process, to go on from there.

        `resume` is the folder that the user is told to go on with, if this fit is part of a study or a search.
        """
        arguments = {"accelerator": self.device.type, "default_root_dir": self.folder, "logger": logger}
        arguments |= self.others | {"plugins": [processes, *as_list(self.others.get("plugins"))]}
        shown = [
            LambdaCallback(on_validation_end=lambda *_: self.write_history(self.folder)),
            ProgressDisplay(self.tracked),
        ]
        every = [self.checkpoints, *(shown if is_first else ()), *self.callbacks, *callbacks]
        signals = self.checkpoints.signals
        try:
            self.run(every, self.config.trainer.compile, **arguments)
            signals.deliver()
        except SystemExit:
            if is_first and self.checkpoints.last.exists():
                override = resuming(resume or self.folder, self.config.plugins)
                log.warning(f"Stopped at step {self.tracked.progress.step}. Go on with {override}")
            raise
        except FloatingPointError as error:
            kept = f" The best checkpoint so far is kept: {self.checkpoints.best}"
            raise FloatingPointError(f"{error}{kept if self.checkpoints.best.exists() else ''}") from None
        finally:
            signals.release()
