"""Some of a manifest's samples, in batches of floats cut straight from the uint8 cache: no workers and no collation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules.load.assembly import batch_of
from datamodules.load.batch import Batch, as_floats
from datamodules.load.memory import device_memory
from datamodules.manifest import Manifest
from datamodules.options import DEFAULT_BATCH_SIZE

_FRAMES_IN_A_STEP = 128  # on average
_FEWEST_SAMPLES_IN_A_STEP = 4
_BYTES_A_WIDENING = 2**31
_MOST_WIDENING = 16


@dataclass(frozen=True, eq=False)
class Subset:
    """Iterating gives the samples in order, in batches for evaluation."""

    manifest: Manifest
    leads: np.ndarray
    labels: Tensor  # one for each of `leads`
    widening: int = 1  # A batch has this many times the frames that suit a CPU.

    @classmethod
    def of(cls, manifest: Manifest, part: str | None) -> Self:
        """With no part, it has all samples of the classes in use."""
        leads = manifest.leads_in(part) if part else manifest.leads_in_use
        return cls.labelled(manifest, leads, manifest.numbered_labels)

    @classmethod
    def labelled(cls, manifest: Manifest, leads: np.ndarray, labels: np.ndarray) -> Self:
        """`labels` are of all the manifest's rows, as a model numbers them."""
        of_leads = torch.tensor(labels[leads])
        return cls(manifest, leads, of_leads.float() if of_leads.is_floating_point() else of_leads.long())

    @property
    def size(self) -> int:
        return len(self.leads)

    @cached_property
    def mean_frames(self) -> float:
        return float(self.manifest.frame_counts[self.leads].mean()) if self.size else 1.0

    @property
    def batch_size(self) -> int:
        frames = 64 if self.manifest.pictures.images.shape[-1] <= 64 else 16
        return max(1, round(self.widening * frames / self.mean_frames))

    def for_device(self, device: torch.device) -> Self:
        """A GPU pays for each operator that it launches, so it gets batches as large as its memory suggests."""
        return replace(self, widening=min(_MOST_WIDENING, max(1, device_memory(device).total // _BYTES_A_WIDENING)))

    @property
    def samples_in_a_step(self) -> int:
        """Unless the user chooses, samples of many frames get more and smaller steps, to learn which frame counts."""
        fitting = max(_FEWEST_SAMPLES_IN_A_STEP, round(_FRAMES_IN_A_STEP / self.mean_frames))
        return self.manifest.options.batch_size or min(DEFAULT_BATCH_SIZE, fitting)

    @property
    def units(self) -> np.ndarray:
        return self.manifest.units[self.leads]

    def pictures(self, positions: np.ndarray | slice) -> Tensor:
        """Returns one picture for each sample."""
        return as_floats(np.asarray(self.manifest.pictures.images[self.leads[positions]]))

    def take(self, positions: np.ndarray | slice) -> Batch:
        return batch_of(self.manifest, self.leads[positions], self.labels[positions])

    def select(self, positions: np.ndarray) -> Self:
        return replace(self, leads=self.leads[positions], labels=self.labels[positions])

    def sample(self, most: int | None) -> Self:
        """Makes the same random choice every time, since a set may be sorted by class."""
        if most is None or most >= self.size:
            return self
        return self.select(np.random.default_rng(0).permutation(self.size)[:most])

    def __len__(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, self.size, self.batch_size):
            yield self.take(slice(start, start + self.batch_size))
