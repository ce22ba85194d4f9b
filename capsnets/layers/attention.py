"""Layers that pick the few telling cells out of a backbone's grid of features."""

import torch
from torch import Tensor, nn

from capsnets.checks import require_number
from capsnets.layers.backbone import has_fast_bfloat16
from capsnets.layers.matrix import Capsules
from capsnets.layers.shortcuts import fast_linear_layers

TRAINING_CELLS = 96
_FIRST_POSES = 0.06  # small, so that the classes start level
_LOG_LARGEST_SHARE = -1e-3  # a share of one would have no logit


def training_cells(images: int, cells: int, device: torch.device) -> Tensor:
    """Returns the numbers of a few random cells for each image."""
    return torch.rand(images, cells, device=device).argsort(1)[:, :TRAINING_CELLS]


def _thinned(cells: Tensor, dtype: torch.dtype) -> Tensor:
    """From [batch, height, width, channels] to [batch, fewer, 1, channels], with half of the channels dropped."""
    batch, height, width, channels = cells.shape
    if not height > width == 1:  # Such a column is a copy that was drawn from the cache.
        rows = training_cells(batch, height * width, cells.device)
        rows = rows + height * width * torch.arange(batch, device=cells.device)[:, None]
        cells = cells.flatten(0, 2).index_select(0, rows.flatten()).view(batch, -1, 1, channels)
    kept = torch.rand(batch, 1, 1, channels, device=cells.device) < 0.5
    return cells.to(dtype).mul_(2 * kept.to(dtype))


class Attention(nn.Module):
    """A hidden layer on each cell, and `heads` distributions over the cells.

    Maps features [batch, channels, height, width] to the hidden layer [batch, height, width, hidden] and to the logs
    of the distributions [batch, height, width, heads].

    In training, it sees a few random cells of each image, as one column. That does the work of augmentation, and
    leaves the features the same in each epoch. `contrast` is the share of an image's mean that is taken from each cell.
    """

    def __init__(self, channels: int, hidden: int, heads: int, bfloat16: bool, contrast: float = 0.0) -> None:
        super().__init__()
        require_number("contrast", contrast, least=0, below=1)
        self.learns_in_bfloat16, self.contrast = bfloat16, contrast
        self.hidden = nn.Linear(channels, hidden)
        self.scores = nn.Linear(hidden, heads, bias=False)

    @property
    def training_dtype(self) -> torch.dtype:
        weight = self.hidden.weight
        may_round = self.learns_in_bfloat16 and weight.dtype == torch.float32 and has_fast_bfloat16(weight.device)
        return torch.bfloat16 if may_round else weight.dtype

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        cells = features.permute(0, 2, 3, 1)
        weight, bias = self.hidden.weight, self.hidden.bias
        if self.training:
            cells = _thinned(cells, self.training_dtype)
            hidden = nn.functional.linear(cells, weight.to(cells.dtype), bias.to(cells.dtype)).to(weight.dtype)
        else:
            with fast_linear_layers(cells := cells.to(weight.dtype)):
                hidden = self.hidden(cells)
        if self.contrast:
            hidden = hidden - self.contrast * (hidden.mean((1, 2), keepdim=True) - bias)
        hidden = nn.functional.gelu(hidden)
        scores = self.scores(hidden)
        dtype = torch.promote_types(scores.dtype, torch.float32)
        return hidden, scores.flatten(1, 2).to(dtype).log_softmax(1).view_as(scores)


class AttendingCapsules(nn.Module):
    """Primary capsules whose activations sum to one over the grid, for each type.

    Routing weighs the parents of a child, but not one child against another. Without this, the many cells of healthy
    tissue would outvote a lesion.
    """

    def __init__(self, channels: int, hidden: int, types: int, bfloat16: bool, contrast: float = 0.0) -> None:
        super().__init__()
        self.attention = Attention(channels, hidden, types, bfloat16, contrast)
        self.poses = nn.Linear(hidden, 16 * types)
        nn.init.normal_(self.poses.weight, std=_FIRST_POSES * hidden**-0.5)
        nn.init.zeros_(self.poses.bias)

    def forward(self, features: Tensor) -> Capsules:
        hidden, log_shares = self.attention(features)
        log_shares = log_shares + _LOG_LARGEST_SHARE
        return Capsules(self.poses(hidden).unflatten(-1, (-1, 16)), log_shares - (1 - log_shares.exp()).log())
