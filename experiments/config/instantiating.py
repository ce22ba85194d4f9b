"""Lightning's callbacks and plug-ins, and torchmetrics' metrics, from `_target_`.

Only their classes can be named, so that resuming a run that someone sent cannot call anything else.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from lightning import Callback
from lightning.fabric.plugins import CheckpointIO, Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from torchmetrics import Metric

from capsnets.training.metrics import MoreMetrics

_PARTS = Callback, CheckpointIO, Precision, Profiler, Strategy, Metric


def instantiate(key: str, value: Any, **known: Any) -> Any:
    """Each of the `known` arguments goes to a class that has it and was not given it."""
    if isinstance(value, list):
        return [instantiate(key, item, **known) for item in value]
    if not isinstance(value, Mapping):
        return value
    arguments = {
        name: instantiate(f"{key}.{name}", item, **known) for name, item in value.items() if name != "_target_"
    }
    if "_target_" not in value:
        return arguments
    try:
        kind = pkgutil.resolve_name(str(value["_target_"]))
    except (ImportError, AttributeError, ValueError):
        raise ValueError(f"{key}._target_={value['_target_']} cannot be imported. Check it, and plugins=.") from None
    if not (isinstance(kind, type) and issubclass(kind, _PARTS)):
        raise ValueError(
            f"{key}._target_ must be a Lightning callback, strategy, profiler or plug-in class, or one of torchmetrics."
        )
    parameters = {*inspect.signature(kind.__new__).parameters, *inspect.signature(kind.__init__).parameters}
    arguments = {name: known[name] for name in parameters & known.keys()} | arguments
    try:
        return kind(**arguments)
    except Exception as error:  # any class, with errors of its own
        raise ValueError(f"{key} cannot be created: {error}. Correct its arguments.") from None


def make_callbacks(settings: Mapping[str, Any] | None) -> list[Callback]:
    if not isinstance(settings, Mapping | None):
        raise ValueError("callbacks is a group. Write callbacks=early_stopping, or +callbacks.NAME._target_=CLASS.")
    callbacks = {
        name: instantiate(f"callbacks.{name}", callback)
        for name, callback in (settings or {}).items()
        if callback is not None
    }
    for name, callback in callbacks.items():
        if not isinstance(callback, Callback):
            raise ValueError(f"callbacks.{name} is not a callback. Name its class with +callbacks.{name}._target_=.")
    return list(callbacks.values())


def make_metrics(settings: Mapping[str, Any] | None, classes: int) -> list[Callback]:
    """The data gives the number of classes, so that one command can sweep over several sets."""
    metrics = {
        name: instantiate(f"metrics.{name}", arguments, num_classes=classes, num_labels=classes)
        for name, arguments in (settings or {}).items()
        if arguments is not None
    }
    return [MoreMetrics(metrics)] if metrics else []
