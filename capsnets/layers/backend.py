"""The choice between a fused kernel and the reference."""

import torch

from capsnets.kernels import Kernel


def _load_numba(device: torch.device) -> Kernel | str:
    """The kernel, or the reason why it cannot run."""
    if device.type != "cpu":
        return f"the Numba kernel runs on a CPU, not on {device.type}"
    try:
        from capsnets.kernels.cpu.function import route
    except ImportError as error:
        return f"Numba cannot be imported ({error})"
    return route


def _load_triton(device: torch.device, backend: str) -> Kernel | str:
    from capsnets.layers.triton_check import triton_problem  # which imports the compiler, and that takes seconds

    if problem := triton_problem(device, backend):
        return problem
    from capsnets.kernels.gpu.function import route

    return route


def draw_lanes(device: torch.device) -> int:
    """How many draws of the weights the device's kernel routes at the cost of one. Only Numba's has such lanes."""
    if device.type != "cpu":
        return 1
    from capsnets.kernels.cpu.simd import LANES

    return LANES


def choose_kernel(backend: str, device: torch.device, dtype: torch.dtype, fusable: bool) -> tuple[Kernel | None, str]:
    """The kernel to run (None for the reference) and a sentence for the log. Only `auto` falls back."""
    if backend == "reference":
        return None, "Routing runs on the reference, as asked."
    name = backend if backend != "auto" else "triton" if device.type == "cuda" else "numba"
    found: Kernel | str
    if not fusable:
        found = "the fused kernels cover only VMG, VB and EM routing with diagonal covariance and their own `fit`"
    elif dtype == torch.float64:
        found = "the fused kernels do not compute in float64"
    else:
        found = _load_numba(device) if name == "numba" else _load_triton(device, backend)
    if not isinstance(found, str):
        return found, f"Routing runs on the fused {name} kernel."
    if backend != "auto":
        raise ValueError(f"backend={backend} cannot run: {found}. Use backend=auto or backend=reference.")
    return None, f"Routing runs on the reference: {found}."
