"""A frozen backbone's latest features, kept so that an answer and all its heat maps take one pass of it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from capsnets.layers.backbone import Backbone
from capsnets.models import Classifier

_MOST_BYTES = 2**27


class _Memory:
    def __init__(self, compute: Callable[[Tensor], Tensor], most_bytes: int) -> None:
        self.compute, self.most_bytes = compute, most_bytes
        self.features: dict[bytes, Tensor] = {}

    def __deepcopy__(self, _: object) -> None:
        """A copy of the backbone may be given other weights, so it remembers nothing."""

    def __call__(self, images: Tensor) -> Tensor:
        keys = [hashlib.sha1(image.tobytes(), usedforsecurity=False).digest() for image in images.cpu().numpy()]
        if missing := {key: place for place, key in enumerate(keys) if key not in self.features}:
            # Features on a grid are rounded to half precision already.
            self.features.update(zip(missing, self.compute(images[list(missing.values())]).half(), strict=True))
        stacked = torch.stack([self.features[key].permute(1, 2, 0) for key in keys])
        for key in list(self.features)[: -max(1, self.most_bytes // stacked[0].nbytes)]:
            del self.features[key]
        return stacked.to(images.dtype).permute(0, 3, 1, 2)


@contextmanager
def remembered_features(models: Iterable[Classifier], most_bytes: int = _MOST_BYTES) -> Iterator[None]:
    with ExitStack() as restoring:
        for stem in {model.stem for model in models}:
            if isinstance(stem, Backbone) and stem.has_grid:
                restoring.callback(setattr, stem, "lookup", stem.lookup)
                stem.lookup = _Memory(stem.lookup or stem.compute, most_bytes)
        yield
