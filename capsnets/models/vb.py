"""The network of Ribeiro, Leontidis and Kollias (2020)."""

from functools import partial
from types import MappingProxyType

import capsnets.models.options as options
from capsnets.models.base import Input
from capsnets.models.matrix import MatrixCapsNet
from capsnets.models.registry import register_model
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
    priors: options.PriorValues = PRIORS,
    init_scale: options.InitScale = 0.01,
    decoder: options.HasDecoder = False,
    backend: str = "auto",
) -> MatrixCapsNet:
    return MatrixCapsNet(
        input,
        num_classes,
        partial(
            VBRouting, iterations=iterations, uniform_coupling=uniform_coupling, priors=Priors.from_options(priors)
        ),
        widths=widths,
        stem_kernel=stem_kernel,
        coordinate_addition=True,
        init_scale=init_scale,
        decoder=decoder,
        backend=backend,
    )
