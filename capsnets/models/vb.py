"""The network of Ribeiro, Leontidis and Kollias (2020)."""

from functools import partial
from types import MappingProxyType
from typing import Annotated

import capsnets.models.options as options
from capsnets.checks import require_count, require_flag
from capsnets.models.base import Input
from capsnets.models.matrix import MatrixCapsNet
from capsnets.models.registry import register_model
from capsnets.models.vmg import MOST_STABLE_ITERATIONS
from capsnets.routing import Priors, VBRouting

PRIORS = MappingProxyType({"alpha0": 1.0, "beta0": 1.0, "m0": 0.0, "psi0": 1.0, "nu0": 17.0})


@register_model("vb", recipe={"lr": 0.003})
def vb(
    input: Input,
    num_classes: int,
    widths: options.Widths = (64, 8, 16, 16),
    stem_kernel: options.StemKernel = 5,
    iterations: options.Iterations = 3,
    uniform_coupling: options.UniformCoupling = False,
    balanced: Annotated[bool | None, "As in vmg; by default only beyond the three iterations of the paper"] = None,
    priors: options.PriorValues = PRIORS,
    init_scale: options.InitScale = 0.01,
    decoder: options.HasDecoder = False,
    backend: str = "auto",
) -> MatrixCapsNet:
    require_count("iterations", iterations)
    balanced = iterations > MOST_STABLE_ITERATIONS if balanced is None else balanced
    require_flag("balanced", balanced)
    chosen = Priors.from_options(priors)
    return MatrixCapsNet(
        input,
        num_classes,
        partial(VBRouting, iterations=iterations, uniform_coupling=uniform_coupling, priors=chosen, balanced=balanced),
        widths=widths,
        stem_kernel=stem_kernel,
        coordinate_addition=True,
        init_scale=init_scale,
        decoder=decoder,
        backend=backend,
    )
