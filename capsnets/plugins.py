"""Users' own files and modules, which register models and data sets as they are imported."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def _module_name(path: Path) -> str:
    """A file keeps its name, for `_target_=NAME.CLASS`, unless another module has that."""
    try:
        found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    except ValueError:  # A module of that name was made by hand.
        found = None
    is_this_file = found and found.origin and Path(found.origin).resolve() == path
    return path.stem if is_this_file else f"plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def _import_file(path: Path) -> None:
    if str(path.parent) not in sys.path:  # It may import the files beside it, which must not hide a library.
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    if (name := _module_name(path)) in sys.modules:
        return
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def import_plugins(plugins: Iterable[str]) -> None:
    """Each is a file that ends in .py, or the name of a module. None is imported twice."""
    for plugin in plugins:
        path, is_file = Path(plugin).expanduser().resolve(), plugin.endswith(".py")
        if is_file and not path.is_file():
            raise ValueError(f"There is no plugin file {path}. Correct plugins=.")
        try:
            _import_file(path) if is_file else importlib.import_module(plugin)
        except Exception as error:  # The user's code may raise anything.
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            where = f" at its line {lines[-1]}" if lines else ""
            cure = "Correct it." if is_file else "Give a file's path with its .py, or a module that Python can import."
            raise ValueError(f"The plugin {plugin} failed{where} ({type(error).__name__}: {error}). {cure}") from error
