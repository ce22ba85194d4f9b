"""Variational Mixture of Gaussians routing: one window of children is one Bayesian Gaussian mixture."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.checks import require_choice
from capsnets.norm import ScoreNorm
from capsnets.routing.base import Normalise, Routing, check_votes, over_parents
from capsnets.routing.mixture import COVARIANCES, Priors, fit_mixture, half_steps
from capsnets.routing.rule import Parents, Plan
from capsnets.routing.vb import negative_entropy


class VMGFit(NamedTuple):
    mean: Tensor  # [batch, parents, D]
    responsibilities: Tensor  # [batch, children, parents]: those that gave `mean`
    elbo: Tensor  # [batch]
    evidence: Tensor  # [batch, parents]: each parent's share L_k of the ELBO
    mass: Tensor  # [batch, parents]
    scatter: Tensor  # [batch, parents, D] or [batch, parents, D, D]: Psi
    log_det: Tensor  # [batch, parents]


def elbo_shares(q: Parents, entropy: Tensor, priors: Priors) -> Tensor:
    """Equation 32 right after a parameter update, where most of its terms cancel."""
    dimensions, y = q.mean.shape[-1], q.mass
    nu0 = priors.degrees(dimensions)
    alpha, beta, nu = priors.alpha0 + y, priors.beta0 + y, nu0 + y
    return (
        -dimensions / 2 * (y * math.log(math.pi) + (beta / priors.beta0).log())
        + (nu0 * dimensions * math.log(priors.psi0) - nu * q.log_det) / 2
        + half_steps(nu, dimensions).lgamma().sum(-1)
        - sum([math.lgamma((nu0 - i) / 2) for i in range(dimensions)])
        + (alpha.lgamma() - math.lgamma(priors.alpha0))
        + entropy
    )


def vmg_routing(
    votes: Tensor,
    activations: Tensor,
    iterations: int = 3,
    covariance: str = "diag",
    responsibilities: Tensor | None = None,
    priors: Priors | None = None,
    balanced: bool = False,
) -> VMGFit:
    """Route votes [batch, children, parents, D] from children with activations [batch, children].

    `responsibilities` [batch, children, parents] are those to start from; the default is uniform. With `balanced`,
    a parent gains no children by its mass, and any number of iterations is safe.
    """
    check_votes(votes, activations, iterations)
    priors = priors or Priors()
    if responsibilities is None:
        log_r = over_parents(torch.zeros_like(votes[..., 0]))
    elif responsibilities.shape != votes.shape[:3]:
        raise ValueError(f"responsibilities must be {list(votes.shape[:3])}, not {list(responsibilities.shape)}.")
    else:
        log_r = responsibilities.to(votes.dtype).clamp_min(torch.finfo(votes.dtype).tiny).log()

    q, psi, log_r = fit_mixture(votes, activations, log_r, iterations, priors, covariance, over_parents, balanced)

    r = log_r.exp()
    evidence = elbo_shares(q, -(activations[..., None] * (r * log_r)).sum(1), priors)
    elbo = evidence.sum(1) + math.lgamma(votes.shape[2] * priors.alpha0) - (priors.alpha0 + q.mass).sum(1).lgamma()
    return VMGFit(q.mean, r, elbo, evidence, q.mass, psi.to(votes.dtype), q.log_det)


class VMGRouting(Routing):
    """A parent's logit is BatchNorm of L_k / beta_k (`mean_elbo`), of L_k (`elbo`), or of VB's score (`entropy`)."""

    def __init__(
        self,
        types: int,
        iterations: int = 3,
        uniform_coupling: bool = False,
        covariance: str = "diag",
        activation: str = "mean_elbo",
        priors: Priors | None = None,
        balanced: bool = False,
    ) -> None:
        super().__init__(types, iterations, uniform_coupling)
        require_choice("covariance", covariance, COVARIANCES)
        require_choice("activation", activation, ("mean_elbo", "elbo", "entropy"))
        self.covariance, self.activation, self.priors = covariance, activation, priors or Priors()
        self.rule = self.priors.rule(activation != "entropy", balanced)
        self.norm = ScoreNorm(types)  # its bias is the paper's beta_a - beta_u

    def fit(self, votes: Tensor, activations: Tensor, normalise: Normalise, load: float) -> Parents:
        fit = vmg_routing(
            votes, activations, self.iterations, self.covariance, None, self.priors, self.rule.is_balanced
        )
        return Parents(fit.mean, fit.mass, fit.log_det, fit.evidence, fit.responsibilities)

    def activate(self, parents: Parents, load: float) -> Tensor:
        if parents.evidence is None or self.activation == "entropy":
            return self.norm(negative_entropy(parents, self.priors))
        if self.activation == "elbo":
            return self.norm(parents.evidence)
        return self.norm(parents.evidence / (self.priors.beta0 + parents.mass))

    def plan(self, load: float) -> Plan | None:
        return Plan(self.rule, (0.0,) * self.iterations) if self.covariance == "diag" else None
