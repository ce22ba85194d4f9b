"""Whether each attribution method is true to the model, what it costs, and where it looks."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from capsnets.explain import attribute, deletion_curve, insertion_curve
from capsnets.explain.faithfulness import area, randomised, rank_correlation
from capsnets.explain.methods import MODEL_FREE
from capsnets.explain.trace import has_capsules
from capsnets.models import Classifier
from capsnets.models.base import border_mask
from datamodules import read_image
from datamodules.reading.files import mask_of
from experiments.reporting import explanation_plots
from experiments.reporting.page import Picture, Table, number, percent
from experiments.run import Run
from experiments.settings import as_list

log = logging.getLogger(__name__)

BATCH = 16
_RANDOMISED_IMAGES = 64


def main_method(model: Classifier) -> str:
    return "relevance_path" if has_capsules(model) else "integrated_gradients"


def _maps(model: Classifier, images: Tensor, classes: Tensor, method: str, rule: str) -> Tensor:
    batches = zip(images.split(BATCH), classes.split(BATCH), strict=True)
    return torch.cat([attribute(model, part, targets, method, rule) for part, targets in batches])


def measure_faithfulness(run: Run, model: Classifier, images: Tensor) -> dict[str, Tensor]:
    """Returns each method's maps and mean curves, as arrays to save."""
    settings = run.config["explain"]
    steps, baseline = settings["steps"], settings["baseline"]
    methods = [method for method in as_list(settings["methods"]) if method != "relevance_path" or has_capsules(model)]
    with torch.no_grad():
        classes = torch.cat([model(part).argmax(1) for part in images.split(BATCH)])
    scrambled, few = randomised(model), slice(_RANDOMISED_IMAGES)
    arrays: dict[str, Tensor] = {}
    curves, rows = {}, []
    torch.manual_seed(run.config["seed"])
    for method in methods:
        log.info(f"Measuring {method} on {len(images):,} images.")
        _maps(model, images[:1], classes[:1], method, settings["rule"])  # imports and compiles
        start = time.perf_counter()
        maps = _maps(model, images, classes, method, settings["rule"])
        maps.cpu()  # waits for a GPU
        metrics = {"seconds_per_image": (time.perf_counter() - start) / len(images)}
        batches = list(zip(*(part.split(2 * BATCH) for part in (images, maps, classes)), strict=True))
        deletion, insertion = (
            torch.cat([curve(model, x, heat, y, steps, baseline) for x, heat, y in batches]).cpu()
            for curve in (deletion_curve, insertion_curve)
        )
        metrics |= {"deletion_auc": float(area(deletion).mean()), "insertion_auc": float(area(insertion).mean())}
        if method not in MODEL_FREE:
            unlearned = _maps(scrambled, images[few], classes[few], method, settings["rule"])
            blind = deletion_curve(model, images[few], unlearned, classes[few], steps, baseline).cpu()
            metrics["randomised_deletion_rise"] = float((area(blind) - area(deletion[few])).mean())
            metrics["randomised_correlation"] = float(rank_correlation(maps[few], unlearned, images[few]).nanmean())
        run.add_metrics({f"explain/{method}/{name}": value for name, value in metrics.items()})
        curves[method] = deletion.mean(0), insertion.mean(0)
        arrays |= {f"{method}_maps": maps, f"{method}_deletion": deletion, f"{method}_insertion": insertion}
        shown = "deletion_auc", "insertion_auc", "randomised_deletion_rise", "randomised_correlation"
        scores = [number(metrics.get(key)) for key in shown]
        rows.append([method, *scores, number(1000 * metrics["seconds_per_image"], 2)])
    header = ["Method", "Deletion area ↓", "Insertion area ↑", "Shuffled: deletion rise ↑", "Shuffled: correlation ↓"]
    caption = (
        f"On {len(images):,} images, for the predicted class, against a {baseline} baseline. "
        "A method that cannot beat random, edges and intensity says nothing about the model. Nor does one whose "
        f"map stays as good, or stays the same, when the weights are shuffled (on {len(images[few])} images)."
    )
    if rows:
        figure = Picture("faithfulness", explanation_plots.faithfulness(curves), "Means over the images.")
        run.page.add(
            "Are the explanations true?", Table("faithfulness", [*header, "ms an image"], rows, caption), figure
        )
    return arrays


def measure_focus(run: Run, maps: Tensor, paths: Sequence[Path] | None) -> None:
    """The share of relevance on the border, and inside the masks that lie beside the images."""
    shares = maps.cpu().relu() + 1e-30
    shares, size = shares / shares.sum((1, 2), keepdim=True), maps.shape[-1]
    regions = {"border": (shares, border_mask(size).float())}
    masks = {index: mask for index, path in enumerate(paths or []) if (mask := mask_of(path))}
    if masks:
        inside = torch.cat([read_image(mask, size) for mask in masks.values()]).float()
        regions["mask"] = shares[list(masks)], inside / inside.amax((1, 2), keepdim=True).clamp_min(1)
    rows = []
    for name, (relevance, region) in regions.items():
        share, extent = float((relevance * region).sum((1, 2)).mean()), float(region.mean())
        run.add_metrics({f"explain/{name}_share": share, f"explain/{name}_area": extent})
        title = "Border: the outer eighth of each side" if name == "border" else "Inside the masks"
        rows.append([title, f"{len(relevance):,}", percent(share), percent(extent)])
    caption = (
        "Relevance on the border, or outside the masks, suggests a shortcut such as a scanner's marks. "
        "experiment=shortcut_audit tests that directly."
    )
    header = ["Region", "Images", "Share of relevance", "Share of area"]
    run.page.add("Where the model looks", Table("focus", header, rows, caption))
