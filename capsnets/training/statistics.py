"""BatchNorm's statistics, measured anew on training images before the weights are validated or saved."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from capsnets.norm import refresh_statistics
from datamodules.load.batches import TrainingBatches

_FEWEST, _MOST = 512, 2048


class StatisticsRefresher:
    """Uses the same unaugmented few images each time if the loader is ours, and else the latest batches."""

    def __init__(self, loader: Any = None, train_size: int = 0) -> None:
        self.split = loader.split if isinstance(loader, TrainingBatches) else None
        self.count = min(train_size, max(_FEWEST, min(_MOST, train_size // 25)))
        if self.split is not None:
            self.count = min(self.count, math.ceil(_MOST / self.split.mean_frames))
        self.latest: deque[Inputs] = deque()
        self.are_stale = False

    def see(self, images: Inputs) -> None:
        self.are_stale = True
        if self.split is None:
            self.latest.append(images.detach() if isinstance(images, Tensor) else images)
            while sum(map(len, self.latest)) - len(self.latest[0]) >= self.count:
                self.latest.popleft()

    def _batches(self) -> Iterator[Inputs]:
        if self.split is None:
            yield from self.latest
            return
        chosen = np.random.default_rng(0).permutation(self.split.size)[: self.count]
        for positions in np.array_split(chosen, math.ceil(len(chosen) / self.split.batch_size)):
            yield self.split.take(positions)[0]

    def refresh(self, model: nn.Module, run: Callable[[Inputs], object]) -> None:
        if not self.are_stale:
            return
        modes = {layer: layer.training for layer in model.modules()}
        device = next(model.parameters()).device
        refresh_statistics(model.eval(), (images.to(device) for images in self._batches()), run)
        for layer, mode in modes.items():
            layer.training = mode
        self.are_stale = False
