"""Where a run stands, and its checkpoints.

These hold our own few fields and not Lightning's loop state, which changes between its releases and
skips validation after some restarts. A resumed run is a new `fit` over the remaining steps.
"""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from capsnets.checkpoint import describe, read_checkpoint, write_checkpoint
from capsnets.module import ClassifierModule


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best: list[float] | None = None  # the best checkpoint's validation score, and its negated NLL to break ties
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation


def total_steps(trainer: dict[str, Any], default_epochs: int, steps_per_epoch: int) -> int:
    limits = [steps for steps in (trainer["max_steps"], (trainer["max_epochs"] or 0) * steps_per_epoch) if steps]
    return int(min((steps for steps in limits if steps > 0), default=default_epochs * steps_per_epoch))


class Checkpoints:
    """`origin` goes into each file: the run's id and how its data was split and read."""

    def __init__(self, folder: Path, origin: dict[str, Any], steps_per_epoch: int) -> None:
        self.best, self.last = folder / "checkpoints" / "best.ckpt", folder / "checkpoints" / "last.ckpt"
        self.origin, self.steps_per_epoch = origin, steps_per_epoch

    def read_last(self) -> dict[str, Any] | None:
        if not self.last.exists():
            return None
        checkpoint = read_checkpoint(self.last)
        if "training" not in checkpoint or checkpoint.get("run_id") != self.origin["run_id"]:
            raise ValueError(f"{self.last} is not this run's last checkpoint. Restore that, or start a new run.")
        return checkpoint

    def write(self, module: ClassifierModule, progress: Progress, is_best: bool = False) -> None:
        weights = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise diverged("A weight", progress.step, self.best)
        content = describe(module.model) | self.origin | {"state_dict": weights, "global_step": progress.step}
        content["epoch"] = math.ceil(progress.step / self.steps_per_epoch)
        if is_best:  # first, so that last.ckpt never records a best score that has no file
            write_checkpoint(content, self.best)
        training = {
            "progress": asdict(progress),
            "optimizer": module.trainer.optimizers[0].state_dict(),
            "precision": module.trainer.precision_plugin.state_dict(),
            "epoch_totals": module.totals.cpu(),
        }
        write_checkpoint(content | {"training": training}, self.last)


def restore_training(module: ClassifierModule, training: dict[str, Any]) -> None:
    module.trainer.optimizers[0].load_state_dict(training["optimizer"])
    if training["precision"]:
        module.trainer.precision_plugin.load_state_dict(training["precision"])
    module.totals = torch.as_tensor(training["epoch_totals"]).clone()


def diverged(what: str, step: int, best: Path) -> FloatingPointError:
    kept = f" The best checkpoint so far is kept: {best}" if best.exists() else ""
    return FloatingPointError(f"{what} is not finite at step {step}. Lower recipe.lr.{kept}")
