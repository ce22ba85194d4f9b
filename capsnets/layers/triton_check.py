"""Whether the Triton kernels work on this device, tried once on a small input."""

import logging
import os
from functools import cache

import torch

from capsnets.kernels.windows import Windows, cast_votes
from capsnets.routing import VBRouting

log = logging.getLogger("capsnets.backend")

_TOLERANCE = 1e-3
_LEAST_CAPABILITY = 7, 0  # as for PyTorch's own use of Triton; below it, the compiler can end the process


def _disagreement(device: torch.device) -> float:
    """The largest relative error of an output or a gradient, against the float64 reference on the CPU."""
    from capsnets.kernels.gpu.function import route

    routing, windows = VBRouting(3, iterations=2), Windows(3, 4, 2, (3, 3), 1, overlapping=True)
    generator, results = torch.Generator().manual_seed(0), []
    start = [torch.rand(shape, generator=generator) for shape in ((3, 24, 16), (3, 24), (18, 3, 4, 4))]
    for place, dtype in (device, torch.float32), (torch.device("cpu"), torch.float64):
        poses, activations, weight = inputs = [tensor.to(place, dtype, copy=True).requires_grad_() for tensor in start]
        if dtype == torch.float32:
            parents = route(poses, activations, weight, None, windows, routing.plan(1))
        else:
            seen = activations[:, windows.children()].flatten(0, 1)
            parents = routing.fit(cast_votes(poses, weight, None, windows), seen, windows.normalise, 1)
        gradients = torch.autograd.grad(parents.mean.square().sum() + parents.log_det.sum(), inputs)
        results.append([tensor.detach().cpu().double() for tensor in (parents.mean, parents.log_det, *gradients)])
    return float(torch.stack([(ours - true).norm() / true.norm() for ours, true in zip(*results, strict=True)]).max())


def _too_old(device: torch.device) -> str | None:
    if device.type != "cuda" or (capability := torch.cuda.get_device_capability(device)) >= _LEAST_CAPABILITY:
        return None
    needed, found = (f"{major}.{minor}" for major, minor in (_LEAST_CAPABILITY, capability))
    return f"Triton needs a GPU of compute capability {needed} or more, and this one has {found}"


def _inexact(device: torch.device) -> str | None:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        error = _disagreement(device)
    return None if error <= _TOLERANCE else f"the Triton kernel differs from the reference by {error:.0e}"


@cache
def _tried(device: torch.device, backend: str) -> str | None:
    try:
        problem = _too_old(device) or _inexact(device)
    except ImportError as error:
        problem = f"Triton cannot be imported ({error})"
    except Exception as error:  # compilers and drivers fail in many ways
        problem = f"the Triton kernel failed its check ({type(error).__name__}: {str(error)[:200]})"
    if problem and backend == "auto":
        log.warning(f"Routing will be slow, because {problem}.")
    return problem


@torch.compiler.assume_constant_result
def triton_problem(device: torch.device, backend: str) -> str | None:
    """Why the kernels cannot be used, or None."""
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"the Triton kernel runs on a CUDA GPU, not on {device.type}"
    return _tried(device, backend)
