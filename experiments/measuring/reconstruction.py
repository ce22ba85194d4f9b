"""Figures 5, 6 and 7 of the relevance-path paper, for a model with a decoder."""

import torch
from torch import Tensor

from capsnets.layers.decoder import Decoder
from capsnets.models import Classifier
from experiments.reporting import explanation_plots
from experiments.reporting.page import Picture
from experiments.run import Run

_SECTION = "What the class capsules hold"
_OFFSETS = torch.arange(-5, 6) / 20
_ROWS, _MISTAKES_DRAWN = 8, 11


def _vary(decoder: Decoder, poses: Tensor, label: Tensor) -> Tensor:
    """[dimensions, offsets, channels, height, width] for one image's poses [classes, dimensions]."""
    dimensions = poses.shape[1]
    steps = (torch.eye(dimensions)[:, None, None] * _OFFSETS[:, None, None]).to(poses)
    varied = (poses + steps).flatten(0, 1)
    return decoder(varied, label.expand(len(varied))).unflatten(0, (dimensions, -1)).cpu()


def _dimensions(decoder: Decoder, poses: Tensor, predicted: Tensor) -> bytes:
    rows, names = [], []
    per_image = min(poses.shape[2], _ROWS // 2)
    for index in range(min(len(poses), _ROWS // per_image)):
        drawings = _vary(decoder, poses[index], predicted[index])
        effect = (drawings[:, 0] - drawings[:, -1]).abs().flatten(1).sum(1)
        for dimension in effect.topk(per_image).indices.sort().values.tolist():
            rows.append(drawings[dimension])
            names.append(f"dim {dimension + 1}")
    return explanation_plots.image_grid(torch.stack(rows), names, [[f"{offset:+.2f}" for offset in _OFFSETS]])


def _scatter(poses: Tensor, predicted: Tensor, classes: list[str]) -> bytes:
    points, axis = poses[range(len(poses)), predicted].cpu(), "dimension"
    if points.shape[1] != 2:
        points, axis = points - points.mean(0), "principal component"
        points = torch.nn.functional.pad(points @ torch.linalg.svd(points, full_matrices=False).Vh.T, (0, 2))[:, :2]
    return explanation_plots.capsule_scatter(points, predicted.cpu(), classes, axis)


@torch.no_grad()
def draw_reconstructions(run: Run, model: Classifier, images: Tensor, labels: Tensor | None, private: bool) -> None:
    decoder = model.decoder
    if decoder is None:
        return
    outputs = [model.run(part)[:3] for part in images.split(32)]
    ranking = torch.cat([logits for logits, _, _ in outputs]).argsort(1, descending=True)
    poses = torch.cat([part for _, _, part in outputs if part is not None])
    varied = "The detected class capsule, redrawn as each of its most telling dimensions moves by the amount above."
    overlap = "The detected class capsule of each image. Where classes overlap, mistakes are likely."
    run.page.add(
        _SECTION,
        Picture("dimensions", _dimensions(decoder, poses, ranking[:, 0]), varied, private),
        Picture("capsules", _scatter(poses, ranking[:, 0], model.classes), overlap),
    )
    if labels is None:
        return
    wrong = (ranking[:, 0] != labels).nonzero()[:, 0]
    second = int((ranking[wrong, 1] == labels[wrong]).sum())
    run.add_metrics(
        {"explain/mistakes": len(wrong), "explain/true_class_second": second / len(wrong) if len(wrong) else None}
    )
    if not len(wrong):
        run.page.add(_SECTION, f"None of these {len(images):,} images is misclassified.")
        return
    shown = wrong[:_MISTAKES_DRAWN]
    choices = {"first": ranking[shown, 0], "second": ranking[shown, 1], "true": labels[shown]}
    rows = [decoder.target(images[shown]), *(decoder(poses[shown], choice) for choice in choices.values())]
    titles = [[""] * len(shown), *([model.classes[label] for label in choice] for choice in choices.values())]
    figure = explanation_plots.image_grid(torch.stack(rows).cpu(), ["image", *choices], titles)
    caption = (
        f"Misclassified images, redrawn from the first, the second and the true class. The true class came second "
        f"in {second} of the {len(wrong)} mistakes among {len(images):,} images."
    )
    run.page.add(_SECTION, Picture("mistakes", figure, caption, private))
