"""Lightning's DDP on one machine, with the job's own process as rank 0.

Lightning's launcher would run the command again for each rank, which repeats a sweep and makes extra folders.
"""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from experiments.machine import child_environment


class Peers(LightningEnvironment):
    """Also keeps Lightning from taking a Slurm job for a cluster that it should manage."""

    def __init__(self, rank: int = 0, port: int = 0) -> None:
        super().__init__()
        self.rank, self.port = rank, port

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


@contextmanager
def helpers(folder: Path, processes: int, threads: int | None) -> Iterator[Peers]:
    """Start the ranks after the first, which read the run's folder and write nothing."""
    if processes == 1:
        yield Peers()
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    own_threads = torch.get_num_threads()
    torch.set_num_threads(threads or max(1, own_threads // processes))
    command, environment = (
        [sys.executable, "-m", "experiments.training.helper", str(folder), str(port)],
        child_environment(),
    )
    # In sessions of their own, so that Ctrl-C reaches only rank 0, which saves and then ends them.
    children = [
        subprocess.Popen([*command, str(rank)], env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        for rank in range(1, processes)
    ]
    try:
        yield Peers(0, port)
    finally:
        for child in children:
            child.kill()
            child.wait()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        torch.set_num_threads(own_threads)
