"""What networks say of some samples before any calibration. Any calibration can be fitted on it, or applied to it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Evidence(NamedTuple):
    """The samples are on the second axis of each part."""

    logits: Tensor  # [draws, samples, names]
    best_logit: Tensor  # [1, samples], at the posterior mean
    distances: Tensor  # [models, samples] from each model's density; NaN without one
    gaps: Tensor  # [models, samples] to the nearest training images; NaN where a model keeps none
    axes: Tensor  # [directions, samples]: the place along the main axes of the first model's density

    def take(self, rows: Tensor) -> "Evidence":
        return Evidence(*(part[:, rows] for part in self))


def joined_evidence(parts: Sequence[Evidence]) -> Evidence:
    """Joins the samples of several models. Each has axes of its own, so none are kept."""
    # A search may give one fold a deterministic model, which has a single draw.
    draws = max(len(part.logits) for part in parts)
    alike = [part._replace(logits=part.logits.expand(draws, -1, -1), axes=part.axes[:0]) for part in parts]
    return Evidence(*(torch.cat(each, 1) for each in zip(*alike, strict=True)))
