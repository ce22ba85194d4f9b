"""A model that learns to tell which kind of lesion was planted in a scan."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from capsnets.explain.lesions import KINDS, Lesions
from capsnets.explain.remembering import remembered_features
from capsnets.models import Classifier
from capsnets.models.with_parts import WithParts, network_alone
from capsnets.training.display import ProgressDisplay
from capsnets.training.features import frozen_backbone
from capsnets.training.module import ClassifierModule
from capsnets.training.parts import fit_parts
from capsnets.training.progress import BestWeights
from capsnets.training.recipe import Recipe
from capsnets.training.trainer import run_trainer
from datamodules.load.batch import Batch
from datamodules.load.module import ImageDataModule
from datamodules.load.subset import Subset
from datamodules.options import DEFAULT_BATCH_SIZE

_VALIDATION_SCANS = 32
_BOOSTED_SHARE = 0.3  # of the steps
_FIXED_SCANS = 640
_MOST_BYTES = 2**30  # of their features


class _PlantedBatches:
    """One epoch of `steps` training batches. The kinds and places are new in each, so no scan can be learned."""

    def __init__(self, data: ImageDataModule, lesions: Lesions, steps: int) -> None:
        self.data = data
        self.lesions = lesions
        self.steps = steps

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator().manual_seed(self.data.seed)
        train = self.data.subset("train")
        for step in range(self.steps):
            positions, kinds = (
                torch.randint(count, (self.data.options.batch_size or DEFAULT_BATCH_SIZE,), generator=generator)
                for count in (train.size, len(KINDS))
            )
            # They start stronger, or the model would take long to notice something so small.
            boost = max(1, 2 - step / (_BOOSTED_SHARE * self.steps))
            lesions = replace(self.lesions, contrast=boost * self.lesions.contrast)
            yield lesions.plant(train.pictures(positions.numpy()), kinds, generator).images, kinds


class _PlantedData(LightningDataModule):
    def __init__(self, data: ImageDataModule, lesions: Lesions, batches: Iterable[Any]) -> None:
        super().__init__()
        self.batches = batches
        self.val = lesions.plant_each_kind(data.subset("val").sample(_VALIDATION_SCANS).pictures(slice(None)))

    def train_dataloader(self) -> Iterable[Any]:
        return self.batches

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(self.val.images, self.val.kinds), batch_size=32)


@dataclass(frozen=True, eq=False)
class _PlantedScans(Subset):
    """Each lead is a place among these pictures, which are samples of one frame."""

    images: Tensor = field(kw_only=True)
    patients: np.ndarray = field(kw_only=True)
    mean_frames = 1.0

    @property
    def units(self) -> np.ndarray:
        return self.patients[self.leads]

    def take(self, positions: np.ndarray | slice) -> Batch:
        ids = self.leads[positions]
        return Batch(self.images.__getitem__, ids, [1] * len(ids), labels=self.labels[positions])


def _planted_once(train: Subset, lesions: Lesions, count: int, seed: int) -> _PlantedScans:
    generator = torch.Generator().manual_seed(seed + 1)
    positions = np.resize(np.random.default_rng(seed).permutation(train.size), count)
    kinds = torch.randperm(count, generator=generator) % len(KINDS)
    images = lesions.plant(train.pictures(positions), kinds, generator).images
    return _PlantedScans(train.manifest, np.arange(count), kinds, images=images, patients=train.units[positions])


def teach_lesions(
    model: Classifier, data: ImageDataModule, lesions: Lesions, recipe: Recipe, steps: int, accelerator: str
) -> None:
    """Leaves the model with its last weights, in evaluation mode.

    As in an ordinary fit, a frozen backbone sees a fixed set once, and a head of parts is fitted beside the network.
    """
    batch_size = data.options.batch_size or DEFAULT_BATCH_SIZE
    count = min(steps * batch_size, _FIXED_SCANS)
    fixed = cache(lambda: _planted_once(data.subset("train"), lesions, count, data.seed))  # Most models need none.
    is_frozen = model.has_grid and frozen_backbone(model) and not recipe.finetuned_share(model, steps * batch_size)
    batches: Iterable[Any] = _PlantedBatches(data, lesions, steps)
    if is_frozen:
        scans = TensorDataset(fixed().images, fixed().labels)
        sampler = RandomSampler(
            scans, num_samples=steps * batch_size, generator=torch.Generator().manual_seed(data.seed)
        )
        batches = DataLoader(scans, batch_size, sampler=sampler)
    module = ClassifierModule(model, recipe, steps * batch_size, torch.ones(len(KINDS)), seed=data.seed)
    tracked, planted = BestWeights("last"), _PlantedData(data, lesions, batches)
    with remembered_features([model] if is_frozen else [], _MOST_BYTES):
        with network_alone(model):
            trainer = run_trainer(module, planted, tracked, [ProgressDisplay(tracked)], 1, accelerator=accelerator)
        model.to(device := trainer.strategy.root_device).eval()
        if isinstance(model, WithParts) and model.parts:
            fit_parts(model, fixed(), lambda frames, _: model.encode(frames.pixels.to(device)), 0, None, data.seed)
