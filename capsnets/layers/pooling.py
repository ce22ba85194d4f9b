"""How much each frame counts for each class of its sample.

Index letters: b sample, f frame, k class, d pose entry.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsnets.checks import require_choice
from capsnets.devices import full_precision
from capsnets.routing.base import over_parents
from capsnets.routing.mixture import Priors, fit_mixture

POOLINGS = "routing", "mean", "max", "attention"
_NEVER = -1e4  # a log weight; an infinite one would give NaN gradients
_HIDDEN = 16
_ITERATIONS = 3
_FIRST_SHARE = 0.5  # of one frame, that the class capsule starts with
_PRIORS = Priors(alpha0=1.0, beta0=1.0, psi0=10.0)
_COUPLING_POWER = 0.25  # routing's log-densities span many nats, and would leave one frame all the weight


class Layout(NamedTuple):
    """Which of a batch's frames belong to each sample. Padding repeats a real frame, and never counts."""

    places: Tensor  # [b, f]
    mask: Tensor  # [b, f]
    sequences: Tensor | None = None  # for each frame of the batch, the number of its sequence
    positions: Tensor | None = None  # for each frame of the batch, from 0 to 1 along its stack

    @classmethod
    def of(cls, counts: Sequence[int], device: torch.device) -> "Layout":
        sizes, places = torch.tensor(counts)[:, None], torch.arange(max(counts))
        return cls((sizes.cumsum(0) - sizes + places.minimum(sizes - 1)).to(device), (places < sizes).to(device))

    @classmethod
    def singles(cls, frames: Tensor) -> "Layout":
        index = torch.arange(frames.shape[0], device=frames.device)[:, None]
        return cls(index, index >= 0)

    @classmethod
    def one_sample(cls, frames: Tensor) -> "Layout":
        singles = cls.singles(frames)
        return cls(singles.places.T, singles.mask.T)

    def members(self, sequences: int) -> Tensor:
        """Returns [b, f, sequences]. A frame whose sequence is not known stands in for each."""
        if self.sequences is None or sequences == 1:
            return self.mask[..., None].expand(-1, -1, sequences)
        numbers = torch.arange(sequences, device=self.mask.device)
        return self.mask[..., None] & (self.sequences[self.places][..., None] == numbers)

    def weighted(self, logits: Tensor, log_weights: Tensor) -> Tensor:
        """From [..., frames, k] to [..., b, k], with log weights [b, f, k]."""
        return (log_weights.exp() * logits[..., self.places, :]).sum(-2)

    def mean(self, values: Tensor) -> Tensor:
        """From [frames, features] to [b, features]."""
        weights = self.mask.to(values.dtype)
        weights = values.new_zeros(self.places.shape[0], values.shape[0]).scatter_add(1, self.places, weights)
        return weights @ values / weights.sum(1, keepdim=True)


class Pooling(nn.Module):
    """Maps the frames' logits [b, f, k] and class poses [b, f, k, d] to log weights [b, f, k] that sum to one over f.

    `attention` scores each frame by itself. `routing` sets a frame against the others of its sample: the frames' class
    capsules are routed to the sample's class capsule or to a background capsule. Agreement alone would favour the
    healthy majority; here the background takes it.
    """

    def __init__(self, kind: str, classes: int, dimensions: int) -> None:
        super().__init__()
        require_choice("model.pooling", kind, POOLINGS)
        if kind == "routing" and not dimensions:
            raise ValueError("This model has no capsules to route. Use model.pooling=attention, mean or max.")
        self.kind = kind
        if kind in ("attention", "routing"):
            self.log_sharpness = nn.Parameter(torch.zeros(classes))
        if kind == "attention":
            self.scores = nn.Sequential(
                nn.Linear(1 + dimensions, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 1, bias=False)
            )
        if kind == "routing":
            self.matrices = nn.Parameter(torch.eye(dimensions).repeat(classes, 1, 1))

    def _couplings(self, poses: Tensor, first: Tensor, mask: Tensor) -> Tensor:
        """The log of each frame's coupling to its class capsule, [b, f, k], starting from these log weights."""
        votes = torch.einsum("bfkd,kde->bkfe", poses, self.matrices)
        weights = mask.to(votes.dtype)[:, None, :, None]
        votes = votes - (weights * votes).sum(2, keepdim=True) / weights.sum(2, keepdim=True)  # the priors' mean is 0
        to_class = _FIRST_SHARE * first.exp().mT.flatten(0, 1)
        log_r = torch.stack([to_class.clamp_min(1e-20), 1 - to_class], -1).log()
        activations = weights[..., 0].expand(-1, votes.shape[1], -1).flatten(0, 1)
        both = votes.flatten(0, 1)[:, :, None].expand(-1, -1, 2, -1)
        log_r = fit_mixture(both, activations, log_r, _ITERATIONS, _PRIORS, "diag", over_parents)[2]
        return log_r[..., 0].unflatten(0, (-1, votes.shape[1])).mT

    def forward(self, logits: Tensor, poses: Tensor | None, mask: Tensor) -> Tensor:
        def normalised(scores: Tensor) -> Tensor:
            return scores.masked_fill(~mask[..., None], 10 * _NEVER).log_softmax(1)

        if self.kind == "mean":
            return normalised(torch.zeros_like(logits))
        if self.kind == "max":
            return normalised(_NEVER * (logits < logits.amax(1, keepdim=True)).to(logits.dtype))
        scores = logits * self.log_sharpness.exp()
        if self.kind == "attention":
            seen = logits[..., None] if poses is None else torch.cat([logits[..., None], poses], -1)
            return normalised(scores + self.scores(seen)[..., 0])
        assert poses is not None
        with full_precision(logits.device):
            return normalised(scores + _COUPLING_POWER * self._couplings(poses, normalised(scores), mask))
