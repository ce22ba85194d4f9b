"""The processes of a run. The helpers among them read the run's folder, and write nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from lightning.pytorch.plugins.environments import ClusterEnvironment

from capsnets.training import processes
from experiments.config.schema import TrainerSettings
from experiments.runs.launchers import launcher_of


@contextmanager
def joined_processes(folder: Path, settings: TrainerSettings) -> Iterator[ClusterEnvironment]:
    helper = "experiments.runs.rank", str(folder)
    # A launcher's group outlives a fit in Python, since the next fold needs it. A run has only this one fit.
    leaving = processes.leaving_the_group() if launcher_of(settings) else nullcontext()
    with leaving, processes.joined_processes(settings.devices, settings.num_nodes, helper, settings.threads) as group:
        yield group
