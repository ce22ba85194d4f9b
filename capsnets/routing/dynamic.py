"""Dynamic routing between vector capsules (Sabour, Frosst and Hinton, 2017).

Index letters: b batch, n child, k parent, d pose entry.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.checks import require_count


class VectorFit(NamedTuple):
    poses: Tensor  # [batch, parents, D]
    couplings: Tensor  # [batch, children, parents]: those that gave `poses`


def length(vectors: Tensor) -> Tensor:
    """The norm over the last axis, with a finite gradient at zero."""
    return (vectors.square().sum(-1) + 1e-12).sqrt()


def squash(vectors: Tensor) -> Tensor:
    norm = length(vectors)[..., None]
    return vectors * (norm / (1 + norm.square()))


def by_parent(votes: Tensor, iterations: int) -> Tensor:
    """[b, n, k, d] -> [b, k, d, n]: with the children last, each step of routing is a fast matrix product."""
    require_count("iterations", iterations)
    if votes.ndim != 4:
        raise ValueError(f"votes must be [batch, children, parents, D], not {list(votes.shape)}.")
    return votes.permute(0, 2, 3, 1).contiguous()


def dynamic_routing(votes: Tensor, iterations: int = 3) -> VectorFit:
    """Procedure 1 of the paper, for votes [batch, children, parents, D]."""
    u = by_parent(votes, iterations)
    logits = torch.zeros_like(u[:, :, :1])  # [b, k, 1, n]
    for t in range(iterations):
        c = logits.softmax(1)
        v = squash(c @ u.mT)  # [b, k, 1, d]
        if t + 1 < iterations:
            logits = logits + v @ u
    return VectorFit(v[:, :, 0], c[:, :, 0].mT)
