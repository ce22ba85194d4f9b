"""What happens around each training step: seeding, guards, checkpoints, logs and progress."""

import logging
import math
import shlex
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from rich import progress as bars

from capsnets.norm import refresh_statistics
from datamodules.batches import Split
from experiments.console import console
from experiments.training.state import Checkpoints, Progress, diverged, restore_training

log = logging.getLogger(__name__)

_STEPS_BETWEEN_GPU_CHECKS = 100  # looking at a loss makes the host wait for the device
_SECONDS_BETWEEN_LINES = 30


class Reproducible(Callback):
    """Restores the optimiser, and seeds each step by its number, so that no generator state needs saving."""

    def __init__(self, seed: int, first_step: int, training: dict[str, Any] | None) -> None:
        self.seed, self.first_step, self.training = seed, first_step, training

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self.training:
            restore_training(module, self.training)

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        seed = hash((self.seed, self.first_step + trainer.global_step, trainer.global_rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if module.device.type == "cuda":
            torch.cuda.manual_seed(seed)


class FreshStatistics(Callback):
    """Before each validation, measures the normalisation's statistics anew on the same few training images."""

    def __init__(self, train: Split) -> None:
        count = min(train.size, max(512, min(2048, train.size // 25)))
        chosen = np.random.default_rng(0).permutation(train.size)[:count]
        self.train, self.batches = train, np.array_split(chosen, math.ceil(count / train.batch_size))

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        refresh_statistics(module.model, (self.train.take(batch)[0].to(module.device) for batch in self.batches))


class Keeper(Callback):
    """Writes checkpoints, stops at a loss that is not finite, and ends at a signal with the work saved."""

    def __init__(
        self,
        progress: Progress,
        checkpoints: Checkpoints,
        settings: dict[str, Any],
        on_epoch: Callable[[dict[str, float]], None],
    ) -> None:
        self.progress, self.checkpoints, self.settings, self.on_epoch = progress, checkpoints, settings, on_epoch
        self.losses: list[torch.Tensor] = []
        self.signal = 0
        self.previous_handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.saved_at = time.monotonic()
        self.started_at = self.saved_at - self.progress.seconds
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:  # Lightning's own handler would exit with status 0
                self.previous_handlers[number] = signal.signal(number, self._on_signal)

    def restore_signals(self) -> None:
        if signal.SIGINT in self.previous_handlers:  # Lightning puts SIGTERM's back itself
            signal.signal(signal.SIGINT, self.previous_handlers.pop(signal.SIGINT))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise SystemExit(128 + number)
        self.signal = number

    def exit_if_signalled(self) -> None:
        if self.signal:
            folder = shlex.quote(f"resume={self.checkpoints.last.parents[1]}")
            log.warning(f"Stopped at step {self.progress.step}. Go on with {folder}")
            raise SystemExit(128 + self.signal)

    def _check_losses(self) -> None:
        finite, self.losses = torch.stack(self.losses).isfinite().tolist() if self.losses else [], []
        if not all(finite):
            raise diverged(
                "The loss", self.progress.step - len(finite) + finite.index(False) + 1, self.checkpoints.best
            )

    def _save(self, module: Any, is_best: bool = False) -> None:
        self._check_losses()
        self.saved_at = time.monotonic()
        self.progress.seconds = self.saved_at - self.started_at
        self.checkpoints.write(module, self.progress, is_best)
        self.exit_if_signalled()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.progress.step += 1
        self.losses.append(outputs["loss"])
        if module.device.type == "cpu" or len(self.losses) >= _STEPS_BETWEEN_GPU_CHECKS:
            self._check_losses()
        due = time.monotonic() - self.saved_at >= self.settings["checkpoint_seconds"]
        if (due or self.signal) and not trainer.is_last_batch:  # an epoch's last step is saved with its validation
            self._save(module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        step, monitor = self.progress.step, self.settings["monitor"]
        row = {"epoch": round(step / self.checkpoints.steps_per_epoch, 4), "step": step}
        row |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        score = [-row["val/nll"] if monitor == "nll" else row[f"val/{monitor}"], -row["val/nll"]]
        is_best = self.progress.best is None or score > self.progress.best
        if is_best:
            self.progress.best = score
        self.progress.history.append(row)
        self.on_epoch(row)
        self._save(module, is_best)


class ProgressDisplay(Callback):
    """A bar in a terminal, an occasional line elsewhere, and a line for each epoch; all with the time left."""

    def __init__(self, progress: Progress, steps: range, steps_per_epoch: int) -> None:
        self.progress, self.steps, self.epochs = progress, steps, -(-steps.stop // steps_per_epoch)
        columns = *bars.Progress.get_default_columns(), bars.TextColumn("left")
        self.bar = bars.Progress(*columns, console=console, transient=True, auto_refresh=False)
        self.bar.disable = not console.is_terminal
        self.task = self.bar.add_task("Training", total=steps.stop, completed=steps.start)
        self.first_done_at = self.shown_at = 0.0

    def _time_left(self) -> str:
        pace = (time.monotonic() - self.first_done_at) / max(1, self.progress.step - self.steps.start - 1)
        return f"{timedelta(seconds=round(pace * (self.steps.stop - self.progress.step)))} left"

    def on_train_batch_end(self, *_: Any) -> None:
        now = time.monotonic()
        if not self.first_done_at:  # the first step may compile, and says nothing of the pace
            self.first_done_at = self.shown_at = now
            self.bar.start()
        if now - self.shown_at > (_SECONDS_BETWEEN_LINES if self.bar.disable else 0.5):
            self.shown_at = now
            self.bar.update(self.task, completed=self.progress.step, refresh=True)
            if self.bar.disable:
                log.info(f"Step {self.progress.step:,} of {self.steps.stop:,}, {self._time_left()}")

    def show_epoch(self, row: dict[str, float]) -> None:
        self.shown_at = time.monotonic()
        log.info(
            f"Epoch {len(self.progress.history)}/{self.epochs}: loss {row['train/loss']:.3f}, "
            f"train {row['train/accuracy']:.1%}, validation {row['val/accuracy']:.1%}, {self._time_left()}"
        )

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()
