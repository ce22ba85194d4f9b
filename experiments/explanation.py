"""Single decisions explained: the raw arrays, and a section of the report for each image."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from capsnets.checkpoint import write_atomically
from capsnets.checks import require_choice
from capsnets.explain import attribute, diagnose, relevance_path
from capsnets.explain.trace import has_capsules
from capsnets.models import Classifier
from capsnets.uncertainty import Predictor
from datamodules.reading.image import decode
from experiments.measuring.faithfulness import BATCH, main_method
from experiments.reporting import explanation_plots
from experiments.reporting.page import Page, Picture, Table, number, percent

_ALTERNATIVES = 3
_LARGEST_DRAWN = 320


@dataclass
class Cases:
    images: Tensor
    names: Sequence[str]
    paths: Sequence[Path] | None = None
    labels: Tensor | None = None
    private: bool = True
    bit_depth: int | None = None

    def original(self, index: int) -> Tensor:
        """The picture as stored, at a size fit for a report."""
        if self.paths is None:
            return self.images[index].cpu()
        picture = decode(self.paths[index], self.bit_depth)
        picture.thumbnail((_LARGEST_DRAWN, _LARGEST_DRAWN))
        return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1) / 255


def target_index(model: Classifier, target: object) -> int | None:
    if target is None:
        return None
    require_choice("explain.target", str(target), model.classes)
    return model.classes.index(str(target))


def _explain_batch(predictor: Predictor, images: Tensor, target: int | None, rule: str) -> dict[str, Tensor]:
    model, prediction = predictor.models[0], predictor(images)
    classes = prediction.classes if target is None else torch.full_like(prediction.classes, target)
    arrays = {"probabilities": prediction.probabilities, "ood": prediction.ood, "targets": classes}
    classes = classes.to(images.device)
    if not has_capsules(model):
        return arrays | {"heatmaps": attribute(model, images, classes, main_method(model))}
    path, diagnosis = relevance_path(model, images, classes, rule), diagnose(model, images)
    arrays |= {"heatmaps": path.heatmap, "presence": diagnosis.presence, "agreement": diagnosis.agreement}
    return arrays | {f"relevance_{name}": level.relevance for name, level in path.levels.items()}


def explain_cases(predictor: Predictor, images: Tensor, target: int | None, rule: str) -> dict[str, Tensor]:
    batches = [_explain_batch(predictor, part, target, rule) for part in images.split(BATCH)]
    return {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}


def save_arrays(path: Path, arrays: dict[str, Tensor], **texts: Sequence[str]) -> None:
    buffer = io.BytesIO()
    content = {name: value.cpu().numpy() for name, value in arrays.items()}
    np.savez_compressed(buffer, **content, **{name: np.array(value, dtype=str) for name, value in texts.items()})  # type: ignore[arg-type]
    write_atomically(path, buffer.getbuffer())


@torch.no_grad()
def _feature_maps(model: Classifier, image: Tensor) -> dict[str, Tensor]:
    """Convolutions' channels, and each capsule type's activation."""
    maps = {}
    features = model.encode(image)
    layers = model.classify(features).layers
    if "stem" not in layers:  # a vector network's stem ends in its primary capsules, so show what comes before
        for name, module in model.stem.named_modules():
            if isinstance(module, torch.nn.ReLU):
                hook = module.register_forward_hook(
                    lambda _, __, out, name=name: maps.update({f"stem {name}": out[0].permute(1, 2, 0)})
                )
                model.encode(image)
                hook.remove()
    for name, parts in layers.items():
        is_matrix, is_vector = len(parts) == 2, parts[0].ndim == 5
        maps[name] = (parts[1].sigmoid() if is_matrix else parts[0].norm(dim=-1) if is_vector else parts[0])[0]
    return {name: value.cpu() for name, value in maps.items()}


def draw_case(page: Page, model: Classifier, cases: Cases, index: int, arrays: dict[str, Tensor], rule: str) -> None:
    image, probabilities, names = cases.images[index : index + 1], arrays["probabilities"][index], model.classes
    target, leading = int(arrays["targets"][index]), probabilities.argsort(descending=True)[:_ALTERNATIVES].tolist()
    shown = list(dict.fromkeys([*leading, target]))
    section, key, private = f"{index + 1}. {cases.names[index]}", f"case{index + 1}", cases.private
    truth = "" if cases.labels is None else f" The true class is {names[cases.labels[index]]}."
    strange = " The image is flagged as out of distribution, so do not trust this." if arrays["ood"][index] else ""
    page.add(section, f"Predicted: {names[leading[0]]}.{truth}{strange}")

    method = main_method(model)
    maps = {
        f"{rank}. {names[k][:16]}": attribute(model, image, k, method, rule)[0].cpu() for rank, k in enumerate(shown, 1)
    }
    caption = f"The pixels that speak for each class, by {method.replace('_', ' ')}."
    page.add(
        section, Picture(f"{key}/heatmaps", explanation_plots.heatmaps(cases.original(index), maps), caption, private)
    )

    header, rows = ["Class", "Probability"], [[names[k], percent(float(probabilities[k]))] for k in shown]
    if not has_capsules(model):
        page.add(section, Table(key, header, rows, private=True))
    else:
        diagnosis = diagnose(model, image)
        with torch.no_grad():
            likelihoods = model.run(image).activations[0]
        for row, k in zip(rows, shown, strict=True):
            measures = likelihoods[k], diagnosis.presence[0, k], diagnosis.agreement[0, k]
            row += [*(number(float(value), 2) for value in measures), diagnosis.verdict(0, k)]
        header += ["Capsule's likelihood", "Parts present", "Parts agree", "Verdict"]
        caption = "Presence and agreement are relative to the chosen class; the verdict names the larger shortfall."
        levels = relevance_path(model, image, target, rule).levels
        levels = {name: level._replace(relevance=level.relevance.cpu()) for name, level in levels.items()}
        graph = explanation_plots.part_whole(image[0].cpu(), levels, target, names[target])
        legend = "The most relevant capsules of each layer, the pixels that each sees, and what flows between them."
        page.add(
            section, Table(key, header, rows, caption, private=True), Picture(f"{key}/parts", graph, legend, private)
        )
    features = explanation_plots.feature_maps(_feature_maps(model, image))
    page.add(section, Picture(f"{key}/features", features, "The first feature maps of each layer.", private))
