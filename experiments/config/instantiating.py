"""Lightning's callbacks and plug-ins from `_target_`.

Only their classes can be named, so that resuming a run that someone sent cannot call anything else.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any

from lightning import Callback
from lightning.fabric.plugins import CheckpointIO, Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy

_PARTS = Callback, CheckpointIO, Precision, Profiler, Strategy


def instantiate(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [instantiate(key, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    arguments = {name: instantiate(f"{key}.{name}", item) for name, item in value.items() if name != "_target_"}
    if "_target_" not in value:
        return arguments
    try:
        kind = pkgutil.resolve_name(str(value["_target_"]))
    except (ImportError, AttributeError, ValueError):
        raise ValueError(f"{key}._target_={value['_target_']} cannot be imported. Check it, and PYTHONPATH.") from None
    if not (isinstance(kind, type) and issubclass(kind, _PARTS)):
        raise ValueError(f"{key}._target_ must be a Lightning callback, strategy, profiler or plug-in class.")
    try:
        return kind(**arguments)
    except Exception as error:  # any class, with errors of its own
        raise ValueError(f"{key} cannot be created: {error}. Correct its arguments.") from None


def make_callbacks(settings: Mapping[str, Any] | None) -> list[Callback]:
    if not isinstance(settings, Mapping | None):
        raise ValueError("callbacks is a group. Write callbacks=early_stopping, or +callbacks.NAME._target_=CLASS.")
    callbacks = {
        name: instantiate(f"callbacks.{name}", own) for name, own in (settings or {}).items() if own is not None
    }
    for name, callback in callbacks.items():
        if not isinstance(callback, Callback):
            raise ValueError(f"callbacks.{name} is not a callback. Name its class with +callbacks.{name}._target_=.")
    return list(callbacks.values())
