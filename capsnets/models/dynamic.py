"""The network of Sabour, Frosst and Hinton (2017)."""

from functools import partial

from torch import Tensor, nn

import capsnets.models.options as options
from capsnets.checks import require_count, require_counts
from capsnets.layers.decoder import Decoder
from capsnets.layers.stem import downsampler
from capsnets.layers.vector import VectorClassCapsules
from capsnets.models.base import Input
from capsnets.models.registry import register_model
from capsnets.models.vector import PRIMARY_DIMENSIONS, VectorCapsNet
from capsnets.routing import dynamic_routing


@register_model("dynamic", recipe={"lr": 0.001, "nll": 0.0, "margin": 1.0})
class DynamicCapsNet(VectorCapsNet):
    def __init__(
        self,
        input: Input,
        num_classes: int,
        widths: options.Widths = (256, 32),
        stem_kernel: options.StemKernel = 9,
        class_dim: options.ClassDim = 16,
        iterations: options.Iterations = 3,
        uniform_coupling: options.UniformCoupling = False,
        decoder: options.HasDecoder = True,
    ) -> None:
        super().__init__(input, num_classes)
        require_counts("widths", widths, ("stem channels", "primary types"))
        for name, value in ("stem_kernel", stem_kernel), ("class_dim", class_dim), ("iterations", iterations):
            require_count(name, value)
        features, types = widths
        reduce, channels, side = downsampler(*input)
        grid = (side - stem_kernel - 8) // 2 + 1
        if grid < 1:
            raise ValueError(f"Images of {input.size} pixels are too small. Use at least {stem_kernel + 8}.")
        self.stem = nn.Sequential(
            *reduce,
            nn.Conv2d(channels, features, stem_kernel),
            nn.ReLU(inplace=True),
            nn.Conv2d(features, types * PRIMARY_DIMENSIONS, 9, stride=2),
        )
        routing = partial(dynamic_routing, iterations=1 if uniform_coupling else iterations)
        self.head = VectorClassCapsules(grid * grid * types, PRIMARY_DIMENSIONS, num_classes, class_dim, routing, 0.05)
        self.decoder = Decoder(num_classes, class_dim, input.channels, side) if decoder else None

    def logits(self, lengths: Tensor) -> Tensor:
        """The log-odds of a length, which the squash keeps below one."""
        return (lengths + 1e-4).log() - (1 + 1e-4 - lengths).log()
