"""Quicker ways to build and to run any network on a CPU, which leave its modules as they are."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DRAWS = "uniform_", "normal_", "kaiming_uniform_", "erfinv_"


class WithoutRandomWeights(TorchFunctionMode):
    """Within this, new layers get zeros. Drawing weights that will be replaced is most of the time of building."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) not in _DRAWS:
            return func(*args, **kwargs)
        return nn.init.zeros_(args[0] if args else kwargs["tensor"])


def _linear_as_convolution(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    row = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    # A stride down a single row skips nothing. Without one, PyTorch on one thread would hand the product back to MKL.
    output = nn.functional.conv2d(row, weight[:, :, None, None], bias, stride=(2, 1))
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], len(weight))


class _LinearInOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return (_linear_as_convolution if func is nn.functional.linear else func)(*args, **(kwargs or {}))


@cache
def _mkl_is_slow() -> bool:
    """PyTorch multiplies matrices with MKL, which reaches half the rate of oneDNN's convolutions on AMD's cores."""
    info = Path("/proc/cpuinfo")
    processor = info.read_text() if info.exists() else platform.processor()
    return "AuthenticAMD" in processor and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def runs_eagerly_on_cpu(images: Tensor) -> bool:
    """It is false while a network is compiled or exported, whose graph must suit any machine and any batch."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and images.device.type == "cpu"


def fast_linear_layers(images: Tensor) -> AbstractContextManager[object]:
    """Within this, linear layers in float32 and their gradients take the quickest library for these images."""
    is_plain = runs_eagerly_on_cpu(images) and images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _LinearInOneDnn() if is_plain and len(images) and _mkl_is_slow() else nullcontext()
