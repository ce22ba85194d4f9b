"""BatchNorm's statistics, measured anew on training images before the weights are validated or saved."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from capsnets.norm import refresh_statistics
from datamodules.load.batch import Batch
from datamodules.load.batches import TrainingBatches

_FEWEST, _MOST = 512, 2048


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


class StatisticsRefresher:
    """Uses the same unaugmented few images each time if the loader is ours, and else the latest batches."""

    def __init__(self, loader: Any = None, train_size: int = 0) -> None:
        self.subset = loader.subset if isinstance(loader, TrainingBatches) else None
        self.count = min(train_size, max(_FEWEST, min(_MOST, train_size // 25)))
        if self.subset is not None:
            self.count = min(self.count, math.ceil(_MOST / self.subset.mean_frames))
        self.latest: deque[Batch] = deque()
        self.are_stale = False

    def see(self, batch: Batch) -> None:
        self.are_stale = True
        if self.subset is None:
            self.latest.append(batch.altered(Tensor.detach))
            while sum(kept.size for kept in self.latest) - self.latest[0].size >= self.count:
                self.latest.popleft()

    def _batches(self) -> Iterator[Batch]:
        if self.subset is None:
            yield from self.latest
            return
        chosen = np.random.default_rng(0).permutation(self.subset.size)[: self.count]
        for positions in np.array_split(chosen, math.ceil(len(chosen) / self.subset.batch_size)):
            yield self.subset.take(positions)

    def refresh(self, model: nn.Module, run: Callable[[Batch], object]) -> None:
        if not self.are_stale:
            return
        device = next(model.parameters()).device
        with evaluating(model):
            refresh_statistics(model, (batch.to(device) for batch in self._batches()), run)
        self.are_stale = False
