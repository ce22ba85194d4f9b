"""A backbone's cells, routed to a mixture of learned parts. Each part's pose says how it looks in this image.

Index letters: b image, n cell, k part, c channel, d pose entry. Equation numbers are the VMG paper's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsnets.layers.shortcuts import fast_linear_layers
from capsnets.routing.base import over_parents
from capsnets.routing.mixture import Priors, fit_mixture, log_density, posterior_mean

_POSE_AXES = 256  # of each depth. Fewer lose the fine directions that tell the grades of a knee.
_POSE_WHITENING = 0.75
_ROUTING_AXES = 48  # of the deepest depth
_ROUTING_WHITENING = 0.5
_PLACE = 0.35  # how much a cell's place counts in routing, where its features have a length of one
_PRESENCE = 3.0  # how much it counts that a part is there at all, beside how it looks
_POSE_PRIORS = Priors(beta0=2.0)  # A part that few cells reach keeps its usual look.
_MIXTURE_PRIORS = Priors(beta0=0.01, psi0=0.5)
_MIXTURE_CELLS = 3000
_MIXTURE_ITERATIONS = 2
_K_MEANS_ITERATIONS = 8
_LEAST_VARIANCE = 0.01
_TEMPER = 0.25  # Untempered, a cell would belong to one part alone, and a small change would move it.


class Routed(NamedTuple):
    couplings: Tensor  # [b, n, k]
    poses: Tensor  # [b, k, d], ending in the part's presence. Those of an image have a length of one together.


def _principal_axes(cells: Tensor, count: int, whitening: float) -> Tensor:
    """Returns a projection [count, c] under which these centred cells have a mean squared length of one."""
    deviations = cells.std(0) + 1e-6
    standard = (cells / deviations).T.contiguous()
    variances, axes = torch.linalg.eigh(nn.functional.linear(standard, standard).cpu() / len(cells))
    variances, axes = variances[-count:].clamp_min(0) + _LEAST_VARIANCE, axes[:, -count:]
    scales = variances ** (-whitening / 2) / (variances ** (1 - whitening)).sum().sqrt()
    return (axes * scales).T.to(cells) / deviations


def _k_means(points: Tensor, count: int) -> Tensor:
    """The points are in a random order, so the first ones serve as the first centres."""
    centres = points[torch.arange(count, device=points.device) % len(points)]
    for _ in range(_K_MEANS_ITERATIONS):
        members = nn.functional.one_hot(torch.cdist(points, centres).argmin(1), count).to(points)
        sizes = members.sum(0)[:, None]
        centres = torch.where(sizes > 0, members.T @ points / sizes.clamp_min(1), centres)
    return centres


def cell_places(grid: Sequence[int], like: Tensor) -> Tensor:
    """Returns [n, 2], from -1 to 1."""
    height, width = grid
    down, across = ((2 * torch.arange(side, device=like.device) + 1) / side - 1 for side in grid)
    return torch.stack([down[:, None].expand(-1, width), across.expand(height, -1)], -1).flatten(0, 1).to(like.dtype)


class Parts(nn.Module):
    """Maps features [b, c, height, width] of these `depths`, side by side, to couplings and poses.

    It has no gradient to learn by: `fit` sets it from training cells, without labels. With one part, every cell
    counts alike, which is uniform coupling.
    """

    centre: Tensor
    to_routing: Tensor
    slopes: Tensor
    biases: Tensor
    means: Tensor
    shares: Tensor
    to_poses: Tensor

    def __init__(self, depths: Sequence[int], count: int) -> None:
        super().__init__()
        self.depths, self.count = list(depths), count
        self.axes = min(_POSE_AXES, *depths)
        self.width = count * (len(depths) * self.axes + 1)
        routing_axes = min(_ROUTING_AXES, depths[-1])
        self.register_buffer("centre", torch.zeros(depths[-1]))
        self.register_buffer("to_routing", torch.zeros(routing_axes, depths[-1]))
        self.register_buffer("slopes", torch.zeros(count, 2 * (routing_axes + 2)))
        self.register_buffer("biases", torch.zeros(count))
        self.register_buffer("means", torch.zeros(count, sum(depths)))
        self.register_buffer("shares", torch.zeros(count))
        self.register_buffer("to_poses", torch.zeros(self.axes, sum(depths)))

    def _points(self, cells: Tensor, places: Tensor) -> Tensor:
        deepest = nn.functional.linear(cells[..., -self.depths[-1] :] - self.centre, self.to_routing)
        return torch.cat([deepest, _PLACE * places.expand(*cells.shape[:-1], 2)], -1)

    def _couplings(self, points: Tensor) -> Tensor:
        """Equation 27 is a polynomial of a cell, so one product gives it for all parts."""
        return over_parents(
            nn.functional.linear(torch.cat([points, points.square()], -1), self.slopes, self.biases)
        ).exp()

    def _fit_mixture(self, points: Tensor) -> None:
        nearness = -torch.cdist(points[:_MIXTURE_CELLS], _k_means(points, self.count)).square()
        first = over_parents(nearness * len(points.T))[None]
        votes = points[None, :_MIXTURE_CELLS, None].expand(-1, -1, self.count, -1)
        parts, psi, _ = fit_mixture(
            votes, torch.ones_like(first[..., 0]), first, _MIXTURE_ITERATIONS, _MIXTURE_PRIORS, "diag", over_parents
        )
        bias, slope = (term[0] for term in log_density(parts, _MIXTURE_PRIORS, balanced=False))
        precisions, means = slope[:, None] / psi[0], parts.mean[0]
        self.slopes.copy_(_TEMPER * torch.cat([2 * precisions * means, -precisions], 1))
        self.biases.copy_(_TEMPER * (bias - (precisions * means.square()).sum(1)))

    @torch.no_grad()
    def fit(self, cells: Tensor, places: Tensor) -> None:
        """Takes cells [n, c] of the training images in a random order, with their `cell_places`."""
        centre = cells.mean(0)
        of_depths = (cells - centre).split(self.depths, 1)
        with fast_linear_layers(cells):
            self.to_poses.copy_(torch.cat([_principal_axes(part, self.axes, _POSE_WHITENING) for part in of_depths], 1))
            self.to_routing.copy_(_principal_axes(of_depths[-1], len(self.to_routing), _ROUTING_WHITENING))
        self.centre.copy_(centre[-self.depths[-1] :])
        self._fit_mixture(points := self._points(cells, places))
        couplings = self._couplings(points)
        self.means.copy_((couplings.T @ cells + centre) / (couplings.sum(0)[:, None] + 1))
        self.shares.copy_(couplings.mean(0))

    def forward(self, features: Tensor) -> Routed:
        cells = features.permute(0, 2, 3, 1).flatten(1, 2).to(self.means.dtype)
        with fast_linear_layers(cells):
            couplings = self._couplings(self._points(cells, cell_places(features.shape[2:], cells)))
            mass = couplings.sum(1)
            # A cell's vote is its offset from the part's mean. Summing first spares a vote for each cell and part.
            offsets = posterior_mean(couplings.mT @ cells - mass[..., None] * self.means, mass, _POSE_PRIORS)
            of_depths = zip(offsets.split(self.depths, -1), self.to_poses.split(self.depths, 1), strict=True)
            looks = [nn.functional.linear(part, axes) for part, axes in of_depths]
        presence = _PRESENCE * ((mass / cells.shape[1] + 1e-4).sqrt() - (self.shares + 1e-4).sqrt())
        poses = torch.cat([*looks, presence[..., None]], -1)
        return Routed(couplings, poses * (poses.square().sum((1, 2), keepdim=True) + 1e-12).rsqrt())
