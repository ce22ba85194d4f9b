"""What a report draws of one decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from capsnets.explain.assessment import main_method
from capsnets.explain.cases import Answering, Cases
from capsnets.explain.deciding_parts import Part, deciding_parts
from capsnets.explain.diagnosis import diagnose
from capsnets.explain.heatmaps import shown_heatmaps
from capsnets.explain.relevance import Level, relevance_path
from capsnets.explain.surround import field_of_view
from capsnets.explain.volumes import Plane, SliceMaps
from capsnets.models import Classifier
from capsnets.models.with_parts import parts_head_of
from capsnets.targets.base import Target
from datamodules.load.stream import ReadSample, describe_frame

_LISTED = 3
_LEAST_DRAWN = 0.1  # The map of a class that is less probable shows only the least bad place.
_FAINTEST_PREDICTED = 0.5
_PATTERNS = 6


@dataclass
class Capsules:
    """What only a capsule network can say of a decision."""

    measures: dict[int, tuple[float, float, float, str]]  # by class: likelihood, presence, agreement, verdict
    levels: dict[str, Level]
    weight: float  # in the answer, where a second head has the rest


@dataclass
class Case:
    name: str
    image: Tensor
    original: Tensor
    mask: Tensor | None
    label: str | None
    answer: str  # in words
    doubt: str  # why it is referred, if it is
    frame: str  # which one is shown, where the sample has several
    target: int
    is_ood: bool
    probabilities: dict[int, float]  # of the leading classes and the target
    method: str
    heatmaps: dict[int, Tensor]  # the target's first
    strengths: Sequence[float]  # of their colours
    planes: Sequence[Plane]  # through the peak of a volume
    features: dict[str, Tensor]
    capsules: Capsules | None
    parts: Sequence[Part]


def _main_patterns(maps: Tensor, image: Tensor) -> Tensor:
    """From [height, width, channels] to their principal components over the field of view.

    A single channel of a wide layer looks like noise, since each pattern is spread over many.
    """
    in_view = torch.nn.functional.adaptive_max_pool2d(field_of_view(image).float(), maps.shape[:2])[0] > 0
    cells = maps[in_view].float() - maps[in_view].float().mean(0)
    axes = torch.linalg.svd(cells, full_matrices=False).Vh[:_PATTERNS]
    patterns = torch.full((*in_view.shape, len(axes)), torch.nan)
    patterns[in_view] = cells @ axes.T
    return patterns


@torch.no_grad()
def _feature_maps(model: Classifier, image: Tensor) -> dict[str, Tensor]:
    """The main patterns in convolutions' channels, and in the capsule types' activations."""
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
        is_matrix = len(parts) == 2
        is_vector = parts[0].ndim == 5
        maps[name] = (parts[1].sigmoid() if is_matrix else parts[0].norm(dim=-1) if is_vector else parts[0])[0]
    grids = {name: value.cpu() for name, value in maps.items() if value.ndim == 3 and min(value.shape[:2]) > 1}
    return {name: _main_patterns(value, image.cpu()) for name, value in grids.items()}


def _capsules(model: Classifier, image: Tensor, listed: Sequence[int], target: int, rule: str) -> Capsules:
    diagnosis = diagnose(model, image)
    with torch.no_grad():
        likelihoods = model.run(image).activations[0]
    presence, agreement = diagnosis.presence[0], diagnosis.agreement[0]
    measures = {
        k: (float(likelihoods[k]), float(presence[k]), float(agreement[k]), diagnosis.verdict(0, k)) for k in listed
    }
    levels = relevance_path(model, image, target, rule).levels
    levels = {name: level._replace(relevance=level.relevance.cpu()) for name, level in levels.items()}
    weight = float(head.mix[0, target]) if (head := parts_head_of(model)) else 1.0
    return Capsules(measures, levels, weight)


def title_of(sample: ReadSample) -> str:
    """A sample is called by its own name and its patient's, and not after the one slice that is shown."""
    manifest, name = sample.manifest, Path(sample.name).name
    files = {Path(str(place["path"])).name for place in sample.places}
    if name in files and (others := len(files) - 1):  # Alone, the left eye's name could stand over the right eye.
        name += f" and {others:,} more file{'s' * (others > 1)}"
    patient = manifest.groups[sample.lead] if manifest.groups else None
    return f"{name} (patient {patient})" if patient and patient not in name else name


