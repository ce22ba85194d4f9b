"""A first convolution on whitened patches.

Nearly all of a patch's variance is in its brightness. On raw pixels, a high learning rate soon makes every filter
measure that, and the edges are lost.
"""

from functools import reduce

import torch
from torch import Tensor, nn

from capsnets.layers.stem import NoisyStem

_CORRELATION = 0.95  # of neighbouring pixels, and of colours. It is fixed, so that a model needs no data to be built
_FLOOR = 1e-3  # of a variance; the directions below it are mostly noise
_CONTRAST = 0.2  # the deviation of a typical image's pixels, against which noise is measured


def whitening_matrix(channels: int, kernel: int, noise: float = 0.0) -> Tensor:
    """ZCA for flattened patches with pixel noise of that deviation, scaled to a mean gain of one."""
    places = torch.arange(kernel, dtype=torch.float64, device="cpu")
    along = _CORRELATION ** (places[:, None] - places).abs()
    colours = _CORRELATION + (1 - _CORRELATION) * torch.eye(channels, dtype=torch.float64, device="cpu")
    variances, axes = torch.linalg.eigh(reduce(torch.kron, (colours, along, along)))
    gains = (variances + _FLOOR + (noise / _CONTRAST) ** 2).rsqrt()
    return axes * (gains / gains.mean()) @ axes.T


class WhiteningConv2d(nn.Conv2d):
    """The whitening is multiplied into the filters, so it costs no pass over the image."""

    whitening: Tensor

    def __init__(self, plain: nn.Conv2d, noise: float = 0.0) -> None:
        channels, kernel = plain.in_channels, plain.kernel_size[0]
        super().__init__(channels, plain.out_channels, kernel, plain.stride[0], int(plain.padding[0]), bias=False)
        self.register_buffer("whitening", whitening_matrix(channels, kernel, noise).to(self.weight), persistent=False)
        self.weight = plain.weight

    @property
    def filters(self) -> Tensor:
        """As they act on raw pixels."""
        return (self.weight.flatten(1) @ self.whitening).view_as(self.weight)

    def forward(self, images: Tensor) -> Tensor:
        return self._conv_forward(images, self.filters, None)


def whiten_first(stem: NoisyStem) -> None:
    name, plain = next((name, layer) for name, layer in stem.named_modules() if isinstance(layer, nn.Conv2d))
    stem.set_submodule(name, WhiteningConv2d(plain, stem.noise))
