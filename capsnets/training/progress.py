"""Where a fit stands, and its best weights so far."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Callback, Trainer

from capsnets.formats.checkpoint import Checkpoint, pack


@dataclass
class Progress:
    step: int = 0  # of the optimiser
    seconds: float = 0.0
    best: list[float] | None = None  # the best validation score, and its negated NLL to break ties
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation
    batches: int = 0  # in all epochs
    stopped_early: bool = False


def diverged(what: str, step: int) -> FloatingPointError:
    return FloatingPointError(f"{what} is not finite at step {step}. Lower recipe.lr.")


def snapshot(trainer: Trainer, module: Any) -> Checkpoint:
    checkpoint = pack(module.model)
    # A sum is finite only if all its terms are, and is many times quicker to check.
    if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in checkpoint["state_dict"].values()):
        raise diverged("A weight", trainer.global_step)
    module.on_save_checkpoint(checkpoint)
    epoch = math.ceil(trainer.fit_loop.epoch_loop.batch_progress.total.completed / trainer.num_training_batches)
    return checkpoint | {"global_step": trainer.global_step, "epoch": epoch}


class BestWeights(Callback):
    """Counts steps, records each validation, and keeps the weights that did best in one."""

    def __init__(self, monitor: str = "accuracy") -> None:
        self.monitor = monitor
        self.progress = Progress()
        self.best: Checkpoint | None = None  # None also while the best is one that an earlier attempt wrote

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._started_at = time.monotonic() - self.progress.seconds

    def update_seconds(self) -> None:
        self.progress.seconds = time.monotonic() - self._started_at

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.progress.step = trainer.global_step
        self.progress.batches = trainer.fit_loop.total_batch_idx + 1
        if trainer.global_step == trainer.estimated_stepping_batches and trainer.check_val_every_n_epoch:
            trainer.check_val_every_n_epoch = 1  # the last weights are always validated
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # makes Lightning validate, though the epoch is not over

    def score(self, row: dict[str, float]) -> float:
        """Of a validation; higher is better."""
        if self.monitor in ("nll", "last"):
            return -row["val/nll"]
        if f"val/{self.monitor}" not in row:
            raise ValueError("The validation images are all of one class, so they have no AUROC. Monitor nll.")
        return row[f"val/{self.monitor}"]

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        progress = self.progress
        row = {"epoch": round(progress.batches / trainer.num_training_batches, 4), "step": progress.step}
        row |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        progress.history.append(row)
        score = [self.score(row), -row["val/nll"]]
        if progress.best is None or score > progress.best or self.monitor == "last":
            self.best = snapshot(trainer, module)
            progress.best = score

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.update_seconds()
        self.progress.stopped_early = trainer.global_step < trainer.estimated_stepping_batches
        if self.progress.best is None or self.monitor == "last":  # None if never validated
            self.best = snapshot(trainer, module)
