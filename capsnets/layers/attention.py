"""Layers that pick the few telling cells out of a backbone's grid of features."""

import torch
from torch import Tensor, nn

from capsnets.layers.matrix import Capsules
from capsnets.norm import BatchNorm2d

_DROPPED_CHANNELS = 0.2
_LOG_LARGEST_SHARE = -1e-3  # a share of one would have no logit


class Attention(nn.Module):
    """A hidden layer on each cell, and `heads` distributions over the cells.

    Maps features [batch, channels, height, width] to the hidden layer [batch, height, width, hidden] and to the logs
    of the distributions [batch, height, width, heads]. The features are standardised as the training images' were.
    """

    def __init__(self, channels: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.standardise = BatchNorm2d(channels, affine=False)
        self.dropout = nn.Dropout2d(_DROPPED_CHANNELS)
        self.hidden = nn.Linear(channels, hidden)
        self.scores = nn.Linear(hidden, heads, bias=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = nn.functional.gelu(self.hidden(self.dropout(self.standardise(features)).permute(0, 2, 3, 1)))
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

    def forward(self, features: Tensor) -> Capsules:
        hidden, log_shares = self.attention(features)
        log_shares = log_shares + _LOG_LARGEST_SHARE
        return Capsules(self.poses(hidden).unflatten(-1, (-1, 16)), log_shares - (1 - log_shares.exp()).log())
