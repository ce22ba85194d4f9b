"""Why a class lost: were its parts absent, or present but in disagreement?"""

from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.explain.trace import Link, device_of, trace
from capsnets.models import Classifier


class Diagnosis(NamedTuple):
    """Both measures are relative to the winning class, for which they are one."""

    winner: Tensor  # [batch]
    presence: Tensor  # [batch, classes]
    agreement: Tensor  # [batch, classes]

    def verdict(self, image: int, label: int) -> str:
        presence, agreement = self.presence[image, label], self.agreement[image, label]
        if label == self.winner[image]:
            return "chosen"
        if min(presence, agreement) >= 1:
            return "neither: lost by its learned bias"
        return "parts absent" if presence < agreement else "parts disagree"


def presence_and_agreement(link: Link) -> tuple[Tensor, Tensor]:
    """For vector capsules, their product is the length of the votes' sum."""
    votes, weights = link.votes[:, 0], link.weights[:, 0, ..., None]
    if link.gaussian:
        mass = weights.sum(1).clamp_min(1e-12)
        mean = (weights * votes).sum(1) / mass
        variance = (weights * (votes - mean[:, None]).square()).sum(1) / mass
        return mass[..., 0], (variance.mean(-1) + 1e-12).rsqrt()
    presence = (weights * votes).norm(dim=-1).sum(1).clamp_min(1e-12)
    return presence, (weights * votes).sum(1).norm(dim=-1) / presence + 1e-12


@torch.no_grad()
def diagnose(model: Classifier, images: Tensor) -> Diagnosis:
    """Measure for each class whether its parts were present, and whether their votes agreed.

    Args:
        model: A capsule network in evaluation mode.
        images: Floats in [0, 1], of shape [batch, channels, size, size], on any device.

    Returns:
        The predicted classes and both measures, on the images' device. Its `verdict` says why a class lost.
    """
    pixels = images.to(device_of(model))
    presence, agreement = (part.to(images.device) for part in presence_and_agreement(trace(model, pixels)[-1]))
    winner = model(pixels).argmax(1, keepdim=True).to(images.device)
    return Diagnosis(winner[:, 0], presence / presence.gather(1, winner), agreement / agreement.gather(1, winner))
