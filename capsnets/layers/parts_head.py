"""The head that reads classes from the poses of parts, and how its logits are mixed with a network's.

Index letters: b sample, f frame, s block, k class. A sample has a block of weights for each of its sequences, and for
each way of weighing the slices of a stack.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsnets.layers.parts import Parts
from capsnets.layers.pooling import Layout
from capsnets.layers.stochastic import Stochastic

_WAVES = 1.0, 0.7  # the sizes of the cosines along a stack that stand beside the mean of its slices
_DOUBT = 0.2  # the standard deviation of the weight that a draw moves from one head to the other


class Heads(NamedTuple):
    """What the two heads say of each frame, before they are mixed."""

    network: Tensor  # [f, k]
    parts: Tensor  # [f, s, k]


class PartsHead(Stochastic):
    """A Bayesian linear regression on the poses, fitted in closed form by `capsnets.training.parts`.

    It keeps the posterior's mean, and no pose of a training image. A draw varies the weight between the two heads,
    so an image on which they disagree has epistemic uncertainty.
    """

    weights: Tensor  # [s, k, pose entries], in half precision, since a study stores many of them
    block_biases: Tensor
    biases: Tensor
    covariates: Tensor
    mix: Tensor  # [2, k]: the weights of the network and of the parts
    foretold: Tensor  # the share of what this head knows that the covariates know alone
    views: Tensor  # how many views of each image were learned from
    is_fitted: Tensor

    zero_is_mean = True

    def __init__(self, depths: Sequence[int], count: int, classes: int) -> None:
        super().__init__()
        self.parts = Parts(depths, count)
        self.register_buffer("biases", torch.zeros(classes))
        self.register_buffer("mix", torch.tensor([[1.0], [0.0]]).repeat(1, classes))
        self.register_buffer("foretold", torch.zeros(()))
        self.register_buffer("views", torch.tensor(0))
        self.register_buffer("is_fitted", torch.tensor(False))
        self.shape_for(1, False, 0)

    def shape_for(self, sequences: int, stacked: bool, covariate_columns: int) -> None:
        self.sequences, self.waves = sequences, _WAVES if stacked else ()
        blocks, classes = sequences * (1 + len(self.waves)), len(self.biases)
        self.register_buffer("weights", torch.zeros(blocks, classes, self.parts.width, dtype=torch.half))
        self.register_buffer("block_biases", torch.zeros(blocks, classes))
        self.register_buffer("covariates", torch.zeros(classes, covariate_columns))

    def forget(self) -> None:
        """Leaves the answers to the network, until the head is fitted again."""
        self.mix[0], self.mix[1] = 1, 0
        self.is_fitted.fill_(False)

    @property
    def varies(self) -> bool:
        return True

    def draw_from(self, generator: torch.Generator | None) -> None:
        """A stream of its own leaves the network's draws as they are without it."""
        self.generator = generator and torch.Generator().manual_seed(generator.initial_seed() ^ 1)

    def forward(self, features: Tensor) -> Tensor:
        """Returns [f, s, k]."""
        poses = self.parts(features).poses.flatten(1)
        said = nn.functional.linear(poses, self.weights.flatten(0, 1).to(poses.dtype))
        return said.unflatten(1, self.block_biases.shape) + self.block_biases

    def frame_weights(self, layout: Layout) -> Tensor:
        """Returns [b, f, s]. A sequence that a sample lacks gets no weight."""
        members = layout.members(self.sequences).to(self.biases.dtype)
        means = members / members.sum(1, keepdim=True).clamp_min(1)
        if layout.positions is None:
            waves = [torch.zeros_like(means) for _ in self.waves]
        else:
            angles = math.pi * layout.positions[layout.places][..., None].to(means.dtype)
            waves = [size * means * (order * angles).cos() for order, size in enumerate(self.waves, 1)]
        return torch.cat([means, *waves], -1)

    def pooled(self, said: Tensor, layout: Layout, covariates: Tensor | None = None) -> Tensor:
        """Returns the samples' logits [b, k]. `covariates` are the columns of `CovariateTerms.design`."""
        logits = (self.frame_weights(layout)[..., None] * said[layout.places]).sum((1, 2)) + self.biases
        return logits if covariates is None else logits + nn.functional.linear(covariates, self.covariates)

    def mixed(self, network: Tensor, parts: Tensor) -> Tensor:
        logits = self.mix[0] * network + self.mix[1] * parts
        if self.generator is None:
            return logits
        noise = torch.randn(1, generator=self.generator).to(logits)
        return logits + _DOUBT * noise * (self.mix[1] > 0) * (parts - network)
