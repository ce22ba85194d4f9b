"""A model that learns to tell which kind of lesion was planted in a scan."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from capsnets.explain.lesions import KINDS, Lesions
from capsnets.models import Classifier
from capsnets.training.display import ProgressDisplay
from capsnets.training.module import ClassifierModule
from capsnets.training.progress import BestWeights
from capsnets.training.recipe import Recipe
from capsnets.training.trainer import run_trainer
from datamodules.load.module import ImageDataModule
from datamodules.options import DEFAULT_BATCH_SIZE

_VALIDATION_SCANS = 32
_BOOSTED_SHARE = 0.3  # of the steps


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
    def __init__(self, data: ImageDataModule, lesions: Lesions, steps: int) -> None:
        super().__init__()
        self.batches = _PlantedBatches(data, lesions, steps)
        self.val = lesions.plant_each_kind(data.subset("val").sample(_VALIDATION_SCANS).pictures(slice(None)))

    def train_dataloader(self) -> _PlantedBatches:
        return self.batches

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(self.val.images, self.val.kinds), batch_size=32)


def teach_lesions(
    model: Classifier, data: ImageDataModule, lesions: Lesions, recipe: Recipe, steps: int, accelerator: str
) -> None:
    """Leaves the model with its last weights, in evaluation mode."""
    module = ClassifierModule(
        model, recipe, steps * (data.options.batch_size or DEFAULT_BATCH_SIZE), torch.ones(len(KINDS)), seed=data.seed
    )
    tracked = BestWeights("last")
    planted = _PlantedData(data, lesions, steps)
    trainer = run_trainer(module, planted, tracked, [ProgressDisplay(tracked)], 1, accelerator=accelerator)
    model.to(trainer.strategy.root_device).eval()
