"""Keeps a cache within its size, by dropping what was used longest ago."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

FEATURES = "features"  # the folder of files that are dropped one by one
_ENTRY_LOCKS = "[0-9a-f]" * 20 + ".lock"  # Each stands beside a folder that is dropped as a whole.
_SHARE_BETWEEN_COUNTS = 0.02  # of the bound, which a job may write before it looks at what other jobs wrote
_LEASES_HELD = 32


class _Item(NamedTuple):
    used: int  # in nanoseconds
    size: int
    path: str
    is_folder: bool


def mark_used(path: Path) -> bool:
    """Returns whether the path exists."""
    try:
        os.utime(path)
    except OSError:  # It is absent, or another user's.
        return path.exists()
    return True


@lru_cache(maxsize=_LEASES_HELD)
def lease(home: Path) -> FileLock:
    """No job drops this folder while this process lives, and counts it among the last that it opened."""
    for slot in itertools.count():
        with suppress(Timeout):
            lock = FileLock(home.with_suffix(f".{slot}.lease"), thread_local=False)
            lock.acquire(blocking=False)
            break
    return lock


def _files(folder: str | Path) -> Iterator[_Item]:
    # Another job may drop anything meanwhile.
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path)
                continue
            with suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                yield _Item(status.st_mtime_ns, status.st_size, entry.path, False)


def _items(cache: Path) -> Iterator[_Item]:
    """Yields only what the cache itself wrote, since a user may name a folder that holds other files."""
    for of_backbone in cache.glob(f"{FEATURES}/{'[0-9a-f]' * 20}-*"):
        yield from _files(of_backbone)
    for lock in cache.glob(_ENTRY_LOCKS):
        home = lock.with_suffix("")
        with suppress(OSError):
            yield _Item(home.stat().st_mtime_ns, sum(file.size for file in _files(home)), str(home), True)


def _drop(item: _Item) -> bool:
    """Returns whether it is gone. A folder stays while any job builds or uses it."""
    path = Path(item.path)
    try:
        if not item.is_folder:
            path.unlink(missing_ok=True)
            return True
        with ExitStack() as held:
            held.enter_context(FileLock(path.with_suffix(".lock"), blocking=False))
            for taken in path.parent.glob(f"{path.name}.*.lease"):
                held.enter_context(FileLock(taken, blocking=False))
            shutil.rmtree(path)
    except OSError:  # A lock's Timeout is one too.
        return False
    return True


class Room:
    """The space in a cache for one piece of work, such as a fit.

    What was used since the work began is never dropped for it. Otherwise a set that is larger than the cache would
    push out its own start with its end, and never find anything again.
    """

    def __init__(self, cache: Path, gigabytes: float) -> None:
        self._cache = cache
        self._bound = int(gigabytes * 1e9)
        with tempfile.TemporaryFile(dir=cache) as file:  # A shared disk has its own clock.
            self._began = os.fstat(file.fileno()).st_mtime_ns
        self._granted = 0
        self._is_full = False

    def trim(self, wanted: int = 0) -> int:
        """Drops items until `wanted` bytes are free, if it can. Returns the bytes that are free."""
        items = sorted(_items(self._cache))
        free = self._bound - sum(item.size for item in items)
        for item in items:
            if free >= wanted or item.used >= self._began:
                break
            if _drop(item):
                free += item.size
        return free

    def take(self, size: int) -> bool:
        """Returns whether a file of this size may be written. The cache is counted only now and then."""
        if size > self._granted and not self._is_full:
            wanted = max(size, int(_SHARE_BETWEEN_COUNTS * self._bound))
            self._granted = min(wanted, self.trim(wanted))
            self._is_full = size > self._granted
        self._granted -= size
        return not self._is_full
