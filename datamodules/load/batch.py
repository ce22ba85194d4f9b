"""A batch of samples that have several frames or covariates. Frames are read only when they are needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**22
_MOST_AT_ONCE = 512


def as_floats(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).to(torch.get_default_dtype(), copy=True).div_(255)


@dataclass(frozen=True)
class SampleBatch:
    read: Callable[[np.ndarray], Tensor]  # from ids to floats [frames, channels, size, size] in [0, 1]
    ids: np.ndarray  # of the frames of all samples, in turn
    counts: Sequence[int]  # of each sample's frames
    cells: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the covariates, as they are written
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    is_altered: bool = False  # whether the frames differ from those that the ids stand for

    @classmethod
    def of(cls, frames: Sequence[np.ndarray], cells: Mapping[str, Sequence[str]]) -> "SampleBatch":
        """From each sample's uint8 [frames, channels, size, size]."""
        pixels = np.concatenate(frames) if len(frames) > 1 else frames[0]
        counts = list(map(len, frames))
        return cls(lambda ids: as_floats(pixels[ids]), np.arange(len(pixels)), counts, cells, is_altered=True)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    def to(self, device: Any, **_: Any) -> "SampleBatch":
        return replace(self, device=torch.device(device))

    def frames(self, ids: np.ndarray) -> Tensor:
        return self.read(ids).to(self.device)

    def chunks(self, values_in_a_frame: int) -> Iterator[np.ndarray]:
        """The ids, as many at a time as fit in memory."""
        at_once = min(_MOST_AT_ONCE, max(1, _VALUES_AT_ONCE // values_in_a_frame))
        return iter(np.array_split(self.ids, -(-len(self.ids) // at_once)))

    def altered(self, change: Callable[[Tensor], Tensor]) -> "SampleBatch":
        return replace(self, read=lambda ids: change(self.read(ids)), is_altered=True)

    def keeping(self, places: Sequence[np.ndarray]) -> "SampleBatch":
        """With only the frames at these places in each sample."""
        kept = np.concatenate([start + own for start, own in zip(self.starts, places, strict=True)])
        return replace(self, ids=self.ids[kept], counts=list(map(len, places)))


Inputs = Tensor | SampleBatch  # a tensor holds samples of one frame


def altered(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return change(inputs) if isinstance(inputs, Tensor) else inputs.altered(change)
