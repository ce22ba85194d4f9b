"""k-means routing with a sigmoid in place of the softmax, as reconstructed for the multi-lane network.

Index letters: b batch, n child, k parent, d pose entry.
"""

import torch
from torch import Tensor

from capsnets.routing.dynamic import VectorFit, by_parent, length


def power_squash(vectors: Tensor, power: float = 2.0) -> Tensor:
    """|v|^power v / |v|."""
    return vectors * length(vectors)[..., None] ** (power - 1)


def kmeans_routing(votes: Tensor, iterations: int = 3, power: float = 2.0) -> VectorFit:
    """Each parent is the centroid of votes [batch, children, parents, D], weighted by their nearness to it."""
    u = by_parent(votes, iterations)
    norms = u.square().sum(2, keepdim=True)  # [b, k, 1, n]
    c = torch.full_like(norms, 0.5)
    for t in range(iterations):
        centroid = c @ u.mT / c.sum(-1, keepdim=True)  # [b, k, 1, d]
        if t + 1 < iterations:
            distance = norms - 2 * (centroid @ u) + centroid.square().sum(-1, keepdim=True)
            # Per dimension, and floored, so that a parent's couplings cannot all underflow to zero.
            c = torch.sigmoid(-distance / u.shape[2]) + 1e-9
    return VectorFit(power_squash(centroid[:, :, 0], power), c[:, :, 0].mT)
