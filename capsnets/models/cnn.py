"""A plain convolutional network of VMG's size: the control that any capsule network has to beat."""

from typing import Any

import torch
from torch import Tensor, nn

import capsnets.models.options as options
from capsnets.checks import require_count, require_counts
from capsnets.layers.stem import NoisyStem, conv_block, downsampler, quadrant_means
from capsnets.layers.stochastic import Dropout, draw_dropout_noise, rows_at_once
from capsnets.layers.whitening import whiten_first
from capsnets.models.base import Classifier, Input, Output
from capsnets.models.registry import register_model

_COPIES_OF_FEATURES = 5  # that a pass through the last convolution holds at once


@register_model("cnn", recipe={"lr": 0.01, "muon": 3.0, "schedule": "linear", "weight_decay": 0.05})
class ConvNet(Classifier):
    def __init__(
        self,
        input: Input,
        num_classes: int,
        widths: options.Widths = (16, 24, 24, 32),
        stem_kernel: options.StemKernel = 3,
        dropout: options.DropoutRate = 0.1,
        whiten: options.Whiten = True,
        noise: options.Noise = 0.04,
    ) -> None:
        super().__init__(input, num_classes)
        require_counts("widths", widths, [f"channels of convolution {number}" for number in (1, 2, 3, 4)])
        require_count("stem_kernel", stem_kernel)
        reduce, channels, side = downsampler(*input)
        self.stem = stem = NoisyStem(
            *reduce,
            conv_block(channels, widths[0], stem_kernel, padding=stem_kernel // 2),
            nn.MaxPool2d(2),
            conv_block(widths[0], widths[1], 3, padding=1),
            nn.MaxPool2d(2),
            conv_block(widths[1], widths[2], 3, padding=1),
            noise=noise,
        )
        if whiten:
            whiten_first(stem)
        self.hidden = nn.Sequential(Dropout(dropout), conv_block(widths[2], widths[3], 3, padding=1))
        quadrants = quadrant_means((side + 1 - stem_kernel % 2) // 4)
        self.head = nn.Sequential(*quadrants, Dropout(dropout), nn.Linear(4 * widths[3], num_classes))

    def classify(self, features: Tensor) -> Output:
        hidden = self.hidden(features)
        logits = self.head(hidden)
        layers = {"stem": (features.permute(0, 2, 3, 1),), "hidden": (hidden.permute(0, 2, 3, 1),)}
        return Output(logits, logits.softmax(-1), None, dict(layers))

    def sample(self, features: Tensor, samples: int, seed: int) -> Tensor:
        if type(self).classify is not ConvNet.classify or self.training:
            return super().sample(features, samples, seed)
        layers: list[Any] = [*self.hidden, self.head[:-2], *self.head[-2:]]
        first_dropout, convolution, pool, last_dropout, linear = layers
        noise = draw_dropout_noise([features.shape[1:], linear.weight.shape[1:]], samples, seed)
        count = rows_at_once(features.device, _COPIES_OF_FEATURES * features.numel() * features.element_size())
        logits = []
        for first, last in zip(*(uniform.to(features.device)[:, None].split(count) for uniform in noise), strict=True):
            dropped = first_dropout.with_noise(features, first).flatten(0, 1)
            pooled = pool(convolution(dropped.contiguous(memory_format=torch.channels_last)))
            logits.append(linear(last_dropout.with_noise(pooled.unflatten(0, (len(last), -1)), last)))
        return torch.cat(logits)
