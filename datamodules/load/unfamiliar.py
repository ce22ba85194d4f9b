"""The unfamiliar images that `ood=` names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from datamodules.discover.contents import list_samples, survey
from datamodules.discover.decoding import decode_files
from datamodules.discover.listing import FileRow
from datamodules.discover.samples import with_samples
from datamodules.labels import Labels
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.pipeline import build_split_manifest
from datamodules.read.pictures import Pictures
from datamodules.sets import list_sets

_NOISE_IMAGES = 1000


def _whole(manifest: Manifest) -> Subset:
    return Subset(manifest, manifest.leads, torch.zeros(len(manifest.leads), dtype=torch.long))


def _excluded(name: str, known: Manifest) -> Subset:
    if not (subset := Subset.of(known, "excluded")).size:
        raise ValueError("ood=[excluded] needs a model trained with data.exclude_classes=[NAME].")
    labels = np.array(known.labels.take(subset.leads).texts())
    return subset if name == "excluded" else subset.select(np.flatnonzero(labels == name))


def _load(name: str, known: Manifest, test_images: int) -> tuple[str, Subset]:
    options = known.options
    if name == "noise":
        count = min(_NOISE_IMAGES, test_images)
        noise = np.random.default_rng(0).integers(
            256, size=(count, known.channels, options.side, options.side), dtype=np.uint8
        )
        return name, _whole(
            Manifest(options=options, pictures=Pictures.unidentified(noise, count), labels=Labels.blank(count))
        )
    if name == "excluded" or name in options.exclude_classes:
        return name, _excluded(name, known)
    alike = options.for_other_images(root=None if options.name == "folder" else options.root, channels=known.channels)
    if name in list_sets() and name != "folder":
        named = replace(alike, name=name, bit_depth=None, guessed_depth=None, near_copies=options.near_copies and None)
        named = replace(named, resize="pad" if known.reader.resize == "pad" else "stretch", detail=known.reader.detail)
        return name, Subset.of(build_split_manifest(named), "test")
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir() or not (paths := list_samples(survey(folder))):
        sets = ", ".join(other for other in list_sets() if other != "folder")
        raise ValueError(f"ood names {name!r}, which is not a folder of images, nor one of {sets}, noise, excluded.")
    manifest = decode_files(list(map(FileRow, paths)), replace(alike, name="ood", root=folder), known.reader)
    return folder.name, _whole(with_samples(manifest))


def load_unfamiliar(names: Sequence[str], known: Manifest, test_images: int, most: int | None) -> dict[str, Subset]:
    """They are read as the `known` images were. Noise gets as many images as the test has."""
    sets: dict[str, Subset] = {}
    for name in dict.fromkeys(names):
        title, subset = _load(name, known, test_images)
        title = f"{title}_{len(sets) + 1}" if title in sets or title == "test" else title
        sets[title] = subset.sample(most)
    return sets
