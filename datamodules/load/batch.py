"""A batch of samples. A single image is a sample of one frame. Frames are read only when they are needed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from datamodules.manifest import Cells

_VALUES_AT_ONCE = 2**22
_MOST_AT_ONCE = 512


def as_floats(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).to(torch.get_default_dtype(), copy=True).div_(255)


@dataclass(eq=False)
class Batch:
    """It unpacks as (pixels, labels), like the batch of any other loader."""

    read: Callable[[np.ndarray], Tensor]  # from ids to floats [frames, channels, size, size] in [0, 1]
    ids: np.ndarray  # of the frames of all samples, in turn
    counts: Sequence[int]  # of each sample's frames
    covariates: Cells = field(default_factory=dict)  # as they are written
    labels: Tensor = field(default_factory=lambda: torch.zeros(0))
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    is_original: bool = True  # Then the ids stand for a manifest's own frames, and can key their features.
    held: Tensor | None = None  # all frames, once they have been read
    sequences: np.ndarray | None = None  # each frame's place in `Manifest.sequences`, where there are several
    positions: np.ndarray | None = None  # of each frame along its stack, from 0 to 1; None for pictures
    read_masks: Callable[[np.ndarray], Tensor] | None = None  # from ids to `masks`

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """Takes a batch from any loader: ours, a tensor of images, or (images, labels)."""
        if isinstance(batch, Batch):
            return batch
        images, *labels = [batch] if isinstance(batch, Tensor) else batch
        whole = cls(images.__getitem__, np.arange(len(images)), [1] * len(images), {}, *labels[:1])
        return replace(whole, device=images.device, is_original=False, held=images)

    @classmethod
    def of_frames(cls, frames: Sequence[np.ndarray], covariates: Cells, **of_frames: Any) -> Self:
        """Takes each sample's uint8 [frames, channels, size, size], and any `sequences` and `positions`."""
        pixels = np.concatenate(frames) if len(frames) > 1 else frames[0]
        ids, counts = np.arange(len(pixels)), list(map(len, frames))
        return cls(lambda wanted: as_floats(pixels[wanted]), ids, counts, covariates, is_original=False, **of_frames)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.pixels, self.labels))

    def __getitem__(self, index: int) -> Tensor:
        return self.labels if index in (1, -1) else (self.pixels, self.labels)[index]

    @property
    def size(self) -> int:
        return len(self.counts)

    @property
    def has_single_frames(self) -> bool:
        return len(self.ids) == self.size

    @property
    def pixels(self) -> Tensor:
        """Whoever is handed them may change them in place, so the ids no longer vouch for them."""
        if self.held is None:
            self.held = self.read(self.ids).to(self.device)
        self.is_original = False
        return self.held

    @property
    def masks(self) -> Tensor | None:
        """These are floats [frames, size, size], 1 inside any label. A frame with no mask to learn from is NaN."""
        return None if self.read_masks is None else self.read_masks(self.ids).to(self.device)

    def to(self, device: Any, **_: Any) -> Self:
        held = None if self.held is None else self.held.to(device)
        return replace(self, labels=self.labels.to(device), device=torch.device(device), held=held)

    def _with_frames(self, places: np.ndarray | list[int], **changes: Any) -> Self:
        for name in "ids", "held", "sequences", "positions":
            if (values := getattr(self, name)) is not None:
                changes[name] = values[places]
        return replace(self, **changes)

    def frames(self, places: np.ndarray | list[int]) -> Self:
        """Returns these frames, each as a sample of its own."""
        return self._with_frames(places, counts=[1] * len(places), covariates={})

    def keeping(self, places: Sequence[np.ndarray]) -> Self:
        """Returns the same samples with only the frames at these places in each."""
        starts = np.cumsum(self.counts) - self.counts
        kept = np.concatenate([start + within for start, within in zip(starts, places, strict=True)])
        return self._with_frames(kept, counts=list(map(len, places)))

    def chunks(self, values_in_a_frame: int) -> Iterator[Self]:
        """Yields the frames, as many at a time as fit in memory."""
        if self.has_single_frames:
            return iter([self])
        at_once = min(_MOST_AT_ONCE, max(1, _VALUES_AT_ONCE // values_in_a_frame))
        return map(self.frames, np.array_split(np.arange(len(self.ids)), -(-len(self.ids) // at_once)))

    def altered(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The masks are dropped, since the change may move what they mark."""
        held = None if self.held is None else change(self.held)
        return replace(self, read=lambda ids: change(self.read(ids)), is_original=False, held=held, read_masks=None)
