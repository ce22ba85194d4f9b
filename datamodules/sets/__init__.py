"""Data sets by name. Each module in this folder is imported, so a new set needs only its own file."""

import importlib
import pkgutil
from collections.abc import Callable

from datamodules.options import DataOptions
from datamodules.source import Source

Loader = Callable[[DataOptions], Source]
_LOADERS: dict[str, Loader] = {}


def register_set(name: str) -> Callable[[Loader], Loader]:
    def register(loader: Loader) -> Loader:
        _LOADERS[name] = loader
        return loader

    return register


def list_sets() -> list[str]:
    return sorted(_LOADERS)


def load_source(options: DataOptions) -> Source:
    if options.name not in _LOADERS:
        raise ValueError(f"There is no data set {options.name!r}. Choose from {', '.join(list_sets())}.")
    return _LOADERS[options.name](options)


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
