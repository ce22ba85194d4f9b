"""Working memory that is reused from step to step.

The allocator hands large blocks back to the system, and faulting them in again took a quarter of a step.
"""

import math
import os
import threading
import weakref

import numpy as np
import torch

from capsnets.kernels.cpu.layout import Array
from capsnets.kernels.cpu.simd import LANES

_MOST_SPARE_FLOATS = 128 * 2**20
_LEAST_POOLED = 2**14  # floats; the allocator keeps smaller blocks itself
_MOST_SPARE_BLOCKS = 48
_spare: list[Array] = []  # oldest first
_lock = threading.RLock()  # the garbage collector may release a block while this thread holds it


# glibc gives freed memory back until it has seen a large block freed. This spares PyTorch's tensors those faults too.
torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it is not in this process


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)


def _release(block: Array) -> None:
    with _lock:
        _spare.append(block)
        while len(_spare) > _MOST_SPARE_BLOCKS or sum(map(len, _spare)) > _MOST_SPARE_FLOATS:
            del _spare[0]


def _claim(size: int) -> Array:
    with _lock:
        fitting = [block for block in _spare if size <= len(block) <= 2 * size]
        if fitting:
            best = min(fitting, key=len)
            _spare[:] = [block for block in _spare if block is not best]
            return best
    return torch.empty(size, dtype=torch.float32, device="cpu").numpy()  # NumPy would not align it


def lanes(*shape: int) -> Array:
    """An uninitialised array [*shape, LANES], whose memory is reused once nothing refers to it."""
    size = math.prod(shape) * LANES
    if size < _LEAST_POOLED:
        return torch.empty(*shape, LANES, dtype=torch.float32, device="cpu").numpy()
    block = _claim(size)
    array = np.asarray(block.data)  # through a buffer, so that views keep this array alive and not `block`
    weakref.finalize(array, _release, block).atexit = False
    return array[:size].reshape(*shape, LANES)


def release_spare() -> None:
    with _lock:
        _spare.clear()
