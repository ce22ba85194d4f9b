"""Shuffled, augmented batches for training."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from datamodules.load.augment import augment
from datamodules.load.batch import Batch
from datamodules.load.memory import can_stay_on
from datamodules.load.subset import Subset
from datamodules.options import Augmentation

_MOST_FRAMES_SEEN = 256  # of a sample in one step
_AUGMENTED_AT_ONCE = 2**18  # values; for one batch of small images, the calls cost more than the arithmetic


def step_size(train: Subset, processes: int) -> int:
    """Returns the samples in each process's batch."""
    return max(1, min(train.samples_in_a_step, train.size // processes))


class TrainingBatches:
    """Each batch depends only on the seed and its step, so a run can resume anywhere.

    An epoch leaves out the images that do not fill a batch: a tiny batch would upset batch normalisation.
    """

    def __init__(self, subset: Subset, seed: int, device: torch.device, rank: int = 0, processes: int = 1) -> None:
        self.subset, self.seed, self.device, self.rank, self.processes = subset, seed, device, rank, processes
        manifest = subset.manifest
        self.augmentation = manifest.options.augment or Augmentation()
        self.batch_size = step_size(subset, processes)
        self.served, self.resumed = 0, False
        self.are_plain_images = not (manifest.has_frames or manifest.covariate_titles)
        self.resident: Tensor | None = None
        needed = subset.size * manifest.pictures.images[0].nbytes
        if self.are_plain_images and can_stay_on(device, needed):
            self.resident = torch.from_numpy(np.asarray(manifest.pictures.images[subset.leads])).to(device)

    def __len__(self) -> int:
        return self.subset.size // (self.batch_size * self.processes)

    def rest_of_epoch(self, start: int) -> Iterator[Batch]:
        """Yields the batches from step `start` of the whole run to the end of that step's epoch."""
        epoch, first = divmod(start, len(self))
        order = np.random.default_rng([self.seed, epoch]).permutation(self.subset.size)
        order = order[: len(self) * self.processes * self.batch_size].reshape(len(self), self.processes, -1)[
            :, self.rank
        ]
        is_resident = self.resident is not None and not self.subset.manifest.offers_masks
        if self.are_plain_images and (self.augmentation != Augmentation() or is_resident):
            return self._augmented_together(order, epoch, first)
        return (self._batch(order[step], epoch, step) for step in range(first, len(self)))

    def _augmented_together(self, order: np.ndarray, epoch: int, first: int) -> Iterator[Batch]:
        on_device = torch.from_numpy(order).to(self.device)
        labels = self.subset.labels.to(self.device)[on_device]
        at_once = max(1, _AUGMENTED_AT_ONCE // (self.batch_size * self.subset.manifest.pictures.images[0].size))
        for start in range(first - first % at_once, len(self), at_once):
            steps = slice(start, start + at_once)
            if self.resident is None:
                images = self.subset.pictures(order[steps].ravel()).to(self.device)
            else:
                images = self.resident[on_device[steps].flatten()] / 255
            generators = [self._generator(epoch, step) for step in range(len(self))[steps]]
            images = augment(images, self.augmentation, generators)
            batches = zip(images.split(self.batch_size), labels[steps], self.subset.leads[order[steps]], strict=True)
            for *pair, ids in list(batches)[max(0, first - start) :]:
                yield replace(Batch.of(pair), ids=ids, is_original=self.augmentation == Augmentation())

    def _batch(self, positions: np.ndarray, epoch: int, step: int) -> Batch:
        batch = self.subset.take(positions)
        if not self.are_plain_images:
            random = np.random.default_rng([self.seed, epoch, step, self.rank])
            batch = batch.keeping([np.sort(random.permutation(count)[:_MOST_FRAMES_SEEN]) for count in batch.counts])
            if self.augmentation != Augmentation():
                generator = torch.Generator().manual_seed(int(random.integers(2**63)))
                batch = batch.altered(partial(augment, settings=self.augmentation, generator=generator))
        return batch.to(self.device)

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
