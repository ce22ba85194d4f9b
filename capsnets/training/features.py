"""A frozen backbone's features on disk, shared by every fit and process that meets the same weights and pixels."""

import hashlib
import logging
import random
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from capsnets.devices import full_precision, without_tf32
from capsnets.layers.backbone import Backbone
from capsnets.models import Classifier
from capsnets.samples import chunks_of
from datamodules.load.batch import Batch
from datamodules.load.memory import can_stay_on
from datamodules.load.subset import Subset
from datamodules.options import DataOptions
from datamodules.progress import progress
from datamodules.read.cache import cache_folder

log = logging.getLogger(__name__)

Read = Callable[[list[int]], Tensor]  # the images at these places of a batch
_FORMAT = 1  # raise it when the same weights and layout give other features
_MOST_BYTES_IN_MEMORY = 2**30
_LEAST_FREE_BYTES = 2**31  # of the disk, which the run's own files need more


def fingerprint(backbone: Backbone) -> str:
    """Equal for backbones that give the same features."""
    digest = hashlib.sha1(repr((_FORMAT, backbone.layout)).encode(), usedforsecurity=False)
    for tensor in backbone.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:20]


def _levels(images: Tensor) -> Tensor:
    return (255 * images).add_(0.5).to(torch.uint8)


def _digests(levels: Tensor) -> list[str]:
    """Of the grey levels, since a GPU rounds their division by 255 otherwise than a CPU."""
    return [hashlib.sha1(image.data, usedforsecurity=False).hexdigest() for image in levels.contiguous().cpu().numpy()]


def _keys(images: Tensor) -> list[str] | None:
    """None for images that were altered after they were read."""
    keys = []
    for image in images.split(1):  # one at a time stays in the processor's cache
        levels = _levels(image)
        if not (255 * image).sub_(levels).abs_().amax() < 0.01:
            return None
        keys += _digests(levels)
    return keys


@lru_cache(maxsize=1)
def _memory_of(folder: Path) -> dict[str, Tensor]:
    """The fits of a study or a search follow each other, and need not read the same files again."""
    return {}


