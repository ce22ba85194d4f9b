"""A reconstruction of the multi-lane LBP-Gabor network (Mensah et al., 2021). docs/models.md lists the guesses."""

from functools import partial
from typing import Annotated

import torch
from torch import Tensor, nn

import capsnets.models.options as options
from capsnets.checks import require_count, require_counts, require_number
from capsnets.layers.decoder import Decoder
from capsnets.layers.stem import conv_block, downsampler
from capsnets.layers.texture import GaborConv, LocalBinaryPatterns
from capsnets.layers.vector import VectorClassCapsules
from capsnets.models.base import Input
from capsnets.models.registry import register_model
from capsnets.models.vector import PRIMARY_DIMENSIONS, VectorCapsNet
from capsnets.norm import BatchNorm2d
from capsnets.routing.kmeans import kmeans_routing

_NATS_PER_LENGTH = 8.0


class Lanes(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([lane(images) for lane in self], dim=1)


@register_model("multilane", recipe={"lr": 0.001, "nll": 0.0, "margin": 1.0})
class MultiLaneCapsNet(VectorCapsNet):
    def __init__(
        self,
        input: Input,
        num_classes: int,
        widths: options.Widths = (32, 64, 128, 14),
        class_dim: options.ClassDim = 16,
        iterations: options.Iterations = 3,
        uniform_coupling: options.UniformCoupling = False,
        power: Annotated[float, "The exponent of the squash"] = 2.0,
        decoder: options.HasDecoder = True,
    ) -> None:
        super().__init__(input, num_classes)
        require_counts("widths", widths, ("Gabor filters", "first channels", "second channels", "primary types a lane"))
        require_count("class_dim", class_dim)
        require_count("iterations", iterations)
        require_number("power", power, above=0)
        filters, first, second, types = widths
        gabor = nn.Sequential(GaborConv(input.channels, filters), BatchNorm2d(filters), nn.ReLU(inplace=True))
        self.stem = Lanes()
        for texture, planes in (LocalBinaryPatterns(), 8 * input.channels), (gabor, filters):
            reduce, channels, side = downsampler(planes, input.size)
            lane = nn.Sequential(
                texture,
                *reduce,
                conv_block(channels, first, 3, stride=2, padding=1),
                conv_block(first, second, 5, stride=2, padding=2),
                nn.Conv2d(second, types * PRIMARY_DIMENSIONS, 7, stride=2, padding=3),
            )
            self.stem.append(lane)
        children = 2 * types * ((side + 7) // 8) ** 2
        routing = partial(kmeans_routing, iterations=1 if uniform_coupling else iterations, power=power)
        self.head = VectorClassCapsules(children, PRIMARY_DIMENSIONS, num_classes, class_dim, routing, 1.0)
        self.decoder = Decoder(num_classes, class_dim, 1, side) if decoder else None

    def logits(self, lengths: Tensor) -> Tensor:
        return _NATS_PER_LENGTH * lengths