def _shown_frame(sample: ReadSample, place: int, row: dict) -> str:
    if not (said := describe_frame(row)):
        return ""
    sequence = sample.manifest.sequence_name(sample.origins[place][0])
    return f"{said}. It is in {Path(row['path']).name}" + f", of the sequence {sequence}" * bool(sequence)


def _answer(target: Target, row: dict, probability: float) -> str:
    """A class is given with the probability that stands over its map. Its confidence may be lower."""
    if target.is_signed or len(target.questions) > 1:
        return target.describe_answer(row)
    return f"{row['prediction']}, {target.describe_value(probability)}"


def _strengths(target: Target, row: dict, probabilities: Tensor, explained: int) -> dict[int, float]:
    """Returns how strongly each listed answer is drawn. A rare finding is predicted at a low probability."""
    called = {target.names.index(name) for name, _ in target.calls(row)}
    p = probabilities.tolist()

    def strength(k: int) -> float:
        if k == explained:
            return 1.0
        relative = p[k] / max(p)
        if k in called:
            return max(relative, _FAINTEST_PREDICTED)
        return relative if p[k] >= _LEAST_DRAWN else 0.0

    listed = sorted(range(len(p)), key=lambda k: (k not in called, -p[k]))[:_LISTED]
    return {k: strength(k) for k in (*listed, explained)}


def study_case(
    predictor: Answering, cases: Cases, index: int, arrays: dict[str, Tensor], rule: str, slices: SliceMaps | None
) -> Case:
    """Of an ensemble, the capsules, the parts and the feature maps are the first member's."""
    models, model, row = predictor.models, predictor.models[0], cases.answers.iloc[index].to_dict()
    sample, place, outline = cases.samples[index], cases.places[index], cases.outlines.get(index)
    image = cases.images[index : index + 1]
    probabilities = arrays["probabilities"][index, : len(predictor.target.explained)]
    target = int(arrays["targets"][index])
    strengths = _strengths(predictor.target, row, probabilities, target)
    listed = list(strengths)
    heatmaps = {target: arrays["heatmaps"][index]}
    if rivals := [k for k in listed if k != target and strengths[k]]:
        maps = shown_heatmaps(models, [sample] * len(rivals), [place] * len(rivals), rivals, rule=rule)
        heatmaps |= zip(rivals, maps, strict=True)
    original, box = cases.original(index)
    return Case(
        name=title_of(sample),
        image=image[0].cpu(),
        original=original,
        mask=outline.inside[box] if outline else None,
        label=None if cases.labels is None else predictor.target.describe_label(cases.labels[index]),
        answer=_answer(predictor.target, row, float(probabilities[int(arrays["predictions"][index])])),
        doubt=predictor.target.describe_doubt(row) if row["refer"] and not row["ood"] else "",
        frame=_shown_frame(sample, place, row),
        target=target,
        is_ood=bool(arrays["ood"][index]),
        probabilities={k: float(probabilities[k]) for k in listed},
        method=main_method(model),
        heatmaps={k: heatmap[box].cpu() for k, heatmap in heatmaps.items()},
        strengths=[strengths[k] for k in heatmaps],
        planes=slices.planes(sample.origins[place][0], outline is not None) if slices else (),
        features=_feature_maps(model, image),
        capsules=_capsules(model, image, listed, target, rule) if "presence" in arrays else None,
        parts=deciding_parts(model, sample, place, target),
    )
