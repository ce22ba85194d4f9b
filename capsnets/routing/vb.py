"""Variational Bayes routing (Ribeiro, Leontidis and Kollias, 2020)."""

import math

import torch
from torch import Tensor

from capsnets.norm import ScoreNorm
from capsnets.routing.base import Normalise, Routing, check_votes, over_parents
from capsnets.routing.mixture import Priors, fit_mixture, half_steps
from capsnets.routing.rule import Parents, Plan


def vb_routing(
    votes: Tensor,
    activations: Tensor,
    iterations: int = 3,
    priors: Priors | None = None,
    normalise: Normalise = over_parents,
    balanced: bool = False,
) -> Parents:
    """VMG's updates, with `normalise` deciding which parents compete for a child."""
    check_votes(votes, activations, iterations)
    log_r = normalise(torch.zeros_like(votes[..., 0]))
    q, _, log_r = fit_mixture(votes, activations, log_r, iterations, priors or Priors(), "diag", normalise, balanced)
    return Parents(q.mean, q.mass, q.log_det, responsibilities=log_r.exp())


def negative_entropy(parents: Parents, priors: Priors) -> Tensor:
    """-exp(E ln pi_k) H_k, which is large for a parent whose votes are tight."""
    dimensions = parents.mean.shape[-1]
    alpha, nu = priors.alpha0 + parents.mass, priors.degrees(dimensions) + parents.mass
    log_pi = alpha.digamma() - alpha.sum(-1, keepdim=True).digamma()
    log_lambda = half_steps(nu, dimensions).digamma().sum(-1) + dimensions * math.log(2) - parents.log_det
    return -log_pi.exp() * (dimensions * math.log(2 * math.pi * math.e) - log_lambda) / 2


class VBRouting(Routing):
    overlapping = True

    def __init__(
        self,
        types: int,
        iterations: int = 3,
        uniform_coupling: bool = False,
        priors: Priors | None = None,
        balanced: bool = False,
    ) -> None:
        super().__init__(types, iterations, uniform_coupling)
        self.priors = priors or Priors()
        self.rule = self.priors.rule(evidence=False, balanced=balanced)
        self.norm = ScoreNorm(types)

    def fit(self, votes: Tensor, activations: Tensor, normalise: Normalise, load: float) -> Parents:
        return vb_routing(votes, activations, self.iterations, self.priors, normalise, self.rule.is_balanced)

    def activate(self, parents: Parents, load: float) -> Tensor:
        return self.norm(negative_entropy(parents, self.priors))

    def plan(self, load: float) -> Plan:
        return Plan(self.rule, (0.0,) * self.iterations)
