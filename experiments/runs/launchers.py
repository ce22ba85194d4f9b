"""Jobs whose processes torchrun or srun has started."""

import os
from collections.abc import Collection

from capsnets.launchers import find_launcher, is_torchrun, require_shape
from experiments.config.schema import TrainerSettings
from experiments.config.tree import Tree, with_values


def _number(name: str, default: int = 1) -> int:
    return int(os.environ.get(name, default))


def launcher_of(settings: TrainerSettings) -> str | None:
    return find_launcher(settings.devices, settings.num_nodes)


def launcher_rank(settings: TrainerSettings) -> int:
    launcher = launcher_of(settings)
    return _number("RANK" if launcher == "torchrun" else "SLURM_PROCID", 0) if launcher else 0


def with_launchers_shape(tree: Tree, given: Collection[str]) -> Tree:
    """Under torchrun, the processes and machines that were not given are the launcher's."""
    if not is_torchrun() or tree["task"] != "train":
        return tree
    world = _number("WORLD_SIZE")
    nodes = tree["trainer"]["num_nodes"]
    devices = _number("LOCAL_WORLD_SIZE", max(1, world // nodes) if isinstance(nodes, int) and nodes > 0 else 1)
    shape = {"trainer.devices": devices, "trainer.num_nodes": world // devices}
    return with_values(tree, {key: value for key, value in shape.items() if key not in given})


def require_launchers_shape(settings: TrainerSettings) -> None:
    require_shape(settings.devices, settings.num_nodes, "trainer.")
