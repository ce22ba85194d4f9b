"""Batches of floats in [0, 1], cut straight from the uint8 cache: no workers and no collation."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from datamodules.load.augment import augment
from datamodules.load.batch import Inputs, SampleBatch, as_floats
from datamodules.load.covariates import Cells
from datamodules.options import Augmentation, DataOptions
from datamodules.samples import SampleIndex

Batch = tuple[Inputs, Tensor]
_FRAMES_IN_A_STEP = 128  # on average, unless the user chooses the batch size
_FEWEST_SAMPLES_IN_A_STEP = 4
_MOST_FRAMES_SEEN = 256  # of a sample in one step
_RESIDENT_SHARE = 0.25  # of a GPU's free memory
_AUGMENTED_AT_ONCE = 2**18  # values; for one batch of small images, the calls cost more than the arithmetic


@dataclass(frozen=True)
class Split:
    """Some of a set's samples, each by its first row. Iterating gives them in order, in batches for evaluation."""

    images: np.ndarray  # the whole set, often a memory map
    rows: np.ndarray
    labels: Tensor  # one for each of `rows`
    units: np.ndarray | None = None  # for the whole set: equal for the images of a patient, and for copies
    samples: SampleIndex | None = None  # where a sample is more than one picture
    covariates: Cells = field(default_factory=dict)  # for the whole set

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def batch_size(self) -> int:
        return max(1, round((64 if self.images.shape[-1] <= 64 else 16) / self.mean_frames))

    @cached_property
    def mean_frames(self) -> float:
        return float(self.samples.counts[self.rows].mean()) if self.samples and self.size else 1.0

    def pictures(self, positions: np.ndarray | slice) -> Tensor:
        """One for each sample."""
        return as_floats(np.asarray(self.images[self.rows[positions]]))

    def take(self, positions: np.ndarray | slice) -> Batch:
        if (samples := self.samples) is None:
            return self.pictures(positions), self.labels[positions]
        leads = self.rows[positions].tolist()
        ids = list(map(samples.frame_ids, leads))
        cells = samples.cells(self.covariates, leads)
        batch = SampleBatch(lambda own: as_floats(samples.pixels(own)), np.concatenate(ids), [*map(len, ids)], cells)
        return batch, self.labels[positions]

    def samples_in_a_step(self, batch_size: int) -> int:
        """Samples of many frames need more and smaller steps to learn which frame counts."""
        fitting = max(_FEWEST_SAMPLES_IN_A_STEP, round(_FRAMES_IN_A_STEP / self.mean_frames))
        return min(batch_size, fitting) if batch_size == DataOptions().batch_size else batch_size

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
        self.batch_size = max(1, min(split.samples_in_a_step(batch_size), split.size // processes))
        self.rank, self.processes = rank, processes
        self.served, self.resumed = 0, False
        self.resident: tuple[Tensor, Tensor] | None = None
        self._latest: deque[tuple[Tensor, int, np.ndarray]] = deque(maxlen=2)  # Lightning may fetch one batch ahead
        needed = split.size * split.images[0].nbytes
        if (
            device.type == "cuda"
            and not split.samples
            and needed < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        ):
            self.resident = torch.from_numpy(np.asarray(split.images[split.rows])).to(device), split.labels.to(device)

    def __len__(self) -> int:
        return self.split.size // (self.batch_size * self.processes)

    def rest_of_epoch(self, start: int) -> Iterator[Batch]:
        """The batches from step `start` of the whole run to the end of that step's epoch."""
        epoch, first = divmod(start, len(self))
        order = np.random.default_rng([self.seed, epoch]).permutation(self.split.size)
        order = order[: len(self) * self.processes * self.batch_size].reshape(len(self), self.processes, -1)
        if self.split.samples:
            yield from (self._samples(order[step, self.rank], epoch, step) for step in range(first, len(self)))
            return
        on_device = torch.from_numpy(order).to(self.device) if self.resident else None
        at_once = max(1, _AUGMENTED_AT_ONCE // (self.batch_size * self.split.images[0].size))
        for step in range(first - first % at_once, len(self), at_once):
            steps = slice(step, step + at_once)
            if self.resident and on_device is not None:
                images, labels = (tensor[on_device[steps, self.rank].flatten()] for tensor in self.resident)
                images = images / 255
            else:
                chosen = order[steps, self.rank].ravel()
                images, labels = self.split.pictures(chosen).to(self.device), self.split.labels[chosen].to(self.device)
            generators = [self._generator(epoch, own) for own in range(len(self))[steps]]
            images = augment(images, self.augmentation, generators)
            parts = images.split(self.batch_size), labels.split(self.batch_size), order[steps, self.rank]
            for own_images, own_labels, positions in list(zip(*parts, strict=True))[max(0, first - step) :]:
                self._latest.append((own_images, own_images._version, positions))
                yield own_images, own_labels

    def _samples(self, positions: np.ndarray, epoch: int, step: int) -> Batch:
        batch, labels = self.split.take(positions)
        assert isinstance(batch, SampleBatch)
        random = np.random.default_rng([self.seed, epoch, step, self.rank])
        batch = batch.keeping([np.sort(random.permutation(count)[:_MOST_FRAMES_SEEN]) for count in batch.counts])
        if self.augmentation != Augmentation():
            generator = torch.Generator().manual_seed(int(random.integers(2**63)))
            batch = batch.altered(partial(augment, settings=self.augmentation, generator=generator))
        return batch.to(self.device), labels.to(self.device)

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
