"""Lightning's Trainer, with our defaults and our messages."""

import difflib
import inspect
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from capsnets.devices import choose_device
from capsnets.training.guard import FiniteLoss
from capsnets.training.progress import BestWeights

log = logging.getLogger(__name__)

_FEWEST_VALIDATIONS = 3
_VALIDATIONS_FOR_A_CURVE = 3


def require_trainer_arguments(names: Sequence[str], prefix: str = "") -> None:
    known = list(inspect.signature(Trainer).parameters)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {prefix}{close[0]}?" if close else "Leave it out."
            raise ValueError(f"{prefix}{name} is not an argument of Lightning's Trainer. {hint}")


@contextmanager
def _plain_speaking_lightning() -> Iterator[None]:
    """No banners, no advice on loaders that need no workers, and a user's mistakes as `ValueError`."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    for logger in loggers:
        if logger.level >= logging.INFO:
            logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for category in PossibleUserWarning, FutureWarning, DeprecationWarning:
                warnings.filterwarnings("ignore", category=category, module="lightning")
            warnings.filterwarnings("ignore", "GPU available but not used|Checkpoint directory .* is not empty")
            warnings.showwarning = lambda message, *_, **__: log.warning(" ".join(str(message).split()))
            yield
    except MisconfigurationException as error:
        raise ValueError(f"Lightning refused the settings: {' '.join(str(error).split())}") from None
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _epochs_between_validations(data: Any, epochs: int) -> int:
    """Enough steps to train on about twice as many images as a validation takes, and yet a few validations in a run."""
    train, val = (data.subset(part).size for part in ("train", "val"))
    interval = 2 * val // train
    return max(1, min(interval, epochs // _FEWEST_VALIDATIONS) if epochs > 0 else interval)


def run_trainer(
    module: LightningModule,
    data: Any,
    tracked: BestWeights,
    callbacks: Sequence[Callback],
    epochs: int,
    sparse_validation: bool = True,
    **arguments: Any,
) -> Trainer:
    """Fit for `epochs`, unless the `arguments` of the Trainer give a length."""
    require_trainer_arguments(list(arguments))
    settings: dict[str, Any] = {
        "devices": 1,
        "logger": False,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "max_steps": -1,
    }
    settings |= {name: value for name, value in arguments.items() if value is not None}
    settings.setdefault("max_epochs", epochs if settings["max_steps"] == -1 else -1)
    if tracked.monitor == "last" and not any(hasattr(callback, "monitor") for callback in callbacks):
        # Validation then chooses nothing, and on a small set it would take as long as training.
        interval = math.ceil(max(1, settings["max_epochs"]) / _VALIDATIONS_FOR_A_CURVE)
        settings.setdefault("check_val_every_n_epoch", interval)
    elif sparse_validation and "val_check_interval" not in settings:
        settings.setdefault("check_val_every_n_epoch", _epochs_between_validations(data, settings["max_epochs"]))
    if settings.setdefault("accelerator", "auto") in ("auto", "gpu", "cuda", "mps"):
        settings["accelerator"] = choose_device(settings["accelerator"]).type
    with _plain_speaking_lightning():
        try:
            trainer = Trainer(callbacks=[FiniteLoss(), tracked, *callbacks], **settings)
        except TypeError as error:
            raise MisconfigurationException(error) from None
        trainer.fit(module, datamodule=data)
    if not tracked.progress.step:
        raise ValueError("These settings of the Trainer allow no training step. Raise max_epochs or the limits.")
    return trainer
