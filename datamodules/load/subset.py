"""Some of a manifest's samples, in batches of floats cut straight from the uint8 cache: no workers and no collation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules.load.batch import Batch, as_floats
from datamodules.manifest import Manifest
from datamodules.options import DEFAULT_BATCH_SIZE

_FRAMES_IN_A_STEP = 128  # on average
_FEWEST_SAMPLES_IN_A_STEP = 4


@dataclass(frozen=True, eq=False)
class Subset:
    """Iterating gives the samples in order, in batches for evaluation."""

    manifest: Manifest
    leads: np.ndarray
    labels: Tensor  # one for each of `leads`

    @classmethod
    def of(cls, manifest: Manifest, part: str | None) -> Self:
        """With no part, it has all samples of the classes in use."""
        leads = manifest.leads_in(part) if part else manifest.leads[manifest.is_in_use[manifest.leads]]
        return cls(manifest, leads, torch.tensor(manifest.numbered_labels[leads]).long())

    @property
    def size(self) -> int:
        return len(self.leads)

    @cached_property
    def mean_frames(self) -> float:
        return float(self.manifest.frame_counts[self.leads].mean()) if self.size else 1.0

    @property
    def batch_size(self) -> int:
        return max(1, round((64 if self.manifest.pictures.images.shape[-1] <= 64 else 16) / self.mean_frames))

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
        manifest, pictures, leads = self.manifest, self.manifest.pictures, self.leads[positions]
        ids, counts = leads, [1] * len(leads)
        if manifest.has_frames:
            frames = [pictures.frame_ids(manifest.members[lead]) for lead in leads.tolist()]
            ids, counts = np.concatenate(frames), list(map(len, frames))
        covariates = manifest.covariates(leads.tolist())
        return Batch(lambda wanted: as_floats(pictures.pixels(wanted)), ids, counts, covariates, self.labels[positions])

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
