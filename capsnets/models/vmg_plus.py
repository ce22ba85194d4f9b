"""Our best VMG network under 50,000 parameters: a deeper stem, and few primary capsules routed straight to classes."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Annotated

from torch import Tensor, nn

import capsnets.models.options as options
from capsnets.checks import require_counts
from capsnets.layers import ClassCapsules, PrimaryCapsules
from capsnets.layers.readout import PoseReadout
from capsnets.layers.stem import LARGEST_SIDE, conv_block, downsampler, first_block, quadrant_means, reduced_side
from capsnets.models.base import Classifier, Input, Output
from capsnets.models.matrix import StemCapsNet
from capsnets.models.registry import default_options, register_model
from capsnets.models.vmg import FIRST_READOUT, PRIORS, vmg_routing_for
from capsnets.routing import Priors, Routing

_POOLED = 1, 3  # the convolutions whose output is halved
_LOG_SHARPNESS = -1.0  # of the agreement, which a draw of the matrices shifts far more than it does the poses


def _stem(input: Input, widths: Sequence[int]) -> nn.Sequential:
    stride = 2 if input.size > LARGEST_SIDE else 1  # the first convolution does the last halving of a large image
    reduce, channels, _ = downsampler(input.channels, math.ceil(input.size / stride))
    blocks = [first_block(channels, widths[0], 3, stride, padding=1)]
    blocks += [conv_block(before, after, 3, padding=1) for before, after in pairwise(widths)]
    for index in _POOLED:
        blocks[index].insert(1, nn.MaxPool2d(2))  # before the normalisation, which then has a quarter of the work
    return nn.Sequential(*reduce, *blocks)


def class_capsules(
    types: int,
    num_classes: int,
    routing: Callable[[int], Routing],
    init_scale: float,
    posterior_scale: float | None,
    backend: str,
) -> ClassCapsules:
    """VMG routing from a grid of primary capsules straight to the classes."""
    return ClassCapsules(
        types,
        num_classes,
        routing,
        coordinate_addition=True,
        init_scale=init_scale,
        posterior_scale=posterior_scale,
        backend=backend,
    )


class StemOnly(Classifier):
    """The control without capsules: a linear layer on the stem's mean in each quadrant."""

    def __init__(self, input: Input, num_classes: int, stem: nn.Module, features: int) -> None:
        super().__init__(input, num_classes)
        quadrants = quadrant_means(reduced_side(input.size) // 2 ** len(_POOLED))
        self.stem, self.head = stem, nn.Sequential(*quadrants, nn.Linear(4 * features, num_classes))

    def classify(self, features: Tensor) -> Output:
        logits = self.head(features)
        return Output(logits, logits.softmax(-1), None, {"stem": (features.permute(0, 2, 3, 1),)})


# Its few matrices can bear the full KL.
@register_model("vmg_plus", recipe={"lr": 0.01, "muon": 3.0, "weight_decay": 0.05, "schedule": "linear", "kl": 1.0})
def vmg_plus(
    input: Input,
    num_classes: int,
    widths: options.Widths = (16, 24, 32, 32, 40, 39, 4),
    capsules: Annotated[bool, "If false, the control: the stem with a linear head"] = True,
    iterations: options.Iterations = 3,
    uniform_coupling: options.UniformCoupling = False,
    balanced: options.Balanced = True,
    readout: options.Readout = True,
    priors: options.PriorValues = PRIORS,
    init_scale: options.InitScale = 0.03,
    posterior: options.Posterior = True,
    posterior_scale: options.PosteriorScale = 0.1,
    decoder: options.HasDecoder = False,
    backend: str = "auto",
) -> Classifier:
    require_counts("widths", widths, [*(f"channels of convolution {n}" for n in range(1, 7)), "primary types"])
    *channels, types = widths
    if not capsules:
        defaults = default_options("vmg_plus")
        given = {"iterations": iterations, "init_scale": init_scale, "posterior_scale": posterior_scale}
        given |= {"uniform_coupling": uniform_coupling, "decoder": decoder}
        unused = [name for name, value in given.items() if value != defaults[name]]
        unused += ["priors"] * (Priors.from_options(priors, PRIORS) != Priors(**PRIORS))
        unused += ["backend"] * (backend not in ("auto", "reference"))
        if unused:
            raise ValueError(f"With capsules=false, nothing uses {' or '.join(unused)}. Leave that out.")
        return StemOnly(input, num_classes, _stem(input, channels), channels[-1])
    scale = posterior_scale if posterior else None
    routing = vmg_routing_for(iterations, uniform_coupling, balanced, priors)
    head = class_capsules(types, num_classes, routing, init_scale, scale, backend)
    model = StemCapsNet(input, _stem(input, channels), PrimaryCapsules(channels[-1], types), [], head, decoder)
    if readout:
        model.readout = PoseReadout(num_classes, FIRST_READOUT)
        nn.init.constant_(model.log_sharpness, _LOG_SHARPNESS)
    return model
