"""What the class capsules of a model with a decoder hold, for figures 5 to 7 of the relevance-path paper."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.layers.decoder import Decoder
from capsnets.models import Classifier

OFFSETS = torch.arange(-5, 6) / 20
_ROWS = 8
_MISTAKES_DRAWN = 11


class Mistakes(NamedTuple):
    total: int
    true_class_second: int
    choices: dict[str, Tensor]  # the `first`, `second` and `true` class of those that are drawn
    drawings: Tensor  # [the image and then each choice, mistakes, channels, height, width]


class Decoding(NamedTuple):
    varied: Tensor  # [rows, offsets, channels, height, width]
    dimensions: list[int]  # the one that each row varies
    points: Tensor  # [images, 2]: each detected class capsule
    are_components: bool  # whether the points are principal components, and not the capsule's own two dimensions
    predicted: Tensor
    mistakes: Mistakes | None  # if there are labels


def _vary(decoder: Decoder, poses: Tensor, label: Tensor) -> Tensor:
    """[dimensions, offsets, channels, height, width] for one image's poses [classes, dimensions]."""
    dimensions = poses.shape[1]
    steps = (torch.eye(dimensions)[:, None, None] * OFFSETS[:, None, None]).to(poses)
    varied = (poses + steps).flatten(0, 1)
    return decoder(varied, label.expand(len(varied))).unflatten(0, (dimensions, -1)).cpu()


def _most_visible_dimensions(decoder: Decoder, poses: Tensor, predicted: Tensor) -> tuple[Tensor, list[int]]:
    rows = []
    dimensions = []
    per_image = min(poses.shape[2], _ROWS // 2)
    for index in range(min(len(poses), _ROWS // per_image)):
        drawings = _vary(decoder, poses[index], predicted[index])
        effect = (drawings[:, 0] - drawings[:, -1]).abs().flatten(1).sum(1)
        for dimension in effect.topk(per_image).indices.sort().values.tolist():
            rows.append(drawings[dimension])
            dimensions.append(dimension)
    return torch.stack(rows), dimensions


def _project_to_plane(points: Tensor) -> Tensor:
    if points.shape[1] == 2:
        return points
    points = points - points.mean(0)
    return torch.nn.functional.pad(points @ torch.linalg.svd(points, full_matrices=False).Vh.T, (0, 2))[:, :2]


def _mistakes(decoder: Decoder, images: Tensor, poses: Tensor, ranking: Tensor, labels: Tensor) -> Mistakes:
    wrong = (ranking[:, 0] != labels).nonzero()[:, 0]
    if not len(wrong):
        return Mistakes(0, 0, {}, torch.zeros(0))
    shown = wrong[:_MISTAKES_DRAWN]
    choices = {"first": ranking[shown, 0], "second": ranking[shown, 1], "true": labels[shown]}
    rows = [decoder.target(images[shown]), *(decoder(poses[shown], choice) for choice in choices.values())]
    return Mistakes(len(wrong), int((ranking[wrong, 1] == labels[wrong]).sum()), choices, torch.stack(rows).cpu())


@torch.no_grad()
def decode_capsules(model: Classifier, images: Tensor, labels: Tensor | None) -> Decoding | None:
    decoder = model.decoder
    if decoder is None:
        return None
    outputs = [model.run(part)[:3] for part in images.split(32)]
    ranking = torch.cat([logits for logits, _, _ in outputs]).argsort(1, descending=True)
    poses = torch.cat([part for _, _, part in outputs if part is not None])
    predicted = ranking[:, 0]
    return Decoding(
        *_most_visible_dimensions(decoder, poses, predicted),
        _project_to_plane(poses[range(len(poses)), predicted].cpu()),
        poses.shape[2] != 2,
        predicted.cpu(),
        None if labels is None else _mistakes(decoder, images, poses, ranking, labels.to(ranking.device)),
    )
