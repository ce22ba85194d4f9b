"""Layers with a distribution over their weights. One draw serves a whole batch, so no image depends on its place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor, nn

from capsnets.checks import require_number

_CPU_BYTES = 2**25
_GPU_SHARE = 0.5  # of its free memory


class Stochastic(nn.Module):
    """Random while training, and at its mean in evaluation unless inside `sampling`."""

    generator: torch.Generator | None = None
    zero_is_mean = False  # whether a draw with noise of zero is the layer at its mean

    def draw_from(self, generator: torch.Generator | None) -> None:
        self.generator = generator

    @property
    def varies(self) -> bool:
        raise NotImplementedError


def is_stochastic(model: nn.Module) -> bool:
    return any(isinstance(module, Stochastic) and module.varies for module in model.modules())


@contextmanager
def sampling(model: nn.Module, seed: int) -> Iterator[None]:
    """Within this, each forward pass of a model in evaluation mode takes the next draw of a sequence set by `seed`."""
    generator = torch.Generator().manual_seed(seed)
    layers = [module for module in model.modules() if isinstance(module, Stochastic)]
    for layer in layers:
        layer.draw_from(generator)
    try:
        yield
    finally:
        for layer in layers:
            layer.draw_from(None)


class Matrices(Stochastic):
    """4x4 transformation matrices, with an optional mean-field Gaussian posterior that has one scale a matrix.

    The scale is learned relative to the root mean square of the layer's means, and the prior is the zero-mean
    Gaussian with the posterior's second moment. The KL therefore has no say in the size of the votes.
    """

    zero_is_mean = True

    def __init__(self, children: int, parents: int, init_scale: float, posterior_scale: float | None) -> None:
        super().__init__()
        require_number("init_scale", init_scale, above=0)
        self.mean = nn.Parameter(init_scale * torch.randn(children, parents, 4, 4))
        self.log_scale: nn.Parameter | None = None
        if posterior_scale is not None:
            require_number("posterior_scale", posterior_scale, above=0)
            self.log_scale = nn.Parameter(torch.full((children, parents, 1, 1), float(posterior_scale)).log())

    @property
    def varies(self) -> bool:
        return self.log_scale is not None

    def forward(self) -> Tensor:
        if self.log_scale is None or not (self.training or self.generator):
            return self.mean
        if self.generator is None:
            noise = torch.randn_like(self.mean)
        else:
            noise = torch.randn(self.mean.shape, generator=self.generator).to(self.mean)
        return self.with_noise(noise)

    def with_noise(self, noise: Tensor) -> Tensor:
        """One draw, or several from noise with an axis in front."""
        if self.log_scale is None:
            raise ValueError("These matrices have no posterior to draw from.")
        size = torch.linalg.vector_norm(self.mean) * self.mean.numel() ** -0.5
        return torch.addcmul(self.mean, size * self.log_scale.exp(), noise)

    def kl(self) -> Tensor:
        """KL(posterior || prior) in nats, summed over the entries."""
        if self.log_scale is None:
            return self.mean.new_zeros(())
        return self.mean.numel() * ((2 * self.log_scale).exp().mean().log1p() / 2 - self.log_scale.mean())


@lru_cache(maxsize=8)
def _noise(source: Callable[..., Tensor], shapes: tuple[torch.Size, ...], samples: int, seed: int) -> list[Tensor]:
    """Kept, since drawing it takes as long as routing one image through all the draws."""
    generator = torch.Generator().manual_seed(seed)
    with torch.inference_mode(False):
        draws = [[source(shape, generator=generator) for shape in shapes] for _ in range(samples)]
        return [torch.stack(layer) for layer in zip(*draws, strict=True)]


def draw_matrices(layers: Sequence[Matrices], samples: int, seed: int) -> list[Tensor]:
    """For each layer, [samples, children, parents, 4, 4]: what that many passes under `sampling` would use."""
    noise = iter(_noise(torch.randn, tuple(layer.mean.shape for layer in layers if layer.varies), samples, seed))
    return [
        layer.with_noise(next(noise).to(layer.mean)) if layer.varies else layer.mean.expand(samples, *layer.mean.shape)
        for layer in layers
    ]


class Dropout(Stochastic):
    """Dropout. Under `sampling`, all images share a mask, as they would share sampled weights."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        require_number("dropout", rate, least=0, below=1)
        self.rate = rate

    @property
    def varies(self) -> bool:
        return self.rate > 0

    def forward(self, features: Tensor) -> Tensor:
        if self.generator is None:
            return nn.functional.dropout(features, self.rate, self.training)
        return self.with_noise(features, torch.rand(features.shape[1:], generator=self.generator))

    def with_noise(self, features: Tensor, uniform: Tensor) -> Tensor:
        return features * (uniform >= self.rate).to(features) / (1 - self.rate)


def draw_dropout_noise(shapes: Sequence[torch.Size], samples: int, seed: int) -> list[Tensor]:
    """For each `Dropout`, [samples, *shape]: what that many passes under `sampling` would use."""
    return _noise(torch.rand, tuple(shapes), samples, seed)


def rows_at_once(device: torch.device, bytes_a_row: int) -> int:
    """How many pairs of an image and a draw go into one pass. A GPU pays for each operator, and a CPU for memory."""
    room = _CPU_BYTES
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = int(_GPU_SHARE * (torch.cuda.mem_get_info(device)[0] + unused))
    return max(1, room // bytes_a_row)
