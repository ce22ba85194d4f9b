"""Networks of matrix capsules, which VMG, VB and EM routing share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from capsnets.checks import require_count, require_counts
from capsnets.layers import Capsules, ClassCapsules, ConvCapsules, PrimaryCapsules
from capsnets.layers.backend import draw_lanes
from capsnets.layers.decoder import Decoder
from capsnets.layers.readout import PoseReadout
from capsnets.layers.stem import NoisyStem, downsampler, first_block, reduced_side
from capsnets.layers.stochastic import draw_matrices, is_stochastic, rows_at_once
from capsnets.layers.whitening import whiten_first
from capsnets.models.base import Classifier, Input, Output
from capsnets.models.with_parts import WithParts
from capsnets.routing import Routing

_ROWS_IN_LANES = 256  # images times draws; more would leave the cache
_FLOATS_A_FUSED_VOTE = 12  # in memory at once: the couplings, their logits and the partial sums
_FLOATS_A_STORED_VOTE = 80  # the reference holds about five copies of each vote
_COST_OF_A_DRAW_A_LANE = 0.9  # against an image in each, which takes more and smaller calls
_READOUT_OF_FINDINGS = 4.0  # times its usual first size, at which a short run leaves the subtler findings unlearned
_SMALLEST_GRID = 7  # what the two 3x3 capsule layers need to leave one position


class StemCapsNet(Classifier):
    """Any stem, then primary capsules, any convolutional capsule layers, and class capsules."""

    def __init__(
        self,
        input: Input,
        stem: nn.Module,
        primary: nn.Module,
        hidden: Sequence[ConvCapsules],
        head: ClassCapsules,
        decoder: bool,
    ) -> None:
        super().__init__(input, head.routing.types)
        self.stem, self.primary, self.hidden, self.head = stem, primary, nn.ModuleList(hidden), head
        # Class logits start at about unit spread, too narrow for a confident softmax.
        self.log_sharpness = nn.Parameter(torch.ones(()))
        self.readout: PoseReadout | None = None
        self.decoder = Decoder(self.num_classes, 16, input.channels, reduced_side(input.size)) if decoder else None

    def classify(self, features: Tensor) -> Output:
        capsules = self.primary(features)
        layers: dict[str, tuple[Tensor, ...]] = {"stem": (features.permute(0, 2, 3, 1),), "primary": capsules}
        for depth, layer in enumerate(self.hidden, 1):
            layers[f"capsules{depth}"] = capsules = layer(capsules)
        classes = self.head(capsules)
        logits = self._logits(classes)
        # The spread and margin losses must teach the readout too.
        return Output(logits, classes.activations if self.readout is None else logits.sigmoid(), classes.poses, layers)

    def separate_classes(self) -> None:
        # Routing would make the findings compete for each part. Alone, a parent is fitted in one iteration.
        self.head.routing.iterations = 1
        if self.readout is not None:
            self.readout.weight.data *= _READOUT_OF_FINDINGS

    def _logits(self, classes: Capsules) -> Tensor:
        logits = classes.logits * self.log_sharpness.exp()
        return logits if self.readout is None else logits + self.readout(classes.poses)

    def _route(self, capsules: Capsules, draws: Sequence[Tensor]) -> Tensor:
        for layer, drawn in zip([*self.hidden, self.head], draws, strict=True):
            capsules = layer(capsules, drawn)
        return self._logits(capsules)

    def _side_by_side(self, primary: Capsules, draws: Sequence[Tensor], lanes: int, rows: int) -> Tensor:
        """Route each image under all the draws, in passes of about `rows` such pairs. The draws fill whole lanes."""
        samples = len(draws[0])
        width = math.ceil(samples / lanes) * lanes
        draws = [nn.functional.pad(matrices, (0, 0) * 4 + (0, width - samples)) for matrices in draws]
        logits = []
        for images in zip(*(part.split(max(1, rows // width)) for part in primary), strict=True):
            repeated = Capsules(*(part.repeat_interleave(width, 0) for part in images))
            logits.append(self._route(repeated, draws).unflatten(0, (-1, width)))
        return torch.cat(logits)[:, :samples].transpose(0, 1)

    def _bytes_a_row(self, primary: Capsules) -> int:
        """The working memory of the largest layer, for one image under one draw."""
        layers: list[Any] = [*self.hidden, self.head]
        grid, floats = primary.poses.shape[1:3], []
        for layer in layers:
            windows = layer.windows(*grid)
            votes = windows.places * windows.seen * layer.routing.types
            floats.append(votes * (_FLOATS_A_FUSED_VOTE if layer.is_fused else _FLOATS_A_STORED_VOTE))
            grid = windows.grid
        return int(max(floats) + primary.poses[0].numel()) * primary.poses.element_size()

    def sample(self, features: Tensor, samples: int, seed: int) -> Tensor:
        layers: list[Any] = [*self.hidden, self.head]
        is_plain = type(self).classify in (StemCapsNet.classify, WithParts.classify) and not is_stochastic(self.primary)
        if torch.is_grad_enabled() or not is_plain or {type(layer) for layer in layers} - {ConvCapsules, ClassCapsules}:
            return super().sample(features, samples, seed)
        primary = self.primary(features)
        draws = draw_matrices([layer.matrices for layer in layers], samples, seed)
        lanes = draw_lanes(features.device) if any(layer.is_fused for layer in layers) else 1
        lane_passes = _COST_OF_A_DRAW_A_LANE * len(features) * math.ceil(samples / lanes)
        if lanes > 1 and lane_passes >= samples * math.ceil(len(features) / lanes):  # the images fill the lanes better
            return torch.stack([self._route(primary, draw) for draw in zip(*draws, strict=True)])
        rows = _ROWS_IN_LANES if lanes > 1 else rows_at_once(features.device, self._bytes_a_row(primary))
        parts = zip(*(matrices.split(rows) for matrices in draws), strict=True)
        return torch.cat([self._side_by_side(primary, part, lanes, rows) for part in parts])


class MatrixCapsNet(StemCapsNet):
    """A stride-2 convolution, primary capsules, two 3x3 capsule layers of stride 2 and 1, and class capsules."""

    def __init__(
        self,
        input: Input,
        num_classes: int,
        routing: Callable[[int], Routing],
        *,
        widths: Sequence[int] = (32, 4, 8, 8),
        stem_kernel: int = 5,
        whiten: bool = False,
        noise: float = 0.0,
        coordinate_addition: bool = False,
        normalise_poses: bool = True,
        init_scale: float = 0.01,
        posterior_scale: float | None = None,
        decoder: bool = False,
        backend: str = "auto",
    ) -> None:
        require_counts("widths", widths, ("stem channels", "primary types", "first types", "second types"))
        require_count("stem_kernel", stem_kernel)
        features, primary, first, second = widths
        reduce, channels, side = downsampler(*input)
        if (side - stem_kernel) // 2 + 1 < _SMALLEST_GRID:
            raise ValueError(
                f"Images of {input.size} pixels are too small for stem_kernel={stem_kernel}. "
                f"Use an image_size of at least {stem_kernel + 2 * _SMALLEST_GRID - 2}, or a smaller kernel."
            )
        stem = NoisyStem(*reduce, first_block(channels, features, stem_kernel, stride=2), noise=noise)
        if whiten:
            whiten_first(stem)
        primary_capsules = PrimaryCapsules(features, primary)
        hidden = [
            ConvCapsules(
                children,
                parents,
                3,
                stride,
                routing,
                normalise_poses=normalise_poses,
                init_scale=init_scale,
                posterior_scale=posterior_scale,
                backend=backend,
            )
            for children, parents, stride in ((primary, first, 2), (first, second, 1))
        ]
        head = ClassCapsules(
            second,
            num_classes,
            routing,
            coordinate_addition=coordinate_addition,
            init_scale=init_scale,
            posterior_scale=posterior_scale,
            backend=backend,
        )
        super().__init__(input, stem, primary_capsules, hidden, head, decoder)
