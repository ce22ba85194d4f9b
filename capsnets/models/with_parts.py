"""A network on a backbone's cells, with a second head that reads learned parts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from capsnets.layers.parts_head import Heads, PartsHead
from capsnets.layers.pooling import Layout
from capsnets.layers.stochastic import is_stochastic, sampling
from capsnets.models.base import Classifier, Output


class WithParts(Classifier):
    """It stands before the network's class among the bases. A training step sees the network alone."""

    parts: PartsHead | None
    is_alone = False

    def attention_shares(self, output: Output) -> Tensor:
        """Returns [frames, cells, heads], which sum to one over the cells, for a network with attention."""
        raise NotImplementedError

    def suit_samples(self) -> None:
        head = self.sample_head
        if self.parts is not None and head is not None:
            columns = head.covariates.linear.in_features if head.covariates else 0
            self.parts.shape_for(head.sequences, head.is_stacked, columns)

    def _on_their_own(self, parts: PartsHead, said: Tensor) -> Tensor:
        """Returns the parts' logits for each frame as a sample, whose sequence and position are not known."""
        return parts.pooled(said, Layout.singles(said))

    def classify(self, features: Tensor) -> Output:
        output = super().classify(features)
        if self.parts is None or self.training or self.is_alone:
            return output
        heads = Heads(output.logits, self.parts(features))
        logits = self.parts.mixed(heads.network, self._on_their_own(self.parts, heads.parts))
        return output._replace(logits=logits, heads=heads)

    def sample(self, features: Tensor, samples: int, seed: int) -> Tensor:
        if (parts := self.parts) is None:
            return super().sample(features, samples, seed)
        with network_alone(self):
            if any(is_stochastic(layer) for layer in self.children() if layer is not parts):
                network = super().sample(features, samples, seed)
            else:
                network = self.classify(features).logits.expand(samples, -1, -1)
        of_parts = self._on_their_own(parts, parts(features))
        with sampling(parts, seed):
            return torch.stack([parts.mixed(draw, of_parts) for draw in network])

    def both_heads(self, frames: Output, layout: Layout, covariates: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the samples' logits by the network and by the parts, and the network's log weights of frames."""
        assert self.parts is not None
        assert frames.heads is not None
        network, log_weights = super().pooled(frames._replace(logits=frames.heads.network), layout, covariates)
        design = self.sample_head.design(network, covariates) if self.sample_head else None
        return network, self.parts.pooled(frames.heads.parts, layout, design), log_weights

    def pooled(self, frames: Output, layout: Layout, covariates: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.parts is None or frames.heads is None or self.sample_head is None:
            return super().pooled(frames, layout, covariates)
        network, parts, log_weights = self.both_heads(frames, layout, covariates)
        return self.parts.mixed(network, parts), log_weights


def parts_head_of(model: Classifier) -> PartsHead | None:
    return model.parts if isinstance(model, WithParts) else None


@contextmanager
def network_alone(model: Classifier) -> Iterator[None]:
    """Within this, a model that has parts answers without them."""
    if not isinstance(model, WithParts):
        yield
        return
    before, model.is_alone = model.is_alone, True
    try:
        yield
    finally:
        model.is_alone = before
