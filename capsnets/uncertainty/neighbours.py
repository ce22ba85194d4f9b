"""How far an image is from its nearest training images.

A new disease often lies between the known classes, near the middle of the density, where no training image is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from capsnets.questions.evidence import Evidence
from capsnets.uncertainty.density import Gaussian
from capsnets.uncertainty.flattening import median_and_deviation

_NEIGHBOUR = 5
_DIRECTIONS = 64
_MOST_IMAGES = 2048
_WHITENING = 0.25  # half way: the main axes would hide the others, and the least ones are noise
_LOCAL = 0.5  # how far a distance is set against those that are usual there
_FAR = 3  # deviations of the density's distance. An angle misses images that are only far out, such as photographs

_BLEND = 0.5, 0.4  # how much the density's distance and a low best logit count, where the gap counts one
_MOST_DEVIATIONS = 3

Neighbours = dict[str, Tensor]


def _places(gaussian: Gaussian, features: Tensor) -> Tensor:
    along = (features - gaussian["centre"]) / gaussian["scale"] @ gaussian["directions"][:, -_DIRECTIONS:]
    return nn.functional.normalize(along / gaussian["variances"][-_DIRECTIONS:] ** _WHITENING)


def _nearest(places: Tensor, known: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The log of the cosine distance to the last of the `count` nearest, and which they are."""
    similarities, nearest = (places @ known.T).topk(min(count, len(known)))
    return (1 - similarities[:, -1]).clamp_min(1e-3).log(), nearest


def fit_neighbours(gaussian: Gaussian, train: Tensor) -> Neighbours:
    """From the features of training images. `with_far` completes it."""
    known = _places(gaussian, train[torch.randperm(len(train), generator=torch.Generator().manual_seed(0))])
    known = known[:_MOST_IMAGES].clone()
    spacing = _nearest(known, known, _NEIGHBOUR + 1)[0]
    spacing = spacing.clamp_min(spacing.quantile(0.1))  # a patient's slices and copies lie on each other
    return {"known": known, "usual": spacing}


def blending(neighbours: Neighbours, has_best_class: bool) -> Neighbours:
    """Marks a model whose score adds two other signs to the gap. Each finds diseases that the others miss."""
    return neighbours | {"blend": torch.tensor([_BLEND[0], -_BLEND[1] * has_best_class])}


def _signs(evidence: Evidence) -> Tensor:
    return torch.stack([evidence.distances.mean(0), evidence.best_logit[0]], 1)


def with_far(neighbours: Neighbours, distances: Tensor, evidence: Evidence | None = None) -> Neighbours:
    """The distances of held-out images from the density say what is far, and their `evidence` what is usual."""
    median, deviation = median_and_deviation(distances)
    neighbours = neighbours | {"far": torch.tensor([median + _FAR * deviation, deviation])}
    if evidence is None or "blend" not in neighbours:
        return neighbours
    deviations, means = torch.std_mean(_signs(evidence), 0, correction=0)
    return neighbours | {"signs": torch.stack([means, deviations + 0.01]), "gap": evidence.gaps.std(correction=0)}


def blended_signs(neighbours: Sequence[Neighbours], evidence: Evidence) -> Tensor:
    """Returns what is added to `isolation`, in its unit."""
    terms = [torch.zeros_like(evidence.best_logit[0])]
    for of_model in neighbours:
        if "signs" in of_model:
            standard = (_signs(evidence) - of_model["signs"][0]) / of_model["signs"][1]
            terms.append(of_model["gap"] * standard.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS) @ of_model["blend"])
    return torch.stack(terms).sum(0) / len(neighbours)


def gap(gaussian: Gaussian, neighbours: Neighbours, features: Tensor) -> Tensor:
    """Returns the distance to the nearest training images, set against their own distances."""
    distance, nearest = _nearest(_places(gaussian, features), neighbours["known"], _NEIGHBOUR)
    return distance - _LOCAL * neighbours["usual"][nearest].mean(1)


def isolation(neighbours: Sequence[Neighbours], gaps: Tensor, distances: Tensor) -> Tensor:
    """Returns the mean over the models, from [models, images] of each. Higher is stranger."""
    far = torch.stack([of_model["far"] for of_model in neighbours])
    return (gaps + ((distances - far[:, :1]) / far[:, 1:]).relu()).mean(0)
