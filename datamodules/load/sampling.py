"""Random numbers for the images of one batch, or of several that are joined, each with its own generator."""

from collections.abc import Sequence

import torch
from torch import Tensor

Generators = torch.Generator | Sequence[torch.Generator]


def _batches(images: Tensor, generators: Generators) -> list[tuple[Tensor, torch.Generator]]:
    each = [generators] if isinstance(generators, torch.Generator) else generators
    return list(zip(images.chunk(len(each)), each, strict=True))


def uniform(count: int, images: Tensor, generators: Generators) -> Tensor:
    """[count, images]."""
    batches = _batches(images, generators)
    return torch.cat(
        [torch.rand(count, len(batch), generator=generator, device=batch.device) for batch, generator in batches], 1
    )


def normal_like(images: Tensor, generators: Generators) -> Tensor:
    batches = _batches(images, generators)
    return torch.cat(
        [torch.randn(batch.shape, generator=generator, device=batch.device) for batch, generator in batches]
    )
