"""best.ckpt and last.ckpt, from which a fit goes on exactly as if it had not stopped.

Lightning's `ModelCheckpoint` does not write atomically, and saves amid a step's hooks, some of which a restart then
skips or repeats. This saves just before a step begins, and keeps a few counts in place of Lightning's loop state.
"""

import io
import pickle
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from capsnets.formats.checkpoint import Checkpoint, load_weights, read_checkpoint, write_checkpoint
from capsnets.training.progress import BestWeights, Progress, snapshot
from capsnets.training.signals import HeldSignals

_STEPS_BETWEEN_GPU_POLLS = 20  # asking the other processes makes the host wait for the device


def _counts(tracker: dict[str, int], done: int) -> dict[str, int]:
    return dict.fromkeys(tracker, done)


def _seek(trainer: Trainer, progress: Progress) -> None:
    """Put Lightning's loop and the loader just before the next batch."""
    loop = trainer.fit_loop
    loop.setup_data()
    batches = progress.batches
    epoch, batch = divmod(batches, int(trainer.num_training_batches))
    state = loop.state_dict()
    for span in "total", "current":
        state["epoch_progress"][span] = _counts(state["epoch_progress"][span], epoch) | {"ready": epoch + 1}
    counted = state["epoch_loop.batch_progress"]
    counted["total"] = _counts(counted["total"], batches)
    counted["current"] = _counts(counted["current"], batch)
    stepped = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    stepped["total"] = _counts(stepped["total"], progress.step)
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = progress.step
    loop.load_state_dict(state)
    loader: Any = trainer.train_dataloader
    loader.load_state_dict({"served": epoch * len(loader) + batch})


def _callback_states(trainer: Trainer) -> dict[str, Any]:
    states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}  # type: ignore[attr-defined]
    return {key: state for key, state in states.items() if state}


def _require_plain(states: dict[str, Any]) -> None:
    for key, state in states.items():
        buffer = io.BytesIO()
        torch.save(state, buffer)
        try:
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"The callback {key} has a state that a checkpoint cannot hold. Return only tensors and plain types "
                "from its state_dict."
            ) from None


class Resumable(Callback):
    """`origin` goes into each file: the run's id, and how its data was split and read."""

    def __init__(
        self,
        folder: Path,
        origin: dict[str, Any],
        tracked: BestWeights,
        seconds: float = 60,
        after_validation: bool = True,
    ) -> None:
        self.best = folder / "best.ckpt"
        self.last = folder / "last.ckpt"
        self.origin = origin
        self.tracked = tracked
        self.seconds = seconds
        self.after_validation = after_validation
        self.signals = HeldSignals()
        self._resumed: Checkpoint | None = None
        self._has_validated = False

    def read_last(self) -> None:
        """Call it in the first process, which hands the state to the others: they need not share its disk."""
        if not self.last.exists():
            return
        self._resumed = read_checkpoint(self.last)
        if "training" not in self._resumed or self._resumed.get("run_id") != self.origin["run_id"]:
            raise ValueError(f"{self.last} is not this run's last checkpoint. Restore that, or start a new run.")
        self.tracked.progress = Progress(**self._resumed["training"]["progress"])
        # With the images of a checkpoint that the run started from.
        self.origin |= {key: self._resumed[key] for key in ("seen_images", "trained_images") if key in self._resumed}

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._resumed = trainer.strategy.broadcast(self._resumed)
        if self._resumed:
            load_weights(module.model, self._resumed)
            module.on_load_checkpoint(self._resumed)

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        _require_plain(_callback_states(trainer))
        if not self._resumed:
            return
        training = self._resumed["training"]
        self.tracked.progress = Progress(**training["progress"])
        trainer.optimizers[0].load_state_dict(training["optimizer"])
        for group in trainer.optimizers[0].param_groups:
            group["peak_lr"] = group.get("peak_lr") or module.recipe.lr
        if training["precision"]:
            trainer.precision_plugin.load_state_dict(training["precision"])
        module.training_means.restore(torch.as_tensor(training["epoch_totals"]))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if state := training.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(state)
        _seek(trainer, self.tracked.progress)
        trainer.should_stop = self.tracked.progress.stopped_early
        self._resumed = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._saved_at = time.monotonic()
        self._saved_step = trainer.global_step
        self.signals.hold()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._has_validated = self.after_validation and not trainer.sanity_checking

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches or trainer.global_step == self._saved_step:
            return
        is_due = bool(self.signals.received) or time.monotonic() - self._saved_at >= self.seconds
        if trainer.world_size > 1:
            asks = module.device.type == "cpu" or trainer.global_step % _STEPS_BETWEEN_GPU_POLLS == 0
            is_due = asks and trainer.strategy.reduce_boolean_decision(is_due, all=False)
        if is_due or self._has_validated:
            self._save(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save(trainer, module)

    def _write(self, trainer: Trainer, module: Any) -> None:
        tracked = self.tracked
        tracked.update_seconds()
        latest = snapshot(trainer, module) | self.origin
        if tracked.best:  # first, so that last.ckpt never records a best score that has no file
            write_checkpoint(tracked.best | self.origin, self.best)
            tracked.best = None
        latest["training"] = {
            "progress": asdict(tracked.progress),
            "optimizer": trainer.optimizers[0].state_dict(),
            "precision": trainer.precision_plugin.state_dict(),
            "epoch_totals": module.training_means.totals(),
            "callbacks": _callback_states(trainer),
        }
        write_checkpoint(latest, self.last)

    def _save(self, trainer: Trainer, module: Any) -> None:
        """If one process fails here or is told to stop, all stop, and so all can leave their group."""
        stop: BaseException | None = None
        try:
            if trainer.is_global_zero:
                self._write(trainer, module)
            self.signals.deliver()
        except BaseException as error:
            stop = error
        if trainer.strategy.reduce_boolean_decision(stop is not None, all=False):
            raise stop or SystemExit(143)
        self._saved_at = time.monotonic()
        self._saved_step = trainer.global_step
        self._has_validated = False
