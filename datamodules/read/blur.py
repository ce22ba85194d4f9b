"""The Gaussian blur that augmentation, explanations and the search for copies share."""

import torch
from torch import Tensor


def _filter(side: int, sigma: Tensor) -> Tensor:
    positions = torch.arange(side, dtype=sigma.dtype, device=sigma.device)
    distances = positions[:, None] - positions
    weights = (-0.5 * (distances / sigma.clamp_min(0.01)).square()).clamp_min(-20).exp()  # no slow denormal numbers
    return weights / weights.sum(-1, keepdim=True)


def gaussian_blur(images: Tensor, sigma: float | Tensor) -> Tensor:
    """Of [batch, channels, height, width]. `sigma` is in pixels, for all images or as [batch, 1, 1, 1]."""
    sigma = sigma if isinstance(sigma, Tensor) else images.new_full((), sigma)
    filters = {side: _filter(side, sigma) for side in set(images.shape[-2:])}
    return filters[images.shape[-2]] @ images @ filters[images.shape[-1]].mT
