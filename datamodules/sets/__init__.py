"""Data sets by name. Each module in this folder is imported, so a new set needs only its own file."""

import importlib
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.discover.inputs import Files
from datamodules.discover.splits_file import read_splits_file, with_given_split
from datamodules.manifest import Manifest
from datamodules.options import ARRAYS, FOLDER_SETTINGS, TABLE_SETTINGS, Augmentation, DataOptions
from datamodules.read.files import find_images
from datamodules.read.frames import is_small_cube
from datamodules.read.opening import quiet_decoders
from datamodules.read.planes import are_small_cubes
from datamodules.read.volumes import is_volume_file, volume_shape
from datamodules.sets.npz import holds_volumes
from datamodules.source import Source

Loader = Callable[[DataOptions], Source | Manifest | Files]
_HEADERS_READ = 25


class SetDefaults(NamedTuple):
    """What a recipe takes from the data set. See `register_set`."""

    epochs: int = 30
    augment: Augmentation = Augmentation()
    thumbnails: bool = False
    small_volumes: bool = False


_LOADERS: dict[str, Loader] = {}
_DEFAULTS: dict[str, SetDefaults] = {}


def register_set(name: str, **defaults: Any) -> Callable[[Loader], Loader]:
    """Register a function from `DataOptions` to a `Source`, as a decorator.

    Args:
        name: The data set's name, for `DataOptions(name=...)`.
        **defaults: `epochs` and `augment` are for models whose recipe has none.
            `thumbnails=True` says that the images have 32 pixels or fewer, and `small_volumes=True` that they are
            cubes of 64 voxels or fewer.
    """

    def register(loader: Loader) -> Loader:
        _LOADERS[name] = loader
        _DEFAULTS[name] = SetDefaults(**defaults)
        return loader

    return register


def set_defaults(name: str) -> SetDefaults:
    return _DEFAULTS.get("folder" if name == ARRAYS else name, SetDefaults())


@lru_cache(maxsize=8)
def _holds_small_cubes(root: Path) -> bool:
    """By a few headers, since the size that images are read at depends on it. Reading will report what is wrong."""
    with suppress(Exception), quiet_decoders():
        folder = root.parent if root.is_file() else root
        if root.suffix != ".npz" and (first := next(images := find_images(folder), None)):
            files = [first, *images] if is_volume_file(first) else []
            spread = files[:: len(files) // _HEADERS_READ + 1]
            return are_small_cubes([is_volume_file(file) and is_small_cube(volume_shape(file)[:3]) for file in spread])
        (arrays,) = [root] if root.is_file() else folder.glob("*.npz")
        return is_small_cube(holds_volumes(arrays))
    return False


def defaults_for(options: DataOptions) -> SetDefaults:
    defaults = set_defaults(options.name)
    is_small = options.name == "folder" and _holds_small_cubes(options.folder)
    return defaults._replace(small_volumes=True) if is_small else defaults


def list_sets() -> list[str]:
    return sorted(_LOADERS)


def _names_splits_file(options: DataOptions) -> bool:
    try:
        return read_splits_file(options.table()) is not None
    except ValueError:
        return False


def load_set(options: DataOptions) -> Manifest | Files:
    if options.name not in _LOADERS:
        raise ValueError(
            f"There is no data set {options.name!r}. Choose from {', '.join(list_sets())}. For your own, add "
            "plugins=[FILE.py], or import that file in Python."
        )
    if options.name != "folder":
        options.refuse([*TABLE_SETTINGS, *FOLDER_SETTINGS], f"the set {options.name} has its own labels and groups.")
    loaded = _LOADERS[options.name](options)
    if isinstance(loaded, Files):
        return loaded
    loaded = loaded.as_manifest(options) if isinstance(loaded, Source) else replace(loaded, options=options)
    if options.name == "folder" or options.csv is None:
        return loaded
    is_published = loaded.public or options.name == "covid"  # A user's loader may read a table of its own.
    return with_given_split(loaded) if is_published or _names_splits_file(options) else loaded


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
