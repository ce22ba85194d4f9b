"""Folders of derived data that are built once, by one process, and rebuilt when their sources change."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from datamodules.options import DataOptions
from datamodules.read.cache_bound import Room, lease, mark_used

_FORMAT = 5  # raise it when what a cache holds changes


def cache_folder(options: DataOptions) -> Path:
    chosen = options.cache_dir or os.environ.get("CAPSNETS_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "capsnets"
    folder = Path(str(chosen or default)).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write the cache {folder}: {error.strerror}. Set data.cache_dir.") from None
    return folder


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def file_state(file: Path) -> list[int]:
    try:
        status = file.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def state_of(files: Iterable[Path]) -> str:
    """Changes when any of the files does."""
    return _digest([[str(file), *file_state(file)] for file in files])


@contextmanager
def cache_entry(
    options: DataOptions,
    identity: Sequence[object],
    state: str,
    build: Callable[[Path], None],
    is_whole: Callable[[Path], bool],
) -> Iterator[Path]:
    """The folder that `build` filled for this `state` of its sources, locked while it is being opened."""
    home = cache_folder(options) / _digest([_FORMAT, *identity])
    entry = home / _digest(state)
    with FileLock(home.with_suffix(".lock")):
        home.mkdir(exist_ok=True)
        lease(home)
        mark_used(home)
        if not is_whole(entry):
            for stale in home.iterdir():
                shutil.rmtree(stale, ignore_errors=True)
            partial = home / "partial"
            partial.mkdir(exist_ok=True)
            try:
                build(partial)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            Room(home.parent, options.cache_gb).trim()
        yield entry
