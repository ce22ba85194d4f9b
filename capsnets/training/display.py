"""What a fit shows of its progress."""

import logging
import math
import time
from typing import Any

from lightning import Callback, Trainer
from tqdm import tqdm

from capsnets.training.progress import BestWeights
from datamodules.progress import progress

log = logging.LoggerAdapter(logging.getLogger(__name__), {"routine": True})


class ProgressDisplay(Callback):
    """One bar for the whole run, and a line for each validation. Lightning's bars cannot say when the run will end."""

    def __init__(self, tracked: BestWeights) -> None:
        self.tracked = tracked
        self.bar: Any = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        done, steps = trainer.global_step, int(trainer.estimated_stepping_batches)
        self.epochs = math.ceil(steps / math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
        log.info(f"{f'Resuming after step {done:,} of' if done else 'Training for'} {steps:,} steps.")
        self.done, self.steps = done, steps

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.bar is None and trainer.is_global_zero:  # only now, since computing features would spoil the estimate
            self.start = time.monotonic()
            self.bar = progress(None, "Training", self.steps, initial=self.done, unit="step")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.bar is not None:
            self.bar.update(trainer.global_step - self.bar.n)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking and self.bar is not None:
            row = self.tracked.progress.history[-1]
            scores = f"loss {row['train/loss']:.3f}"
            if "val/accuracy" in row:
                scores += f", train {row['train/accuracy']:.1%}, validation {row['val/accuracy']:.1%}"
            elif "val/auroc" in row:
                scores += f", validation AUROC {row['val/auroc']:.3f}"
            elif "val/mae" in row:
                scores += f", validation MAE {row['val/mae']:.4g}"
            self.bar.set_postfix_str(scores, refresh=False)
            pace = (time.monotonic() - self.start) / max(1, trainer.global_step - self.done)
            left = tqdm.format_interval(pace * max(0, self.steps - trainer.global_step))
            log.info(f"Epoch {trainer.current_epoch + 1}/{self.epochs}: {scores}; {left} left")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.tracked.progress.stopped_early:
            log.info(f"Stopped early, at step {trainer.global_step:,} of {self.steps:,}.")
