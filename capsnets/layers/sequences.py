"""What a sample's sequences say when they are set side by side.

Index letters: b sample, f frame, s sequence, k class, d entry of a frame's description.
"""

import torch
from torch import Tensor, nn

from capsnets.layers.pooling import Layout

_HIDDEN = 64


class SequenceComparison(nn.Module):
    """Adds to a sample's logits. A weighted mean of frames cannot tell that one sequence differs from another."""

    def __init__(self, sequences: int, classes: int, dimensions: int) -> None:
        super().__init__()
        self.sequences = sequences
        width = sequences * (1 + classes * (1 + dimensions))
        self.linear = nn.Linear(width, classes, bias=False)
        self.hidden = nn.Sequential(nn.Linear(width, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, classes, bias=False))

    def forward(self, logits: Tensor, poses: Tensor | None, log_weights: Tensor, layout: Layout) -> Tensor:
        """From the frames' logits and class poses, and their log weights [b, f, k], to [b, k]."""
        described = logits[..., None] if poses is None else torch.cat([logits[..., None], poses], -1)
        members = layout.members(self.sequences)[..., None]  # [b, f, s, 1]
        within = log_weights[:, :, None].masked_fill(~members, -1e6).softmax(1) * members
        summaries = torch.einsum("bfsk,bfkd->bskd", within, described.to(within.dtype)[layout.places])
        sides = torch.cat([summaries.flatten(1), 1 - within.sum(1)[..., 0]], 1)
        return self.linear(sides) + self.hidden(sides)
