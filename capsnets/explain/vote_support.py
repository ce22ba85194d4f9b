"""How much a vote adds to its class's logit, to first order, from the class layer's own few numbers."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.routing import Parents, Routing, VBRouting, VMGRouting
from capsnets.routing.vmg import elbo_shares

_STEP = 0.05


class Support(NamedTuple):
    """For each image and class, a polynomial of a vote's offset from `centre`, per unit of its weight."""

    centre: Tensor  # [batch, classes, D]
    constant: Tensor  # [batch, classes]
    linear: Tensor  # [batch, classes, D]
    square: Tensor  # [batch, classes, D]

    def of(self, votes: Tensor, weights: Tensor) -> Tensor:
        """[batch, children, classes], from votes [batch or 1, children, classes, D] and their weights."""
        offset = votes - self.centre[:, None]
        return weights * (
            self.constant[:, None] + ((self.linear[:, None] + self.square[:, None] * offset) * offset).sum(-1)
        )


def vector_support(poses: Tensor) -> Support:
    """A class capsule's length grows by what a vote adds along it."""
    zero = torch.zeros_like(poses)
    return Support(zero, zero[..., 0], torch.nn.functional.normalize(poses, dim=-1), zero)


def _slopes(routing: Routing, parents: Parents, fan_in: float) -> tuple[Tensor, Tensor]:
    """How each class's logit changes with its own mass, and with its own log-determinant."""
    batch, classes = parents.mass.shape
    is_class = torch.eye(classes, device=parents.mass.device).repeat(batch, 1)
    start = Parents(*(part.repeat_interleave(classes, 0) for part in parents[:3]))

    def logits(mass: float, log_det: float) -> Tensor:
        moved = Parents(start.mean, start.mass + mass * is_class, start.log_det + log_det * is_class)
        if isinstance(routing, VMGRouting):
            moved = moved._replace(evidence=elbo_shares(moved, torch.zeros_like(is_class), routing.priors))
        return (routing.activate(moved, fan_in) * is_class).sum(1).view(batch, classes)

    base = logits(0, 0)
    return (logits(_STEP, 0) - base) / _STEP, (logits(0, _STEP) - base) / _STEP


def gaussian_support(routing: Routing, parents: Parents, votes: Tensor, weights: Tensor) -> Support:
    """A vote adds to its class's mass, and by its squared offset to the scatter."""
    by_mass, by_log_det = _slopes(routing, parents, votes.shape[1] / votes.shape[2])
    squares = (weights[..., None] * (votes - parents.mean[:, None]).square()).sum(1)
    if isinstance(routing, VMGRouting | VBRouting):
        priors = routing.priors
        scatter = priors.psi0 + squares + priors.beta0 * (parents.mean - priors.m0).square()
    else:  # the log-determinant is of a variance, which more mass dilutes
        mass = parents.mass[..., None] + 1e-4
        scatter = squares + mass * getattr(routing, "variance_floor", 1e-6)
        by_mass = by_mass - by_log_det * (squares / scatter / mass).sum(-1)
    return Support(parents.mean, by_mass, torch.zeros_like(scatter), by_log_det[..., None] / scatter)
