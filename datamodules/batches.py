"""Batches of floats in [0, 1], cut straight from the uint8 cache: no workers and no collation."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datamodules.augment import augment
from datamodules.options import Augmentation

Batch = tuple[Tensor, Tensor]
_RESIDENT_SHARE = 0.25  # of a GPU's free memory
_AUGMENTED_AT_ONCE = 2**18  # values; for one batch of small images, the calls cost more than the arithmetic


@dataclass(frozen=True)
class Split:
    """Some rows of a set's images. Iterating gives them in order, in batches for evaluation."""

    images: np.ndarray  # the whole set, often a memory map
    rows: np.ndarray
    labels: Tensor  # one for each of `rows`
    units: np.ndarray | None = None  # for the whole set: equal for the images of a patient, and for copies

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def batch_size(self) -> int:
        return 64 if self.images.shape[-1] <= 64 else 16

    def take(self, positions: np.ndarray | slice) -> Batch:
        pixels = torch.from_numpy(np.asarray(self.images[self.rows[positions]]))
        return pixels.to(torch.get_default_dtype(), copy=True).div_(255), self.labels[positions]

    def select(self, positions: np.ndarray) -> "Split":
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def sample(self, most: int | None) -> "Split":
        """The same random choice every time, since a set may be sorted by class."""
        if most is None or most >= self.size:
            return self
        return self.select(np.random.default_rng(0).permutation(self.size)[:most])

    def __len__(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, self.size, self.batch_size):
            yield self.take(slice(start, start + self.batch_size))


class TrainingBatches:
    """Shuffled, augmented batches. Each depends only on the seed and its step, so a run can resume anywhere.

    An epoch leaves out the images that do not fill a batch: a tiny batch would upset batch normalisation.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        augmentation: Augmentation,
        seed: int,
        device: torch.device,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        self.split, self.augmentation, self.seed, self.device = split, augmentation, seed, device
        self.batch_size = max(1, min(batch_size, split.size // processes))
        self.rank, self.processes = rank, processes
        self.served, self.resumed = 0, False
        self.resident: Batch | None = None
        self._latest: deque[tuple[Tensor, int, np.ndarray]] = deque(maxlen=2)  # Lightning may fetch one batch ahead
        needed = split.size * split.images[0].nbytes
        if device.type == "cuda" and needed < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            self.resident = torch.from_numpy(np.asarray(split.images[split.rows])).to(device), split.labels.to(device)

    def __len__(self) -> int:
        return self.split.size // (self.batch_size * self.processes)

    def rest_of_epoch(self, start: int) -> Iterator[Batch]:
        """The batches from step `start` of the whole run to the end of that step's epoch."""
        epoch, first = divmod(start, len(self))
        order = np.random.default_rng([self.seed, epoch]).permutation(self.split.size)
        order = order[: len(self) * self.processes * self.batch_size].reshape(len(self), self.processes, -1)
        on_device = torch.from_numpy(order).to(self.device) if self.resident else None
        at_once = max(1, _AUGMENTED_AT_ONCE // (self.batch_size * self.split.images[0].size))
        for step in range(first - first % at_once, len(self), at_once):
            steps = slice(step, step + at_once)
            if self.resident and on_device is not None:
                images, labels = (tensor[on_device[steps, self.rank].flatten()] for tensor in self.resident)
                images = images / 255
            else:
                images, labels = (tensor.to(self.device) for tensor in self.split.take(order[steps, self.rank].ravel()))
            generators = [self._generator(epoch, own) for own in range(len(self))[steps]]
            images = augment(images, self.augmentation, generators)
            parts = images.split(self.batch_size), labels.split(self.batch_size), order[steps, self.rank]
            for own_images, own_labels, positions in list(zip(*parts, strict=True))[max(0, first - step) :]:
                self._latest.append((own_images, own_images._version, positions))
                yield own_images, own_labels

    def positions_of(self, images: Tensor) -> np.ndarray | None:
        """Where a batch that was just served lies in the split. None if it was augmented, or altered since."""
        if self.augmentation != Augmentation():
            return None
        return next((at for own, version, at in self._latest if own is images and own._version == version), None)

    def _generator(self, epoch: int, step: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(hash((self.seed, epoch, step, self.rank)) % 2**63)

    def __iter__(self) -> Iterator[Batch]:
        start = self.served if self.resumed else math.ceil(self.served / len(self)) * len(self)
        self.resumed = False
        for served, batch in enumerate(self.rest_of_epoch(start), start + 1):
            self.served = served
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"served": self.served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.served, self.resumed = state["served"], True
