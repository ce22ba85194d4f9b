"""Variational updates of a Bayesian Gaussian mixture, shared by VMG and VB routing.

Equation numbers are the VMG paper's. Index letters: b batch, n child, k parent, d and e pose entries.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from capsnets.checks import require_choice, require_number
from capsnets.routing.base import Normalise
from capsnets.routing.rule import BALANCED, BAYES, TEMPER, Parents, Rule

COVARIANCES = ("diag", "full")


@dataclass(frozen=True)
class Priors:
    """A Dirichlet(alpha0) over the weights, and for each parent a Gaussian-Wishart(m0, beta0, Psi0 = psi0 I, nu0)."""

    alpha0: float = 1.0
    beta0: float = 1.0
    m0: float = 0.0
    psi0: float = 1.0
    nu0: float | None = None  # D + 1

    def __post_init__(self) -> None:
        for name in "alpha0", "beta0", "psi0":
            require_number(f"priors.{name}", getattr(self, name), above=0)
        require_number("priors.m0", self.m0)

    @classmethod
    def from_options(cls, options: Mapping[str, float] | None, defaults: Mapping[str, float] | None = None) -> "Priors":
        if not isinstance(options, Mapping | None):
            raise ValueError(f"priors must be a dict such as {{'psi0': 2}}, not {options!r}.")
        for name in options or {}:
            require_choice("A prior", name, [field.name for field in fields(cls)])
        return cls(**{**(defaults or {}), **(options or {})})

    def degrees(self, dimensions: int) -> float:
        if self.nu0 is None:
            return dimensions + 1.0
        require_number("priors.nu0", self.nu0, above=dimensions - 1)
        return self.nu0

    def rule(self, evidence: bool, balanced: bool = False) -> Rule:
        kind = BALANCED if balanced else BAYES
        return Rule(kind, self.beta0, self.psi0, self.m0, self.alpha0, self.degrees(16), evidence=evidence)


def half_steps(nu: Tensor, dimensions: int) -> Tensor:
    """(nu - i) / 2 for i < D, along a new last axis: the arguments of the multivariate gamma function."""
    return (nu[..., None] - torch.arange(dimensions, dtype=nu.dtype, device=nu.device)) / 2


def posterior_mean(total: Tensor, mass: Tensor, priors: Priors) -> Tensor:
    """Equation 25's m, from the weighted sum of a parent's votes [b, k, d] and their weight [b, k]."""
    return (priors.beta0 * priors.m0 + total) / (priors.beta0 + mass)[..., None]


def update_parameters(x: Tensor, w: Tensor, priors: Priors, covariance: str) -> tuple[Parents, Tensor]:
    """Equations 23 and 25, for votes x [b, n, k, d] with weights w [b, n, k].

    alpha, beta and nu are their priors plus the mass y. Also returns Psi, the paper's inverse W: [b, k, d(, e)].
    """
    y = w.sum(1)
    m = posterior_mean((w[..., None] * x).sum(1), y, priors)
    # The scatter is taken about m, where it is a sum of squares and so cannot cancel.
    offset, drift = x - m[:, None], m - priors.m0
    if covariance == "diag":
        psi = priors.psi0 + (w[..., None] * offset.square()).sum(1) + priors.beta0 * drift.square()
        log_det = psi.log().sum(-1)
    else:
        # In float32, large votes that span few directions would round Psi0 away and leave Psi singular.
        offset, drift = offset.double(), drift.double()
        psi = torch.einsum("bnkd,bnke->bkde", w[..., None] * offset, offset)
        psi = psi + priors.beta0 * drift[..., None] * drift[..., None, :]
        ridge = priors.psi0 + 1e-15 * psi.detach().diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        psi = psi + ridge * torch.eye(x.shape[-1], dtype=psi.dtype, device=x.device)
        log_det = torch.linalg.slogdet(psi).logabsdet.to(x.dtype)
    return Parents(m, y, log_det), psi


def parent_bias(q: Parents, priors: Priors) -> Tensor:
    """The part of equation 27 that depends on the parent alone, less what all parents share, [b, k]."""
    dimensions = q.mean.shape[-1]
    alpha, beta, nu = priors.alpha0 + q.mass, priors.beta0 + q.mass, priors.degrees(dimensions) + q.mass
    log_lambda = half_steps(nu, dimensions).digamma().sum(-1) - q.log_det
    return alpha.digamma() + (log_lambda - dimensions / beta) / 2


def log_density(q: Parents, priors: Priors, balanced: bool) -> tuple[Tensor, Tensor]:
    """Equation 27 is the first of these, less the second times a vote's squared distance under Psi. Both are [b, k].

    The paper's bias rises with a parent's mass, so each iteration widens a lead until one parent has every child.
    Balanced parents do without those terms, and their log-densities are tempered.
    """
    half_nu = (priors.degrees(q.mean.shape[-1]) + q.mass) / 2
    return (-TEMPER / 2 * q.log_det, TEMPER * half_nu) if balanced else (parent_bias(q, priors), half_nu)


def log_rho(x: Tensor, q: Parents, psi: Tensor, priors: Priors, balanced: bool = False) -> Tensor:
    """Equation 27, [b, n, k]."""
    offset = x - q.mean[:, None]
    if psi.ndim == 3:
        distance = (offset.square() / psi[:, None]).sum(-1)
    else:
        columns = offset.permute(0, 2, 3, 1).double()  # [b, k, d, n]
        distance = (columns * torch.linalg.solve(psi, columns)).sum(2).transpose(1, 2).to(x.dtype)
    bias, slope = log_density(q, priors, balanced)
    return bias[:, None] - slope[:, None] * distance


def fit_mixture(
    x: Tensor,
    a: Tensor,
    log_r: Tensor,
    iterations: int,
    priors: Priors,
    covariance: str,
    normalise: Normalise,
    balanced: bool = False,
) -> tuple[Parents, Tensor, Tensor]:
    """Algorithm 1's loop from the first log responsibilities. Returns the parents, Psi, and the log r behind them."""
    require_choice("covariance", covariance, COVARIANCES)
    q, psi = update_parameters(x, a[..., None] * log_r.exp(), priors, covariance)
    for _ in range(iterations - 1):
        log_r = normalise(log_rho(x, q, psi, priors, balanced))
        q, psi = update_parameters(x, a[..., None] * log_r.exp(), priors, covariance)
    return q, psi, log_r
