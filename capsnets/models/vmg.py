"""The VMG paper's network."""

from collections.abc import Mapping, Sequence
from functools import partial

from capsnets.models.base import Input
from capsnets.models.matrix import MatrixCapsNet
from capsnets.models.registry import register_model
from capsnets.routing import Priors, VMGRouting


@register_model("vmg")
def vmg(
    input: Input,
    num_classes: int,
    widths: Sequence[int] = (32, 4, 8, 8),
    stem_kernel: int = 2,
    iterations: int = 3,
    uniform_coupling: bool = False,
    covariance: str = "diag",
    activation: str = "mean_elbo",
    priors: Mapping[str, float] | None = None,
    init_scale: float = 0.01,
    posterior: bool = True,
    posterior_scale: float = 0.1,
    decoder: bool = False,
    backend: str = "auto",
) -> MatrixCapsNet:
    routing = partial(
        VMGRouting,
        iterations=iterations,
        uniform_coupling=uniform_coupling,
        covariance=covariance,
        activation=activation,
        priors=Priors.from_options(priors),
    )
    return MatrixCapsNet(
        input,
        num_classes,
        routing,
        widths=widths,
        stem_kernel=stem_kernel,
        init_scale=init_scale,
        posterior_scale=posterior_scale if posterior else None,
        decoder=decoder,
        backend=backend,
    )
