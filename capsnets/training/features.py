"""A frozen backbone's features on disk, shared by every fit and process that meets the same weights and pixels."""

import hashlib
import io
import logging
import os
import random
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from capsnets.devices import full_precision, without_tf32
from capsnets.layers.backbone import Backbone, has_fast_bfloat16
from capsnets.models import Classifier
from capsnets.samples import chunks_of
from datamodules.load.batch import Batch
from datamodules.load.memory import can_stay_on
from datamodules.load.subset import Subset
from datamodules.load.views import views_of
from datamodules.options import DataOptions
from datamodules.progress import progress
from datamodules.read.cache import cache_folder
from datamodules.read.cache_bound import FEATURES, Room, mark_used

log = logging.getLogger(__name__)

Read = Callable[[list[int]], Tensor]  # the images at these places of a batch
_FORMAT = 1  # raise it when the same weights and layout give other features
_VIEW = "-view"  # Change it when `views_of` gives other views.
_MOST_BYTES_IN_MEMORY = 2**31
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


def _seed(key: str) -> int:
    """It depends on the pixels alone, so all folds and seeds share an image's views."""
    digest, _, view = key.partition(_VIEW)
    return int(digest[:15], 16) + int(view.removesuffix("b"))


@torch.autocast("cpu", enabled=False)
def _stacked(frames: list[Tensor], device: torch.device) -> Tensor:
    return torch.stack(frames).to(device).permute(0, 3, 1, 2)


@lru_cache(maxsize=1)
def _memory_of(folder: Path) -> dict[str, Tensor]:
    """The fits of a study or a search follow each other, and need not read the same files again."""
    return {}


class _Overflow:
    """Holds the features that the cache has no room for, in a file without a name that ends with the process.

    Computing them again in each epoch would make a large set many times slower to train.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self.spans: dict[str, tuple[int, int]] = {}

    def write(self, key: str, content: memoryview) -> None:
        if self._file is None:
            log.warning(
                "These features do not fit in data.cache_gb. The rest take disk space only until this run ends, and "
                "the next run computes them again. Raise data.cache_gb to keep them."
            )
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self.spans[key] = self._file.seek(0, io.SEEK_END), self._file.write(content)

    def open(self, key: str) -> IO[bytes] | None:
        if self._file is None or key not in self.spans:
            return None
        start, size = self.spans[key]
        self._file.seek(start)
        return io.BytesIO(self._file.read(size))


@lru_cache(maxsize=1)
def _overflow_of(folder: Path, process: int) -> _Overflow:
    """A forked process gets its own, since it would share its parent's position in the file."""
    return _Overflow(folder)


