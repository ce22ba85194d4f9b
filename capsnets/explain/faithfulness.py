"""Tests of whether a heat map is true to the model."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from capsnets.checks import require_choice, require_count
from capsnets.explain.filling import fill_from_neighbours
from capsnets.explain.methods import explained_values
from capsnets.explain.trace import device_of
from capsnets.models import Classifier
from capsnets.targets import target_of
from datamodules.read.blur import gaussian_blur

DEFAULT_BASELINE = "neighbours"
BASELINES = DEFAULT_BASELINE, "black", "blur"


def _removal_ranks(heatmaps: Tensor, patches: int | None) -> tuple[Tensor, int]:
    """Each pixel's rank [batch, 1, height, width], the most relevant first, and how many ranks there are."""
    shape = heatmaps.shape[1:]
    cells = heatmaps
    if patches is not None:
        require_count("patches", patches)
        cells = nn.functional.adaptive_avg_pool2d(heatmaps, (min(patches, shape[0]), min(patches, shape[1])))
    count = cells[0].numel()
    # Ties are broken in a fixed random order; in reading order, a flat map would wipe the image from the top.
    shuffle = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(cells.device)
    order = shuffle[cells.flatten(1)[:, shuffle].argsort(dim=1, descending=True, stable=True)]
    ranks = order.argsort(1).view(len(cells), 1, *cells.shape[1:])
    return nn.functional.interpolate(ranks.float(), shape, mode="nearest-exact"), count


def _remover(images: Tensor, baseline: str) -> Callable[[Tensor], Tensor]:
    """Returns what turns the pixels to keep, [batch, 1, height, width], into the images without the others."""
    require_choice("baseline", baseline, BASELINES)
    if baseline == "neighbours":
        return partial(fill_from_neighbours, images)
    reference = gaussian_blur(images, images.shape[-1] / 8) if baseline == "blur" else torch.zeros_like(images)
    return lambda is_kept: torch.where(is_kept, images, reference)


@torch.no_grad()
def _curve(
    model: Classifier,
    images: Tensor,
    heatmaps: Tensor,
    classes: Tensor,
    steps: int,
    baseline: str,
    patches: int | None,
    restores: bool,
) -> Tensor:
    require_count("steps", steps)
    device = images.device

    def probabilities(stage: Tensor) -> Tensor:  # The curves also take any function from images to logits.
        return explained_values(model, stage) if isinstance(model, Classifier) else model(stage).softmax(1)

    if isinstance(model, Classifier):
        if target_of(model).is_signed:
            raise ValueError("The curves follow a probability, and this model predicts a number.")
        images, heatmaps, classes = (part.to(device_of(model)) for part in (images, heatmaps, classes))
    keeping, (ranks, count) = _remover(images, baseline), _removal_ranks(heatmaps, patches)
    stages = (keeping((ranks < round(count * step / steps)) == restores) for step in range(steps + 1))
    return torch.cat([probabilities(stage).gather(1, classes[:, None]) for stage in stages], dim=1).to(device)


def deletion_curve(
    model: Classifier,
    images: Tensor,
    heatmaps: Tensor,
    classes: Tensor,
    steps: int = 16,
    baseline: str = DEFAULT_BASELINE,
    patches: int | None = None,
) -> Tensor:
    """Replace pixels with a baseline, the most relevant first. A faithful heat map makes the probability fall early.

    Args:
        model: Any model in evaluation mode.
        images: Floats in [0, 1], of shape [batch, channels, size, size], on any device.
        heatmaps: The relevance of each pixel, of shape [batch, size, size].
        classes: For each image, the number of the class whose probability is followed.
        steps: The number of equal steps in which the whole image is replaced.
        baseline: What a removed pixel becomes: the mean of its `neighbours`, `black`, or that of a `blur` of the image.
            The last two favour the methods that have them as their reference.
        patches: If given, whole squares are replaced, on a grid with this many squares along each side.

    Returns:
        The probabilities, of shape [batch, steps + 1], on the images' device.
    """
    return _curve(model, images, heatmaps, classes, steps, baseline, patches, restores=False)


def insertion_curve(
    model: Classifier,
    images: Tensor,
    heatmaps: Tensor,
    classes: Tensor,
    steps: int = 16,
    baseline: str = DEFAULT_BASELINE,
    patches: int | None = None,
) -> Tensor:
    """Restore pixels to a baseline, the most relevant first. A faithful heat map makes the probability rise early.

    Args:
        model, images, heatmaps, classes, steps, baseline, patches: As for `deletion_curve`.

    Returns:
        The probabilities, of shape [batch, steps + 1], on the images' device.
    """
    return _curve(model, images, heatmaps, classes, steps, baseline, patches, restores=True)


def area(curves: Tensor) -> Tensor:
    return torch.trapezoid(curves, dx=1 / (curves.shape[-1] - 1))


@torch.no_grad()
def shuffle_weights(model: Classifier, seed: int = 0) -> Classifier:
    """A copy with the entries of each parameter shuffled: the same scales, and nothing learned."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.copy_(parameter.flatten()[torch.randperm(parameter.numel(), generator=generator)].view_as(parameter))
    return model


def rank_correlation(first: Tensor, second: Tensor, images: Tensor) -> Tensor:
    """Spearman's correlation of two maps for each image, over the pixels that are not black.

    Most methods give black pixels nothing whatever the model, and would agree with themselves there.
    """
    from scipy.stats import rankdata

    def ranks(values: Tensor) -> Tensor:
        return torch.from_numpy(rankdata(values.detach().cpu().numpy()) - (len(values) + 1) / 2).float()

    lit = images.amax(1) > 0
    pairs = zip(first, second, lit, strict=True)
    return torch.tensor(
        [torch.cosine_similarity(ranks(a[on]), ranks(b[on]), 0) if on.sum() > 1 else torch.nan for a, b, on in pairs]
    )
