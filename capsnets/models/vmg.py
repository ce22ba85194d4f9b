"""The VMG paper's network."""

import logging
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Annotated, Any

import capsnets.models.options as options
from capsnets.checks import require_count
from capsnets.layers.readout import PoseReadout
from capsnets.models.base import Input
from capsnets.models.matrix import MatrixCapsNet
from capsnets.models.registry import register_model
from capsnets.routing import Priors, VMGRouting

log = logging.getLogger(__name__)

# The size of the votes against psi0 sets how hard routing is. At psi0 = 1 it soon turns hard, and learning suffers.
PRIORS = MappingProxyType({"alpha0": 1.0, "beta0": 1.0, "m0": 0.0, "psi0": 10.0, "nu0": 17.0})
# These hold the paper's rule too, at any number of iterations.
FIRM_PRIORS = MappingProxyType({"alpha0": 30.0, "beta0": 10.0, "m0": 0.0, "psi0": 100.0, "nu0": 170.0})
MOST_STABLE_ITERATIONS = 3  # of the paper's rule
FIRST_READOUT = 0.1


def vmg_routing_for(
    iterations: int, uniform_coupling: bool, balanced: bool, priors: Mapping[str, float] | None, **others: Any
) -> partial[VMGRouting]:
    """The routing of a model's layers, from its options."""
    require_count("iterations", iterations)
    chosen = Priors.from_options(priors, PRIORS)
    if iterations > MOST_STABLE_ITERATIONS and not (balanced or uniform_coupling) and chosen == Priors(**PRIORS):
        log.warning(
            f"In {iterations} iterations of the paper's rule, one parent takes most children and learning suffers. "
            "Pass model.balanced=true."
        )
    return partial(
        VMGRouting, iterations=iterations, uniform_coupling=uniform_coupling, priors=chosen, balanced=balanced, **others
    )


@register_model("vmg", recipe={"lr": 0.02, "matrix_muon": 1.5, "weight_decay": 0.05, "schedule": "linear", "kl": 0.01})
def vmg(
    input: Input,
    num_classes: int,
    widths: options.Widths = (32, 4, 8, 8),
    stem_kernel: options.StemKernel = 4,
    iterations: options.Iterations = 2,
    uniform_coupling: options.UniformCoupling = False,
    balanced: options.Balanced = True,
    covariance: Annotated[str, "A parent's covariance: diag or full"] = "diag",
    activation: Annotated[str, "What a parent's activation is made of: mean_elbo, elbo or entropy"] = "mean_elbo",
    readout: options.Readout = True,
    whiten: options.Whiten = True,
    noise: options.Noise = 0.04,
    priors: options.PriorValues = PRIORS,
    init_scale: options.InitScale = 0.03,
    posterior: options.Posterior = True,
    posterior_scale: options.PosteriorScale = 0.1,
    decoder: options.HasDecoder = False,
    backend: str = "auto",
) -> MatrixCapsNet:
    model = MatrixCapsNet(
        input,
        num_classes,
        vmg_routing_for(iterations, uniform_coupling, balanced, priors, covariance=covariance, activation=activation),
        widths=widths,
        stem_kernel=stem_kernel,
        whiten=whiten,
        noise=noise,
        init_scale=init_scale,
        posterior_scale=posterior_scale if posterior else None,
        decoder=decoder,
        backend=backend,
    )
    model.readout = PoseReadout(num_classes, FIRST_READOUT) if readout else None
    return model
