"""Random numbers that depend on a seed alone, and leave the caller's sequence as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the CPU, and the current device of this type."""
    on_gpu = device is not None and device.type in ("cuda", "mps")
    with torch.random.fork_rng([device] * on_gpu, device_type=device.type if device and on_gpu else "cuda"):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
