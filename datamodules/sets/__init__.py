"""Data sets by name. Each module in this folder is imported, so a new set needs only its own file."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from datamodules.layouts.arrays import ARRAYS
from datamodules.layouts.splits_file import read_splits_file, with_given_split
from datamodules.options import FOLDER_SETTINGS, TABLE_SETTINGS, Augmentation, DataOptions
from datamodules.source import Source

Loader = Callable[[DataOptions], Source]


class SetDefaults(NamedTuple):
    """What a recipe takes from the data set. See `register_set`."""

    epochs: int = 30
    augment: Augmentation = Augmentation()
    thumbnails: bool = False


_LOADERS: dict[str, Loader] = {}
_DEFAULTS: dict[str, SetDefaults] = {}


def register_set(name: str, **defaults: Any) -> Callable[[Loader], Loader]:
    """Register a function from `DataOptions` to a `Source`, as a decorator.

    Args:
        name: The data set's name, for `DataOptions(name=...)`.
        **defaults: `epochs` and `augment` are for models whose recipe has none.
            `thumbnails=True` says that the images have 32 pixels or fewer.
    """

    def register(loader: Loader) -> Loader:
        _LOADERS[name] = loader
        _DEFAULTS[name] = SetDefaults(**defaults)
        return loader

    return register


def set_defaults(name: str) -> SetDefaults:
    return _DEFAULTS.get("folder" if name == ARRAYS else name, SetDefaults())


def list_sets() -> list[str]:
    return sorted(_LOADERS)


def _names_splits_file(options: DataOptions) -> bool:
    try:
        return read_splits_file(options.table()) is not None
    except ValueError:
        return False


def load_source(options: DataOptions) -> Source:
    if options.name not in _LOADERS:
        raise ValueError(f"There is no data set {options.name!r}. Choose from {', '.join(list_sets())}.")
    if options.name == "folder":
        return _LOADERS[options.name](options)
    options.refuse([*TABLE_SETTINGS, *FOLDER_SETTINGS], f"the set {options.name} has its own labels and groups.")
    source = _LOADERS[options.name](options)
    if options.csv is None:
        return source
    is_published = source.public or options.name == "covid"  # a user's loader may read a table of its own
    return with_given_split(source, options) if is_published or _names_splits_file(options) else source


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
