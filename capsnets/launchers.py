"""Whether torchrun or srun has started the processes of this fit."""

import os


def is_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK"} <= os.environ.keys() and int(os.environ.get("WORLD_SIZE", 1)) > 1


def find_launcher(devices: int, nodes: int) -> str | None:
    """A batch script has Slurm's variables too, but no step; and srun may start jobs that each work alone."""
    if is_torchrun():
        return "torchrun"
    in_step = "SLURM_STEP_ID" in os.environ or nodes > 1
    return "srun" if in_step and int(os.environ.get("SLURM_NTASKS", 1)) > 1 and devices * nodes > 1 else None


def require_shape(devices: int, nodes: int, prefix: str = "") -> None:
    launcher = find_launcher(devices, nodes)
    if launcher is None and nodes > 1:
        raise ValueError(
            f"{prefix}num_nodes needs a launcher. Start the command on each machine with torchrun or srun."
        )
    started = launcher and int(os.environ["WORLD_SIZE" if launcher == "torchrun" else "SLURM_NTASKS"])
    if started and started != devices * nodes:
        raise ValueError(
            f"{launcher} started {started} processes, and {prefix}devices times {prefix}num_nodes is "
            f"{devices * nodes}. Make them equal."
        )
