"""How much a device can hold."""

from typing import NamedTuple

import torch

_RESIDENT_SHARE = 0.25  # of its free memory


class Memory(NamedTuple):
    free: int
    total: int


def device_memory(device: torch.device) -> Memory:
    """In bytes. Only a CUDA GPU has memory of its own."""
    return Memory(*torch.cuda.mem_get_info(device)) if device.type == "cuda" else Memory(0, 0)


def can_stay_on(device: torch.device, size: int) -> bool:
    return size < _RESIDENT_SHARE * device_memory(device).free
