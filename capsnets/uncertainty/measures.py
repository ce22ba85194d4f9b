"""Equations 34 to 37 of the VMG paper, and the split of the entropy into its two causes. Entropies are in nats."""

from typing import NamedTuple

import torch
from torch import Tensor


class Uncertainty(NamedTuple):
    probabilities: Tensor  # [batch, classes]: the mean over the samples
    nll: Tensor  # [batch]: of the most probable class
    entropy: Tensor  # of the mean; the sum of the next two
    aleatoric: Tensor  # the samples' mean entropy
    epistemic: Tensor  # the mutual information between the class and the weights
    variance: Tensor  # over the samples, summed over the classes


def measure_uncertainty(samples: Tensor) -> Uncertainty:
    """From probabilities [samples, batch, classes]."""
    # About the first sample, so that equal samples give exactly that sample and no epistemic part.
    mean = samples[0] + (samples - samples[0]).mean(0)
    entropy = torch.special.entr(mean).sum(-1)
    epistemic = (entropy - torch.special.entr(samples).sum(-1)).mean(0).clamp_min(0)
    variance = (samples - mean).square().mean(0).sum(-1)
    return Uncertainty(mean, -mean.amax(-1).log(), entropy, entropy - epistemic, epistemic, variance)