class FeatureCache:
    """Within `with`, the backbone looks its features up here. An image is found by its pixels.

    Each image has a file that appears whole or not at all, so parallel jobs need no lock.
    """

    def __init__(self, backbone: Backbone, options: DataOptions) -> None:
        self.backbone = backbone
        cache = cache_folder(options)
        self.folder = cache / FEATURES / f"{fingerprint(backbone)}-{backbone.mean.device.type}"
        self._room = Room(cache, options.cache_gb)
        self._in_memory = _memory_of(self.folder)
        self._keys_by_id: dict[int, str] = {}
        self._stays_on_device: bool | None = None
        self._on_device: dict[str, Tensor] = {}
        self._can_write = True
        self._rounds_views = backbone.learns_in_bfloat16 and has_fast_bfloat16(backbone.mean.device)
        self._filled = 0
        self.cells_a_side = 0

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
        return _stacked(self._found(images.__getitem__, keys), images.device).float()

    def _key(self, frame: int, view: int) -> str:
        """A view may be computed in bfloat16, since no prediction rests on it."""
        return self._keys_by_id[frame] + (f"{_VIEW}{view}{'b' * self._rounds_views}" if view else "")

    def seed_of_view(self, frame: int, view: int) -> int:
        return _seed(self._key(frame, view))

    def _of_filled(self, model: Classifier, batch: Batch, views: np.ndarray) -> list[Tensor]:
        keys, device = list(map(self._key, batch.ids.tolist(), views.tolist())), self.backbone.mean.device
        if all(key in self._on_device for key in keys):
            frames = [self._on_device[key] for key in keys]
        else:
            frames = self._found(lambda places: model.mask(batch.frames(places).pixels.to(device)), keys)
            if self._fits_on_device(frames[0].nbytes):
                frames = [frame.to(device) for frame in frames]
                self._on_device.update(zip(keys, frames, strict=True))
        return frames

    def of_filled(self, model: Classifier, batch: Batch, views: np.ndarray) -> Tensor:
        """Returns the features of frames that `fill` has seen, by their ids and in their stored precision.

        Each frame has the number of a view, or 0. Reading the pixels would take longer than a step of the head.
        """
        return _stacked(self._of_filled(model, batch, views), self.backbone.mean.device)

    def of_cells(self, model: Classifier, batch: Batch, views: np.ndarray, cells: Tensor, dtype: torch.dtype) -> Tensor:
        """The same for these cells [frames, count] alone, as one column."""
        if cells.device.type != "cpu":  # A GPU would pay for a call for each frame.
            return self.of_filled(model, batch, views).flatten(2).take_along_dim(cells[:, None], 2)[..., None]
        column = torch.empty(*cells.shape, self.backbone.channels, dtype=dtype)
        for frame, chosen, rows in zip(self._of_filled(model, batch, views), cells, column, strict=True):
            rows.copy_(frame.flatten(0, 1).index_select(0, chosen))  # One frame stays in the processor's cache.
        return column[:, :, None].permute(0, 3, 1, 2)

    def _fits_on_device(self, bytes_a_frame: int) -> bool:
        """It is decided once, since asking the device for its free memory makes the host wait."""
        if self._stays_on_device is None:
            self._stays_on_device = can_stay_on(self.backbone.mean.device, self._filled * bytes_a_frame)
        return self._stays_on_device

    def _compute(self, read: Read, places: dict[str, int]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for are_views in False, True:
            if not (keys := [key for key in places if (_VIEW in key) == are_views]):
                continue
            images = read([places[key] for key in keys])
            with full_precision(images.device), without_tf32():  # Predictions use these features too.
                images = views_of(images, list(map(_seed, keys))) if are_views else images
                computed = self.backbone.compute(images, are_views and self._rounds_views)
            stored = computed.permute(0, 2, 3, 1).contiguous().to("cpu", torch.half if self.backbone.has_grid else None)
            found |= dict(zip(keys, stored, strict=True))
        for key, features in found.items():
            self._write(key, self._remember(key, features))
        return found

    def _found(self, read: Read, keys: list[str]) -> list[Tensor]:
        found = {key: features for key in keys if (features := self._read(key)) is not None}
        if missing := {key: place for place, key in enumerate(keys) if key not in found}:
            found |= self._compute(read, missing)
        return [found[key] for key in keys]

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.npz"

    @property
    def _overflow(self) -> _Overflow:
        return _overflow_of(self.folder, os.getpid())

    def _has(self, key: str) -> bool:
        return mark_used(self._path(key)) or key in self._in_memory or key in self._overflow.spans

    def _remember(self, key: str, features: Tensor) -> Tensor:
        if len(self._in_memory) * features.nbytes < _MOST_BYTES_IN_MEMORY:
            self._in_memory[key] = features
        return features

    def _read(self, key: str) -> Tensor | None:
        if key in self._in_memory:
            return self._in_memory[key]
        mark_used(path := self._path(key))
        try:
            # It is a zip, so it has a checksum.
            with self._overflow.open(key) or path.open("rb") as file, np.load(file) as stored:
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
            np.savez(content := io.BytesIO(), features=features.numpy())
            if not self._room.take(content.getbuffer().nbytes):
                return self._overflow.write(key, content.getbuffer())
            try:
                partial.write_bytes(content.getbuffer())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            self._can_write = False
            log.warning(f"No more features are kept in {self.folder}: {error.strerror}. Set data.cache_dir for speed.")

    @torch.no_grad()
    def fill(self, model: Classifier, subset: Subset, views: int = 0) -> None:
        """Computes the features that the subset lacks, in a random order so that parallel jobs share the work."""

        def chunks(start: int) -> Iterator[tuple[list[int], Tensor]]:
            for chunk in chunks_of(model, subset.take(slice(start, start + subset.batch_size))):
                yield chunk.ids.tolist(), model.mask(chunk.pixels.to(self.backbone.mean.device))

        def missing(ids: list[int]) -> dict[str, int]:
            keys = ((self._key(frame, view), place) for view in range(1 + views) for place, frame in enumerate(ids))
            return {key: place for key, place in keys if not self._has(key)}

        # All that is there is marked as used first, so that none of it is dropped for the rest.
        incomplete = set()
        for start in range(0, subset.size, subset.batch_size):
            for ids, images in chunks(start):
                self._keys_by_id.update(zip(ids, _digests(_levels(images)), strict=True))
                if missing(ids):
                    incomplete.add(start)
        order = random.SystemRandom().sample(sorted(incomplete), len(incomplete))
        for start in progress(order, "Computing features", unit="batch"):
            for ids, images in chunks(start):
                if places := missing(ids):
                    self._compute(images.__getitem__, places)
        self._filled = len(self._keys_by_id) * (1 + views)
        self.cells_a_side = self.of_filled(model, subset.take(slice(1)).frames([0]), np.zeros(1, int)).shape[-1]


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
