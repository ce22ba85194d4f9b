"""Running a kernel's workers, safely under each of Numba's threading layers.

`workqueue`, which macOS gets, aborts if two threads enter it, and GNU OpenMP ends a process that uses it after a fork.
"""

import os
import threading
from typing import Any

import numba
import torch

from capsnets.kernels.cpu.simd import config


class _Pool:
    lock = threading.Lock()
    is_usable = True


def _after_fork() -> None:
    _Pool.lock = threading.Lock()  # the thread that held it is not in this process
    _Pool.is_usable = False


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)


def available_workers() -> int:
    return int(min(torch.get_num_threads(), config.NUMBA_NUM_THREADS))


def run_workers(alone: Any, together: Any, workers: int, *arguments: Any) -> None:
    """`alone(worker, workers, ...)` is one worker's share, and `together(workers, ...)` runs all at once."""
    if workers == 1 or not _Pool.is_usable:
        for worker in range(workers):
            alone(worker, workers, *arguments)
        return
    with _Pool.lock:
        wanted = torch.get_num_threads()
        threads = available_workers()
        if numba.get_num_threads() != threads:
            numba.set_num_threads(threads)
        if torch.get_num_threads() != wanted:  # starting Numba's pool can reset PyTorch's count
            torch.set_num_threads(wanted)
        together(workers, *arguments)
