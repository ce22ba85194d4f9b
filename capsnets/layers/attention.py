"""Layers that pick the few telling cells out of a backbone's grid of features."""

import torch
from torch import Tensor, nn

from capsnets.layers.matrix import Capsules

_DROPPED_CHANNELS = 0.2
_TRAINING_CELLS = 32
_FIRST_POSES = 0.06  # small, so that the classes start level
_LOG_LARGEST_SHARE = -1e-3  # a share of one would have no logit


def _thinned(cells: Tensor) -> Tensor:
    """From [batch, height, width, channels] to [batch, fewer, 1, channels], with some channels dropped."""
    cells = cells.flatten(1, 2)
    chosen = torch.rand(cells.shape[:2], device=cells.device).argsort(1)[:, :_TRAINING_CELLS]
    kept = (torch.rand(cells[:, :1].shape, device=cells.device) >= _DROPPED_CHANNELS) / (1 - _DROPPED_CHANNELS)
    return (cells[torch.arange(len(cells), device=cells.device)[:, None], chosen] * kept)[:, :, None]


class Attention(nn.Module):
    """A hidden layer on each cell, and `heads` distributions over the cells.

    Maps features [batch, channels, height, width] to the hidden layer [batch, height, width, hidden] and to the logs
    of the distributions [batch, height, width, heads].

    In training, it sees a few random cells of each image, as one column. That does the work of augmentation, and
    leaves the features the same in each epoch.
    """

    def __init__(self, channels: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(channels, hidden)
        self.scores = nn.Linear(hidden, heads, bias=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        cells = features.permute(0, 2, 3, 1)
        hidden = nn.functional.gelu(self.hidden(_thinned(cells) if self.training else cells))
        scores = self.scores(hidden)
        dtype = torch.promote_types(scores.dtype, torch.float32)
        return hidden, scores.flatten(1, 2).to(dtype).log_softmax(1).view_as(scores)


class AttendingCapsules(nn.Module):
    """Primary capsules whose activations sum to one over the grid, for each type.

    Routing weighs the parents of a child, but not one child against another. Without this, the many cells of healthy
    tissue would outvote a lesion.
    """

    def __init__(self, channels: int, hidden: int, types: int) -> None:
        super().__init__()
        self.attention = Attention(channels, hidden, types)
        self.poses = nn.Linear(hidden, 16 * types)
        nn.init.normal_(self.poses.weight, std=_FIRST_POSES * hidden**-0.5)
        nn.init.zeros_(self.poses.bias)

    def forward(self, features: Tensor) -> Capsules:
        hidden, log_shares = self.attention(features)
        log_shares = log_shares + _LOG_LARGEST_SHARE
        return Capsules(self.poses(hidden).unflatten(-1, (-1, 16)), log_shares - (1 - log_shares.exp()).log())
