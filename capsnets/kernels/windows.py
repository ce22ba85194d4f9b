"""Which children each parent sees, and which parents compete for each child."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Windows(NamedTuple):
    """Windows over a grid of capsules. Children are numbered by row, column and type, in the grid and in a window."""

    height: int
    width: int
    types: int
    kernel: tuple[int, int]
    stride: int
    overlapping: bool  # whether the parents of different windows compete for a child that they share

    @property
    def grid(self) -> tuple[int, int]:
        return (self.height - self.kernel[0]) // self.stride + 1, (self.width - self.kernel[1]) // self.stride + 1

    @property
    def places(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def seen(self) -> int:
        """The children of a window."""
        return self.kernel[0] * self.kernel[1] * self.types

    def tiled(self, weight: Tensor) -> Tensor:
        """A matrix for each child of a window, from fewer that they take in turn."""
        return weight if weight.shape[-4] == self.seen else weight.tile(self.seen // weight.shape[-4], 1, 1, 1)

    def children(self, device: torch.device | None = None) -> Tensor:
        """[windows, children of a window]: each one's number in the grid."""

        def positions(rows: int, columns: int) -> Tensor:
            starts = torch.arange(rows, device=device)[:, None] * self.width
            return (starts + torch.arange(columns, device=device)).flatten()

        position = self.stride * positions(*self.grid)[:, None] + positions(*self.kernel)
        return (position[..., None] * self.types + torch.arange(self.types, device=device)).flatten(1)

    def rivals(self, device: torch.device | None = None) -> Tensor:
        """[windows, children of a window, rivals]: the flat (window, child) slots that compete for the same child.

        Missing rivals are marked by the number of slots.
        """
        children = self.children(device)
        slots = torch.arange(children.numel(), device=device).view_as(children)
        if not self.overlapping:
            return slots[..., None]
        area = self.kernel[0] * self.kernel[1]
        offset = torch.arange(children.shape[1], device=device) // self.types
        seen_at = torch.full((self.height * self.width * self.types * area,), children.numel(), device=device)
        seen_at = seen_at.scatter(0, (children * area + offset).flatten(), slots.flatten())
        return seen_at.view(-1, area)[children]

    def normalise(self, logits: Tensor) -> Tensor:
        """Log responsibilities from logits, both [batch * windows, children, parents]."""
        if not self.overlapping or self.places == 1:
            return logits.log_softmax(-1)
        rivals = self.rivals(logits.device)
        slots = rivals.shape[0] * rivals.shape[1]
        # Subtracting the largest logit first keeps the sum exact when logits are huge.
        top = logits.detach().amax(-1, keepdim=True)

        def among_rivals(values: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(values.reshape(-1, slots), (0, 1), value=-torch.inf)
            return padded[:, rivals].flatten(0, 1)

        shifted = logits - among_rivals(top).amax(-1, keepdim=True)
        return shifted - among_rivals(shifted.logsumexp(-1)).logsumexp(-1, keepdim=True)


def cast_votes(poses: Tensor, weight: Tensor, shift: Tensor | None, windows: Windows) -> Tensor:
    """All votes in memory, [batch * windows, children, parents, 16], from poses [batch, children of the grid, 16].

    `weight` may have draws as its first axis, which the images take in turn.
    """
    seen = poses[:, windows.children(poses.device)].unflatten(-1, (4, 4))
    if weight.ndim == 5:
        by_draw = seen.unflatten(0, (-1, len(weight)))
        votes = torch.einsum("bswnim,snkmj->bswnkij", by_draw, windows.tiled(weight)).flatten(0, 2)
    else:
        votes = torch.einsum("bnim,nkmj->bnkij", seen.flatten(0, 1), windows.tiled(weight))
    if shift is not None:
        votes = votes + nn.functional.pad(shift[:, None, :, None], (3, 0))
    return votes.flatten(-2)
