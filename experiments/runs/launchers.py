"""Jobs whose processes torchrun or srun has started."""

import os
from collections.abc import Collection

from experiments.config.schema import TrainerSettings
from experiments.config.tree import Tree, with_values

_TORCHRUN = "RANK", "LOCAL_RANK", "WORLD_SIZE"


def _number(name: str, default: int = 1) -> int:
    return int(os.environ.get(name, default))


def _is_torchrun() -> bool:
    return all(name in os.environ for name in _TORCHRUN) and _number("WORLD_SIZE") > 1


def launcher_of(settings: TrainerSettings) -> str | None:
    """A batch script has Slurm's variables too, but no step; and srun may start jobs that each work alone."""
    if _is_torchrun():
        return "torchrun"
    in_step = "SLURM_STEP_ID" in os.environ or settings.num_nodes > 1
    return "srun" if in_step and _number("SLURM_NTASKS") > 1 and settings.processes > 1 else None


def launcher_rank(settings: TrainerSettings) -> int:
    launcher = launcher_of(settings)
    return _number("RANK" if launcher == "torchrun" else "SLURM_PROCID", 0) if launcher else 0


def with_launchers_shape(tree: Tree, given: Collection[str]) -> Tree:
    """Under torchrun, the processes and machines that were not given are the launcher's."""
    if not _is_torchrun() or tree["task"] != "train":
        return tree
    world = _number("WORLD_SIZE")
    nodes = tree["trainer"]["num_nodes"]
    devices = _number("LOCAL_WORLD_SIZE", max(1, world // nodes) if isinstance(nodes, int) and nodes > 0 else 1)
    shape = {"trainer.devices": devices, "trainer.num_nodes": world // devices}
    return with_values(tree, {key: value for key, value in shape.items() if key not in given})


def require_launchers_shape(settings: TrainerSettings) -> None:
    launcher = launcher_of(settings)
    if launcher is None and settings.num_nodes > 1:
        raise ValueError("trainer.num_nodes needs a launcher. Start the command on each machine with torchrun or srun.")
    if (
        launcher
        and (started := _number("WORLD_SIZE" if launcher == "torchrun" else "SLURM_NTASKS")) != settings.processes
    ):
        raise ValueError(
            f"{launcher} started {started} processes, and trainer.devices times trainer.num_nodes is "
            f"{settings.processes}. Make them equal."
        )
