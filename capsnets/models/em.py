"""The network of Hinton, Sabour and Frosst (2018)."""

from functools import partial
from typing import Annotated

import capsnets.models.options as options
from capsnets.models.base import Input
from capsnets.models.matrix import MatrixCapsNet
from capsnets.models.registry import register_model
from capsnets.routing import EMRouting


@register_model("em", recipe={"lr": 0.01, "spread": 1.0})
def em(
    input: Input,
    num_classes: int,
    widths: options.Widths = (64, 8, 16, 16),
    stem_kernel: options.StemKernel = 5,
    iterations: options.Iterations = 3,
    uniform_coupling: options.UniformCoupling = False,
    variance_floor: Annotated[float, "What is added to each variance"] = 0.5,
    normalise_poses: Annotated[bool, "Normalise the poses between layers"] = True,
    init_scale: options.InitScale = 0.1,
    decoder: options.HasDecoder = False,
    backend: str = "auto",
) -> MatrixCapsNet:
    return MatrixCapsNet(
        input,
        num_classes,
        partial(EMRouting, iterations=iterations, uniform_coupling=uniform_coupling, variance_floor=variance_floor),
        widths=widths,
        stem_kernel=stem_kernel,
        coordinate_addition=True,
        normalise_poses=normalise_poses,
        init_scale=init_scale,
        decoder=decoder,
        backend=backend,
    )
