"""The processes of a fit: this one alone, a launcher's, or helpers that this one starts.

Lightning's own launcher would run the command again for each rank, which repeats a sweep and makes extra folders. In a
notebook it would fork, which fails once a GPU has been used, and which leaves the best weights in a process that ends.
"""

import io
import mmap
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins import environments

from capsnets.launchers import find_launcher

Helper = Sequence[str] | Callable[[environments.ClusterEnvironment], object]  # a module with its arguments, or a call
_SECONDS_TO_LEAVE = 10
_READY = b"ready to join"


class LocalProcesses(environments.LightningEnvironment):
    """Also keeps Lightning from taking a Slurm job for a cluster that it should manage."""

    def __init__(self, rank: int = 0, port: int = 0) -> None:
        super().__init__()
        self.rank = rank
        self.port = port

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return "127.0.0.1"

    @property
    def main_port(self) -> int:
        return self.port

    def local_rank(self) -> int:
        return self.rank

    def node_rank(self) -> int:
        return 0


class _Srun(environments.SLURMEnvironment):
    """`srun --ntasks` is fine here: the number of processes has been checked against the trainer's."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass


@contextmanager
def leaving_the_group() -> Iterator[None]:
    """Each rank leaves before any ends: with NCCL, leaving hangs once another has been killed."""
    try:
        yield
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def count_devices(settings: Mapping[str, Any]) -> int:
    """Takes the arguments of a Trainer, whose `devices` may be a number, a list of GPUs or all of them."""
    devices = settings["devices"]
    if settings["accelerator"] == "cuda":
        return len(CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices) or ())
    return int(devices) if str(devices).isdigit() else 1


def child_environment() -> dict[str, str]:
    """For a Python process that imports this copy of the code and the user's, on as many threads as this one."""
    search_path = [str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)]
    threads = str(torch.get_num_threads())
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": threads}


class _Pickler(cloudpickle.Pickler):
    """It sends a notebook's classes whole, and the cache of pixels by its file name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and os.path.exists(str(value.filename)):
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape)
        return super().reducer_override(value)


def _pickled(work: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(work)
    except Exception as error:  # Each class may refuse in its own way.
        raise ValueError(
            f"Several devices need a model, callbacks and a logger that can be pickled ({error}). Use one device."
        ) from error
    return buffer.getvalue()


def report_ready() -> None:
    """A helper calls this before it joins. Else the first process would wait for one that has failed to start."""
    sys.stdout.flush()
    os.write(1, _READY)
    os.dup2(2, 1)


def _await_ready(children: Sequence[Any], work: bytes) -> None:
    for child in children:
        with suppress(OSError), child.stdin:
            child.stdin.write(work)
    for child in children:
        with child.stdout:
            if not any(_READY in line for line in child.stdout):
                raise ValueError("Another process of this fit did not start. See its message above.")


@contextmanager
def _helpers(devices: int, helper: Helper, threads: int | None) -> Iterator[LocalProcesses]:
    """Start the ranks after the first."""
    module, work = (["capsnets.training.rank"], _pickled(helper)) if callable(helper) else (helper, b"")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads or max(1, threads_before // devices))
    # In sessions of their own, so that Ctrl-C reaches only the first rank, which stops them all after a save.
    children = [
        subprocess.Popen(
            [sys.executable, "-m", *module, str(port), str(rank)],
            env=child_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # This is the same on Windows.
        )
        for rank in range(1, devices)
    ]
    has_joined = False
    try:
        _await_ready(children, work)
        with leaving_the_group():
            try:
                yield LocalProcesses(0, port)
            finally:
                has_joined = torch.distributed.is_initialized()
    finally:
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_LEAVE if has_joined else 0)
            child.kill()
            child.wait()
        torch.set_num_threads(threads_before)


@contextmanager
def joined_processes(
    devices: int, nodes: int, helper: Helper, threads: int | None = None
) -> Iterator[environments.ClusterEnvironment]:
    """`helper` is what the other ranks run, unless a launcher has started them."""
    if devices * nodes > 1 and (launcher := find_launcher(devices, nodes)):
        yield _Srun(auto_requeue=False) if launcher == "srun" else environments.TorchElasticEnvironment()
    elif devices > 1:
        with _helpers(devices, helper, threads) as processes:
            yield processes
    else:
        yield LocalProcesses()