class FeatureCache:
    """Within `with`, the backbone looks its features up here. An image is found by its pixels.

    Each image has a file that appears whole or not at all, so parallel jobs need no lock.
    """

    def __init__(self, backbone: Backbone, options: DataOptions) -> None:
        self.backbone = backbone
        self.folder = cache_folder(options) / "features" / f"{fingerprint(backbone)}-{backbone.mean.device.type}"
        self._in_memory = _memory_of(self.folder)
        self._keys_by_id: dict[int, str] = {}
        self._stays_on_device: bool | None = None
        self._on_device: dict[str, Tensor] = {}
        self._can_write = True

    def __enter__(self) -> None:
        self.backbone.lookup = self

    def __exit__(self, *_: object) -> None:
        self.backbone.lookup = None

    def __deepcopy__(self, _: object) -> None:
        """A copy of the backbone may be given other weights, so it gets no cache."""

    def __call__(self, images: Tensor) -> Tensor:
        keys = _keys(images) if len(images) and images.dtype == torch.float32 else None
        if keys is None:
            return self.backbone.compute(images)
        return self._stacked(images.__getitem__, keys).to(images.device).float().permute(0, 3, 1, 2)

    def of_filled(self, model: Classifier, batch: Batch) -> Tensor:
        """Returns the features of frames that `fill` has seen, by their ids and in their stored precision.

        Reading the pixels, or widening all the cells, would take longer than a step of the head.
        """
        keys = [self._keys_by_id[frame] for frame in batch.ids.tolist()]
        if all(key in self._on_device for key in keys):
            return torch.stack([self._on_device[key] for key in keys]).permute(0, 3, 1, 2)
        device = self.backbone.mean.device
        features = self._stacked(lambda places: model.mask(batch.frames(places).pixels), keys).to(device)
        if self._fits_on_device(features[0].nbytes):
            # Each is a copy, since a view would keep its whole batch alive.
            new = ((key, frame) for key, frame in zip(keys, features, strict=True) if key not in self._on_device)
            self._on_device |= {key: frame.clone() for key, frame in new}
        return features.permute(0, 3, 1, 2)

    def _fits_on_device(self, bytes_a_frame: int) -> bool:
        """It is decided once, since asking the device for its free memory makes the host wait."""
        if self._stays_on_device is None:
            self._stays_on_device = can_stay_on(self.backbone.mean.device, len(self._keys_by_id) * bytes_a_frame)
        return self._stays_on_device

    def _compute(self, read: Read, places: dict[str, int]) -> dict[str, Tensor]:
        images = read(list(places.values()))
        with full_precision(images.device), without_tf32():  # Predictions use these features too.
            computed = self.backbone.compute(images)
        stored = computed.permute(0, 2, 3, 1).contiguous().to("cpu", torch.half if self.backbone.has_grid else None)
        for key, features in zip(places, stored, strict=True):
            self._write(key, self._remember(key, features))
        return dict(zip(places, stored, strict=True))

    @torch.autocast("cpu", enabled=False)
    def _stacked(self, read: Read, keys: list[str]) -> Tensor:
        found = {key: features for key in keys if (features := self._read(key)) is not None}
        if missing := {key: place for place, key in enumerate(keys) if key not in found}:
            found |= self._compute(read, missing)
        return torch.stack([found[key] for key in keys])

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.npz"

    def _has(self, key: str) -> bool:
        return key in self._in_memory or self._path(key).exists()

    def _remember(self, key: str, features: Tensor) -> Tensor:
        if len(self._in_memory) * features.nbytes < _MOST_BYTES_IN_MEMORY:
            self._in_memory[key] = features
        return features

    def _read(self, key: str) -> Tensor | None:
        if key in self._in_memory:
            return self._in_memory[key]
        try:
            with self._path(key).open("rb") as file, np.load(file) as stored:  # a zip, so it has a checksum
                return self._remember(key, torch.from_numpy(stored["features"]))
        except MemoryError:
            raise
        except Exception:  # absent or damaged, the cure is to compute it
            return None

    def _write(self, key: str, features: Tensor) -> None:
        if not self._can_write:
            return
        path = self._path(key)
        partial = path.with_name(f".{uuid.uuid4().hex}.npz")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free < _LEAST_FREE_BYTES:
                raise OSError(0, "The disk is nearly full")
            try:
                np.savez(partial, features=features.numpy())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            self._can_write = False
            log.warning(f"No more features are kept in {self.folder}: {error.strerror}. Set data.cache_dir for speed.")

    @torch.no_grad()
    def fill(self, model: Classifier, subset: Subset) -> None:
        """Takes the batches in a random order, so that parallel jobs share the work."""
        starts = range(0, subset.size, subset.batch_size)
        for start in progress(random.SystemRandom().sample(starts, len(starts)), "Computing features", unit="batch"):
            for chunk in chunks_of(model, subset.take(slice(start, start + subset.batch_size))):
                images = model.mask(chunk.pixels.to(self.backbone.mean.device))
                keys = _digests(_levels(images))
                self._keys_by_id.update(zip(chunk.ids.tolist(), keys, strict=True))
                if missing := {key: place for place, key in enumerate(keys) if not self._has(key)}:
                    self._compute(images.__getitem__, missing)


def frozen_backbone(model: Classifier) -> Backbone | None:
    return model.stem if isinstance(model.stem, Backbone) and model.stem.is_frozen else None


@contextmanager
def cached_features(models: Iterable[Classifier], options: DataOptions) -> Iterator[None]:
    """Within this, models use and extend the features that training has cached for their backbones.

    A fine-tuned backbone has none, and gets none: no other fit would use them.
    """
    with ExitStack() as caches:
        for backbone in filter(None, map(frozen_backbone, models)):
            # Without a grid, the density reads the layers inside the backbone, which a lookup skips.
            if backbone.has_grid and (cache := FeatureCache(backbone, options)).folder.is_dir():
                caches.enter_context(cache)
        yield
