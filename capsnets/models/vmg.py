"""The VMG paper's network."""

import logging
from functools import partial
from types import MappingProxyType
from typing import Annotated

import capsnets.models.options as options
from capsnets.checks import require_count
from capsnets.models.base import Input
from capsnets.models.matrix import MatrixCapsNet
from capsnets.models.registry import register_model
from capsnets.routing import Priors, VMGRouting

log = logging.getLogger(__name__)

# The size of the votes against psi0 sets how hard routing is. At psi0 = 1 it soon turns hard, and learning suffers.
PRIORS = MappingProxyType({"alpha0": 1.0, "beta0": 1.0, "m0": 0.0, "psi0": 10.0, "nu0": 17.0})
# Under those, a parent's lead in mass grows several times in each iteration, until it has every child. These hold it.
FIRM_PRIORS = MappingProxyType({"alpha0": 30.0, "beta0": 10.0, "m0": 0.0, "psi0": 100.0, "nu0": 170.0})
_MOST_STABLE_ITERATIONS = 3


def _warn_of_collapse(iterations: int, priors: Priors) -> None:
    if iterations > _MOST_STABLE_ITERATIONS and priors == Priors(**PRIORS):
        cure = ",".join(f"{name}:{value:g}" for name, value in FIRM_PRIORS.items())
        log.warning(
            f"In {iterations} iterations under the default priors, one parent takes most children and learning "
            f"suffers. Pass 'model.priors={{{cure}}}'."
        )


@register_model("vmg", recipe={"lr": 0.006, "weight_decay": 0.05, "spread": 0.3, "kl": 0.01})
def vmg(
    input: Input,
    num_classes: int,
    widths: options.Widths = (32, 4, 8, 8),
    stem_kernel: options.StemKernel = 2,
    iterations: options.Iterations = 3,
    uniform_coupling: options.UniformCoupling = False,
    covariance: Annotated[str, "A parent's covariance: diag or full"] = "diag",
    activation: Annotated[str, "What a parent's activation is made of: mean_elbo, elbo or entropy"] = "mean_elbo",
    priors: options.PriorValues = PRIORS,
    init_scale: options.InitScale = 0.03,
    posterior: options.Posterior = True,
    posterior_scale: options.PosteriorScale = 0.1,
    decoder: options.HasDecoder = False,
    backend: str = "auto",
) -> MatrixCapsNet:
    require_count("iterations", iterations)
    chosen = Priors.from_options(priors, PRIORS)
    if not uniform_coupling:
        _warn_of_collapse(iterations, chosen)
    routing = partial(
        VMGRouting,
        iterations=iterations,
        uniform_coupling=uniform_coupling,
        covariance=covariance,
        activation=activation,
        priors=chosen,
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
