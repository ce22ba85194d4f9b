"""A class-conditional Gaussian over the last hidden layer, whose distance says how unfamiliar an image is."""

import torch
from torch import Tensor, nn

from capsnets.models import Output

_DIRECTIONS = 256  # kept exactly; all others share one variance, which keeps checkpoints small
_LEAST_SHRINKAGE = 1e-3

Gaussian = dict[str, Tensor]


def embed(output: Output) -> Tensor:
    """Each pose entry's and activation's mean in each quadrant, and the log of its variance over positions.

    The means alone miss images with too little structure, such as blank ones.
    """
    if not output.layers:
        return output.logits.float()
    last = list(output.layers.values())[-1]
    maps = torch.cat([part.reshape(*part.shape[:3], -1) for part in last], dim=3).permute(0, 3, 1, 2).float()
    spread = (maps.var((2, 3), correction=0) + 1e-3).log()
    return torch.cat([nn.functional.adaptive_avg_pool2d(maps, 2).flatten(1), spread], dim=1)


def fit_gaussian(features: Tensor, labels: Tensor) -> Gaussian:
    """One mean a class and a shared covariance, shrunk by Ledoit and Wolf's rule so that few images suffice."""
    from sklearn.covariance import ledoit_wolf_shrinkage

    present, classes = labels.unique(return_inverse=True)
    centre, scale = features.mean(0), features.std(0, correction=0)
    scale = scale + 1e-3 * scale.mean() + 1e-12
    standard = ((features - centre) / scale).double()
    means = torch.stack([standard[classes == index].mean(0) for index in range(len(present))])
    residuals = standard - means[classes]
    variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
    kept = min(_DIRECTIONS, len(variances) - 1, len(residuals) // 2)  # more would fit the training images' noise
    shrinkage = max(float(ledoit_wolf_shrinkage(residuals.numpy(), assume_centered=True)), _LEAST_SHRINKAGE)
    variances = (1 - shrinkage) * variances.clamp_min(0) + shrinkage * variances.mean() + 1e-6
    parts = {"centre": centre, "scale": scale, "means": means, "directions": directions[:, -kept:]}
    parts |= {"variances": variances[-kept:], "other_variance": variances[:-kept].mean()}
    return {name: value.float().contiguous() for name, value in parts.items()}


def log_distance(gaussian: Gaussian, features: Tensor) -> Tensor:
    """The log of the squared Mahalanobis distance to the nearest class, per dimension: near 0 for a typical image."""
    g = {name: value.double() for name, value in gaussian.items()}
    standard = (features.double() - g["centre"]) / g["scale"]

    def squared(transform: Tensor) -> Tensor:
        return torch.cdist(standard @ transform, g["means"] @ transform).square()

    outside = (torch.cdist(standard, g["means"]).square() - squared(g["directions"])).clamp_min(0)
    distance = squared(g["directions"] / g["variances"].sqrt()) + outside / g["other_variance"]
    return (distance.amin(1) / features.shape[1] + 1e-12).log().float()
