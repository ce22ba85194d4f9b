"""The tasks behind the command line, and two of them as Python calls."""

from typing import Any

__all__ = ["explain", "predict"]


def __getattr__(name: str) -> Any:
    # On demand: importing PyTorch here would delay `--help` and every message about a typing mistake.
    if name in __all__:
        from experiments import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
