"""A class-conditional Gaussian over a network's hidden layers, whose distance says how unfamiliar an image is."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from capsnets.models import Classifier, Output

_FINE_SIDE = 16  # maps this large are read by quadrant; smaller ones have too many channels for that
_SIGNATURE_DIRECTIONS = 16
_DIRECTIONS = 256  # kept exactly; all others share one variance, which keeps checkpoints small
_LEAST_SHRINKAGE = 1e-3

Gaussian = dict[str, Tensor]


def _statistics(maps: Tensor, cells: int) -> Tensor:
    """Each channel's mean in a grid of `cells` by `cells`, and the log of its variance over positions.

    The means alone miss images with too little structure, such as blank ones.
    """
    variance = (maps - maps.mean((2, 3), keepdim=True)).square().mean((2, 3))  # `var` is slow with channels last
    spread = (variance + 1e-3).log()
    return torch.cat([nn.functional.adaptive_avg_pool2d(maps, cells).flatten(1), spread], dim=1)


def encode_with_statistics(model: Classifier, images: Tensor, layers: str) -> tuple[Tensor, list[Tensor]]:
    """The stem's output and, for `all` layers, its statistics at each of its resolutions.

    The last map of each size stands for its stage, so no stem has to name its layers.
    """
    if layers == "last":
        return model.encode(images), []
    maps: dict[int, Tensor] = {}

    def keep(_layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            batch, _, height, width = output.shape
            if batch == images.shape[0] and height == width > 1:
                maps[height] = output

    with ExitStack() as hooks:
        # With a grid, a backbone's output holds its several depths, and may come from the cache.
        for layer in [model.stem] if model.has_grid else model.stem.modules():
            hooks.enter_context(layer.register_forward_hook(keep))
        stem = model.encode(images)
    return stem, [_statistics(layer.float(), 2 if side >= _FINE_SIDE else 1) for side, layer in maps.items()]


def encode_for_all(
    models: Sequence[Classifier], owners: Sequence[int], images: Tensor, layers: str
) -> list[tuple[Tensor, list[Tensor]]]:
    """For each model. A stem that several share, by `stem_owners`, runs once."""
    encoded = {
        owner: encode_with_statistics(models[owner], images.to(next(models[owner].parameters()).device), layers)
        for owner in set(owners)
    }
    return [encoded[owner] for owner in owners]


def embed(output: Output) -> Tensor:
    """The statistics of each pose entry and activation of the last hidden layer, by quadrant."""
    if not output.layers:
        return output.logits.float()
    last = list(output.layers.values())[-1]
    maps = torch.cat([part.reshape(*part.shape[:3], -1) for part in last], dim=3).permute(0, 3, 1, 2).float()
    return _statistics(maps, 2)


def features_of(output: Output, statistics: Sequence[Tensor]) -> Tensor:
    return torch.cat([*statistics, embed(output)], dim=1)


def _principal_axes(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """The covariance's eigenvalues, rising, and the last of its eigenvectors. Few images span few, and cost less."""
    count, dimensions = residuals.shape
    if count >= dimensions:
        return tuple(torch.linalg.eigh(residuals.T @ residuals / count))
    variances, mixtures = torch.linalg.eigh(residuals @ residuals.T / count)
    return nn.functional.pad(variances, (dimensions - count, 0)), nn.functional.normalize(residuals.T @ mixtures, dim=0)


def _shrinkage(residuals: Tensor, variances: Tensor) -> float:
    """Ledoit and Wolf's, from the eigenvalues. scikit-learn's forms the whole covariance, which takes a second."""
    noise = (residuals.square().sum(1).square().mean() - variances.square().sum()) / len(residuals)
    return float((noise / (variances - variances.mean()).square().sum().clamp_min(1e-30)).clamp(_LEAST_SHRINKAGE, 1))


def fit_gaussian(features: Tensor, labels: Tensor) -> Gaussian:
    """One mean a class and a shared covariance, shrunk by Ledoit and Wolf's rule so that few images suffice."""
    present, classes = labels.unique(return_inverse=True)
    centre, scale = features.mean(0), features.std(0, correction=0)
    scale = scale + 1e-3 * scale.mean() + 1e-12
    standard = ((features - centre) / scale).double()
    means = torch.stack([standard[classes == index].mean(0) for index in range(len(present))])
    residuals = standard - means[classes]
    kept = min(_DIRECTIONS, residuals.shape[1] - 1, len(residuals) // 2)  # more would fit the training images' noise
    variances, directions = _principal_axes(residuals)
    shrinkage = _shrinkage(residuals, variances)
    variances = (1 - shrinkage) * variances.clamp_min(0) + shrinkage * variances.mean() + 1e-6
    parts = {"centre": centre, "scale": scale, "means": means, "directions": directions[:, -kept:]}
    parts |= {"variances": variances[-kept:], "other_variance": variances[:-kept].mean()}
    return {name: value.float().contiguous() for name, value in parts.items()}


def _squared_distances(points: Tensor, means: Tensor) -> Tensor:
    """`torch.cdist`, which ONNX lacks, squared."""
    return (points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)).clamp_min(0)


def log_distance(gaussian: Gaussian, features: Tensor) -> Tensor:
    """The log of the squared Mahalanobis distance to the nearest class, per dimension: near 0 for a typical image."""
    g = {name: value.double() for name, value in gaussian.items()}
    standard = (features.double() - g["centre"]) / g["scale"]
    along = standard @ g["directions"]
    means_along = g["means"] @ g["directions"]
    deviations = g["variances"].sqrt()
    outside = (_squared_distances(standard, g["means"]) - _squared_distances(along, means_along)).clamp_min(0)
    distance = _squared_distances(along / deviations, means_along / deviations) + outside / g["other_variance"]
    return ((distance.amin(1) / features.shape[1]).float() + 1e-12).log()


def main_axes(gaussian: Gaussian, features: Tensor) -> Tensor:
    """Returns each image's place along the directions of most variance."""
    return (features - gaussian["centre"]) / gaussian["scale"] @ gaussian["directions"][:, -_SIGNATURE_DIRECTIONS:]
