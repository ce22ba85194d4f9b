"""Any input as a LightningDataModule."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningDataModule

from datamodules.discover.inputs import is_pair, labelled_input
from datamodules.earlier.splits import split_as_stored
from datamodules.load.batches import TrainingBatches
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.pipeline import build_manifest
from datamodules.read.frames import is_small_cube

_NOT_OF_THE_MANIFEST = {"augment", "batch_size", "class_weighting"}


class ImageDataModule(LightningDataModule):
    """Labelled images of any kind, grouped, split and batched. They are read when they are first needed.

    Args:
        options: Which data set to use, and how to read and split it.
        seed: Orders and augments the batches. The split depends only on the images and `options.split_seed`.
        data: Your own images, in place of a named data set: a folder, a table, a DataFrame with a column of paths,
            a pair (images, labels), or a torch Dataset of (image, label).
        val: Validation images for a pair or a Dataset. By default they are held out of `data`.
        groups: The column of patients in a table. For a pair or a Dataset, each image's patient; of `val` if given.
        classes: For a pair or a Dataset whose labels are numbers, the names that these stand for.
    """

    def __init__(
        self,
        options: DataOptions | None = None,
        seed: int = 0,
        *,
        data: Any = None,
        val: Any = None,
        groups: Any = None,
        classes: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(options, DataOptions | None):
            raise ValueError("The first argument is a DataOptions. Pass images as in ImageDataModule(data='scans').")
        self.options, self.arrays = labelled_input(options or DataOptions(), data, val, groups, classes)
        self.seed = seed
        self.holds_small_volumes = is_pair(data) and is_small_cube(np.shape(data[0][0]))  # Files say so themselves.
        self._given_split: tuple[Any, np.ndarray | None] | None = None
        self._read: Manifest | None = None
        self._split: Manifest | None = None

    @classmethod
    def of(cls, manifest: Manifest, seed: int = 0) -> Self:
        data = cls(manifest.options, seed)
        data._read, data._split = manifest, None if manifest.parts is None else manifest
        if manifest.parts is not None:  # Read at another size, the images keep this split.
            data._given_split = manifest.split_names, manifest.reasons
        return data

    def read(self) -> Manifest:
        """Finds and decodes the images, once. No split is made, so any number of images and classes will do."""
        if self._read is None:
            self._read = build_manifest(self.options, self.arrays)
        return self._read

    def split(self) -> Manifest:
        """Splits the images, once."""
        if self._split is None:
            manifest = self.read()
            self._split = split_as_stored(
                manifest.with_given_split(*self._given_split) if self._given_split else manifest
            )
        return self._split

    def subset(self, part: str) -> Subset:
        """Returns `train`, `val`, `calibration` or `test`, or the test images of any excluded class as `excluded`."""
        return Subset.of(self.split(), part)

    def with_options(self, **changes: Any) -> Self:
        """Returns a copy with other options. It reads the images again only if it must."""
        other = copy.copy(self)
        other.options = options = replace(self.options, **changes)
        changed = {name for name in changes if getattr(options, name) != getattr(self.options, name)}
        if options.side == self.options.side:
            changed.discard("image_size")
        if self._read is not None and options.channels == self._read.channels:
            changed.discard("channels")
        other._read, other._split = (
            replace(manifest, options=options) if manifest is not None and changed <= _NOT_OF_THE_MANIFEST else None
            for manifest in (self._read, self._split)
        )
        return other

    def with_split(self, names: Sequence[str] | np.ndarray, reasons: np.ndarray | None = None) -> Self:
        """Returns a copy in which each image is in the split of this name, as if a run's splits.csv were given."""
        self.read()
        other = copy.copy(self)
        other._given_split, other._split = (names, reasons), None
        return other

    @property
    def classes(self) -> list[str]:
        """These are the names of the classes, or of the findings."""
        return (self.read() if self._given_split is None else self.split()).classes

    @property
    def channels(self) -> int:
        return self.read().channels

    def describe(self) -> str:
        return self.split().describe()

    def train_dataloader(self) -> TrainingBatches:
        if (trainer := self.trainer) is None:
            return TrainingBatches(self.subset("train"), self.seed, torch.device("cpu"))
        device = trainer.strategy.root_device
        return TrainingBatches(self.subset("train"), self.seed, device, trainer.global_rank, trainer.world_size)

    def val_dataloader(self) -> Subset:
        """Every process sees all of it: sharing it out would pad it with repeats."""
        return self._for_trainer(self.subset("val"))

    def test_dataloader(self) -> Subset:
        return self._for_trainer(self.subset("test"))

    def _for_trainer(self, subset: Subset) -> Subset:
        return subset if self.trainer is None else subset.for_device(self.trainer.strategy.root_device)
