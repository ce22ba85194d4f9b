"""The processes of a fit: this one alone, a launcher's, or helpers that this one starts.

Lightning's own launcher would run the command again for each rank, which repeats a sweep and makes extra folders.
"""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from lightning.pytorch.plugins import environments

from experiments.config.schema import TrainerSettings
from experiments.runs.launchers import launcher_of
from experiments.runs.machine import child_environment

_SECONDS_TO_LEAVE = 10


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


@contextmanager
def _helpers(folder: Path, settings: TrainerSettings) -> Iterator[LocalProcesses]:
    """Start the ranks after the first, which read the run's folder and write nothing."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    own_threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads or max(1, own_threads // settings.devices))
    command = [sys.executable, "-m", "experiments.runs.rank", str(folder), str(port)]
    # In sessions of their own, so that Ctrl-C reaches only the first rank, which stops them all after a save.
    children = [
        subprocess.Popen(
            [*command, str(rank)], env=child_environment(), stdin=subprocess.DEVNULL, start_new_session=True
        )
        for rank in range(1, settings.devices)
    ]
    has_joined = False
    try:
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
        torch.set_num_threads(own_threads)


@contextmanager
def joined_processes(folder: Path, settings: TrainerSettings) -> Iterator[environments.ClusterEnvironment]:
    if launcher := launcher_of(settings):
        with leaving_the_group():
            is_slurm = launcher == "srun"
            yield (_Srun(auto_requeue=False) if is_slurm else environments.TorchElasticEnvironment())
    elif settings.devices > 1:
        with _helpers(folder, settings) as processes:
            yield processes
    else:
        yield LocalProcesses()
