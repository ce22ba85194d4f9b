"""Which files a stored run joined into samples."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from datamodules.options import DataOptions


def finds_volumes(options: DataOptions) -> bool:
    """Before format 7, only `data.sample` joined slices or sequences, and no mask was read."""
    return (options.read_as or 7) >= 7


def sampled_as_stored(options: DataOptions) -> DataOptions:
    return options if finds_volumes(options) else replace(options, masks=options.masks or "none", stacked=False)


def found_volumes(stored: Mapping[str, Any]) -> bool:
    """Tells the same of the options in a checkpoint."""
    return finds_volumes(DataOptions(read_as=stored.get("read_as")))
