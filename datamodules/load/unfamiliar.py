"""The unfamiliar images that `ood=` names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from datamodules.discover.contents import list_samples
from datamodules.load.batches import Split
from datamodules.load.module import ImageDataModule
from datamodules.samples import SampleIndex, with_samples
from datamodules.sets import list_sets
from datamodules.source import source_from_files

_NOISE_IMAGES = 1000


def _unlabelled(images: np.ndarray) -> Split:
    return Split(images, np.arange(len(images)), torch.zeros(len(images), dtype=torch.long))


def _excluded(name: str, data: ImageDataModule) -> Split:
    split = data.splits["excluded"]
    if not split.size:
        raise ValueError("ood=[excluded] needs a model trained with data.exclude_classes=[NAME].")
    wanted = name == "excluded" or data.source.labels[split.rows] == data.source.classes.index(name)
    return split.select(np.flatnonzero(np.broadcast_to(wanted, split.size)))


def _load(name: str, data: ImageDataModule, test_images: int) -> tuple[str, Split]:
    own = data.options
    if name == "noise":
        shape = min(_NOISE_IMAGES, test_images), data.channels, own.side, own.side
        return name, _unlabelled(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    if name == "excluded" or name in own.exclude_classes:
        return name, _excluded(name, data)
    options = own.for_other_images(root=None if own.name == "folder" else own.root, channels=data.channels)
    if name in list_sets() and name != "folder":
        named = replace(options, name=name, bit_depth=None, guessed_depth=None, near_copies=own.near_copies and None)
        return name, ImageDataModule(named).splits["test"]
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir() or not (paths := list_samples(folder)):
        known = ", ".join(known for known in list_sets() if known != "folder")
        raise ValueError(f"ood names {name!r}, which is not a folder of images, nor one of {known}, noise, excluded.")
    options = replace(options, name="ood", root=folder)
    source = with_samples(source_from_files(options, paths, [""] * len(paths), [""]), options)
    return folder.name, replace(_unlabelled(source.images), samples=SampleIndex(source) if source.frames else None)


def load_unfamiliar(
    names: Sequence[str], data: ImageDataModule, test_images: int, most: int | None
) -> dict[str, Split]:
    """Read as `data` is. Noise gets as many images as the test has."""
    sets: dict[str, Split] = {}
    for name in dict.fromkeys(names):
        title, split = _load(name, data, test_images)
        title = f"{title}_{len(sets) + 1}" if title in sets or title == "test" else title
        sets[title] = split.sample(most)
    return sets
