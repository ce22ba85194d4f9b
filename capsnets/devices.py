"""The device that a model runs on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

log = logging.getLogger(__name__)


def _gpu_problem() -> str | None:
    """`is_available` is true also for a GPU that this build has no kernels for, so one is tried."""
    try:
        with warnings.catch_warnings(action="ignore"):
            (torch.ones(1, device="cuda") + 1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0]
    return None


def choose_device(accelerator: str = "auto") -> torch.device:
    """`auto` is a CUDA GPU if one works, and else the CPU. Apple's GPU is taken for `mps`, and for `gpu` on a Mac."""
    if accelerator == "mps" or (accelerator == "gpu" and torch.backends.mps.is_available()):
        if not torch.backends.mps.is_available():
            raise ValueError("PyTorch finds no Apple GPU here. Use the accelerator cpu or auto.")
        return torch.device("mps")
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("PyTorch finds no CUDA GPU here. Use trainer=cpu, or install a CUDA build of PyTorch.")
    problem = _gpu_problem()
    if problem is None:
        return torch.device("cuda")
    cause = f"This build of PyTorch cannot use the GPU, which may be too old for it ({problem})."
    if accelerator != "auto":
        raise ValueError(f"{cause} Use trainer=cpu, or install a build for this GPU.")
    log.warning(f"{cause} The CPU is used instead.")
    return torch.device("cpu")


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Turns autocast off. Where it is off already, a trace is spared a subgraph."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU's convolutions keep only 10 bits of each number by default, which would move a probability by a point."""
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
