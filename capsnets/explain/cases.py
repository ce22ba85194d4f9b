"""Single decisions explained: the raw arrays, and a record of each image that a report draws."""

import io
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.checks import require_choice
from capsnets.explain.assessment import BATCH, main_method
from capsnets.explain.diagnosis import diagnose
from capsnets.explain.explanation import Explanation
from capsnets.explain.methods import attribute
from capsnets.explain.relevance import DEFAULT_RULE, Level, relevance_path
from capsnets.explain.trace import has_capsules
from capsnets.formats.atomic import write_atomically
from capsnets.models import Classifier
from capsnets.predictions import Predictions
from capsnets.samples import is_pooled
from capsnets.targets.base import Target
from datamodules.columns import SAMPLE
from datamodules.load.stream import ReadSample, describe_frame, read_batches
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.progress import progress
from datamodules.read.depth import UnreadableImage
from datamodules.read.files import mask_of
from datamodules.read.image import ImageReader, content_box
from datamodules.read.unread import UnreadScan

log = logging.getLogger(__name__)

_ALTERNATIVES = 3
_LARGEST_DRAWN = 320


class Answering(Protocol):
    """This is what explanations need of a Predictor."""

    models: list[Classifier]
    target: Target

    def answer(self, samples: Sequence[ReadSample]) -> tuple[pd.DataFrame, pd.DataFrame | None]: ...


@dataclass
class Cases:
    images: Tensor
    inputs: Sequence[UnreadScan]
    reader: ImageReader
    answers: pd.DataFrame
    labels: Tensor | None = None
    private: bool = True

    @classmethod
    def read(cls, predictor: Answering, samples: Sequence[ReadSample], target: int | None) -> "Cases":
        """Each sample is shown by its frame with the largest share in the class that is explained."""
        answers, frames = predictor.answer(samples)
        places = [0] * len(samples)
        if frames is not None:
            shares = frames["share" if target is None else f"share_{predictor.target.names[target]}"].to_numpy()
            starts = np.cumsum([0, *(len(sample.pixels) for sample in samples)])
            places = [int(shares[start:stop].argmax()) for start, stop in itertools.pairwise(starts)]
            rows = starts[:-1] + places
            chosen = frames.loc[rows, [SAMPLE, "frame", "plane"]].assign(share=shares[rows], frames=np.diff(starts))
            answers = pd.concat(
                [answers.assign(path=frames["path"][rows].to_numpy()), chosen.set_axis(answers.index)], axis=1
            )
        shown = list(zip(samples, places, strict=True))
        images = torch.from_numpy(np.stack([sample.pixels[place] for sample, place in shown])) / 255
        return cls(images, [sample.frame(place) for sample, place in shown], samples[0].manifest.reader, answers)

    @classmethod
    def joined(cls, parts: Sequence["Cases"]) -> "Cases":
        answers = pd.concat([part.answers for part in parts], ignore_index=True)
        inputs = [image for part in parts for image in part.inputs]
        return cls(torch.cat([part.images for part in parts]), inputs, parts[0].reader, answers)

    @classmethod
    def of(cls, predictor: Answering, subset: Subset, target: int | None) -> "Cases":
        batches = read_batches(subset.manifest, subset.leads, *predictor.models[0].input)
        cases = cls.joined([cls.read(predictor, batch, target) for batch in batches])
        return replace(cases, labels=subset.labels, private=not subset.manifest.public)

    def original(self, index: int) -> tuple[Tensor, tuple[slice, slice]]:
        """The picture as stored, at a size fit for a report, and the part of the model's square that it fills."""
        picture = self.inputs[index].picture(self.reader).copy()
        box = content_box(*picture.size, self.images.shape[-1], self.reader.resize)
        picture.thumbnail((_LARGEST_DRAWN, _LARGEST_DRAWN))
        return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1) / 255, box

    def part(self, start: int, stop: int) -> "Cases":
        labels = None if self.labels is None else self.labels[start:stop]
        answers = self.answers[start:stop]
        return replace(
            self, images=self.images[start:stop], inputs=self.inputs[start:stop], labels=labels, answers=answers
        )

    def batches(self) -> Iterator["Cases"]:
        return (self.part(start, start + BATCH) for start in range(0, len(self.images), BATCH))

    def masks(self) -> dict[int, Tensor]:
        """By the image's place, where one lies beside it."""
        masks = {}
        for index, image in enumerate(self.inputs):
            if image.path and (file := next(iter(image.masks), None) or mask_of(image.path)):
                try:
                    masks[index] = ImageReader(resize=self.reader.resize).read(file, self.images.shape[-1], 1)
                except UnreadableImage as error:
                    log.warning(f"The mask {file} cannot be read, and is left out: {error}.")
        return masks


@dataclass
class Capsules:
    """What only a capsule network can say of a decision."""

    measures: dict[int, tuple[float, float, float, str]]  # by class: likelihood, presence, agreement, verdict
    levels: dict[str, Level]


@dataclass
class Case:
    name: str
    image: Tensor
    original: Tensor
    mask: Tensor | None
    label: str | None
    answer: str  # in words
    frame: str  # which one is shown, where the sample has several
    target: int
    is_ood: bool
    probabilities: dict[int, float]  # of the leading classes and the target
    method: str
    heatmaps: dict[int, Tensor]
    features: dict[str, Tensor]
    capsules: Capsules | None


def target_index(classes: Sequence[str], target: object) -> int | None:
    if target is None:
        return None
    require_choice("explain.target", str(target), classes)
    return classes.index(str(target))


def heatmaps_of(
    models: Sequence[Classifier], images: Tensor, classes: Tensor, method: str | None = None, rule: str = DEFAULT_RULE
) -> Tensor:
    """An ensemble's map is the mean of its members' maps, each scaled alike."""
    maps = torch.stack([attribute(model, images, classes, method or main_method(model), rule) for model in models])
    scales = maps.abs().mean((2, 3), keepdim=True).clamp_min(1e-20)
    return maps[0] if len(maps) == 1 else (maps / scales * scales.mean(0)).mean(0)


def explain_samples(
    predictor: Answering, manifest: Manifest, leads: np.ndarray, target: str | None, method: str | None = None
) -> Explanation:
    """See `Predictor.explain`."""
    index = target_index(predictor.target.names, target)
    pictures: list[Tensor] = []
    heatmaps: list[Tensor] = []
    targets, tables = [], []
    channels, size = predictor.models[0].input
    for batch in read_batches(manifest, progress(leads, "Explaining", unit=manifest.unit[:-1]), channels, size, BATCH):
        cases = Cases.read(predictor, batch, index)
        tables.append(cases.answers)
        chosen = predictor.target.leading(tables[-1]).tolist() if index is None else [index] * len(batch)
        for place, heatmap in enumerate(heatmaps_of(predictor.models, cases.images, torch.tensor(chosen), method)):
            picture, box = cases.original(place)
            pictures.append(picture)
            heatmaps.append(heatmap[box])
        targets += [predictor.target.names[number] for number in chosen]
    return Explanation(
        pictures,
        heatmaps,
        targets,
        pd.concat(tables, ignore_index=True),
        method or main_method(predictor.models[0]),
        predictor.target.describe_answer,
    )


def explain_batch(
    predictor: Answering, images: Tensor, answers: pd.DataFrame, target: int | None, rule: str
) -> dict[str, Tensor]:
    model = predictor.models[0]
    leading = torch.tensor(predictor.target.leading(answers)).long()
    classes = leading if target is None else torch.full_like(leading, target)
    arrays = {
        "probabilities": torch.from_numpy(Predictions(predictor.target, answers).probabilities),
        "ood": torch.tensor(answers["ood"].tolist()),
    }
    arrays |= {"predictions": leading, "targets": classes}
    arrays |= {"frames": torch.tensor(answers["frame"].tolist())} if is_pooled(model) else {}
    classes = classes.to(images.device)
    if not has_capsules(model):
        return arrays | {"heatmaps": heatmaps_of(predictor.models, images, classes)}
    path = relevance_path(model, images, classes, rule)
    diagnosis = diagnose(model, images)
    maps = path.heatmap if len(predictor.models) == 1 else heatmaps_of(predictor.models, images, classes, rule=rule)
    arrays |= {"heatmaps": maps, "presence": diagnosis.presence, "agreement": diagnosis.agreement}
    return arrays | {f"relevance_{name}": level.relevance for name, level in path.levels.items()}


def save_arrays(path: Path, arrays: dict[str, Tensor]) -> None:
    buffer = io.BytesIO()
    content = {name: value.cpu().numpy() for name, value in arrays.items()}
    np.savez_compressed(buffer, **content)  # type: ignore[arg-type]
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
        is_matrix = len(parts) == 2
        is_vector = parts[0].ndim == 5
        maps[name] = (parts[1].sigmoid() if is_matrix else parts[0].norm(dim=-1) if is_vector else parts[0])[0]
    return {name: value.cpu() for name, value in maps.items()}


def _capsules(model: Classifier, image: Tensor, shown: Sequence[int], target: int, rule: str) -> Capsules:
    diagnosis = diagnose(model, image)
    with torch.no_grad():
        likelihoods = model.run(image).activations[0]
    presence, agreement = diagnosis.presence[0], diagnosis.agreement[0]
    measures = {
        k: (float(likelihoods[k]), float(presence[k]), float(agreement[k]), diagnosis.verdict(0, k)) for k in shown
    }
    levels = relevance_path(model, image, target, rule).levels
    return Capsules(measures, {name: level._replace(relevance=level.relevance.cpu()) for name, level in levels.items()})


def study_case(
    predictor: Answering, cases: Cases, index: int, answers: pd.DataFrame, arrays: dict[str, Tensor], rule: str
) -> Case:
    """Of an ensemble, the capsules and the feature maps are the first member's."""
    models, model, row = predictor.models, predictor.models[0], answers.iloc[index].to_dict()
    image = cases.images[index : index + 1]
    probabilities = arrays["probabilities"][index]
    target = int(arrays["targets"][index])
    shown = list(dict.fromkeys([*probabilities.argsort(descending=True)[:_ALTERNATIVES].tolist(), target]))
    method = main_method(model)
    heatmaps = heatmaps_of(models, image.expand(len(shown), -1, -1, -1), torch.tensor(shown), rule=rule)
    original, box = cases.original(index)
    return Case(
        name=Path(cases.inputs[index].name).name,
        image=image[0].cpu(),
        original=original,
        mask=mask[0][0][box] if (mask := cases.part(index, index + 1).masks()) else None,
        label=None if cases.labels is None else predictor.target.describe_label(cases.labels[index]),
        answer=row["prediction"] if len(predictor.target.questions) == 1 else predictor.target.describe_answer(row),
        frame=describe_frame(row),
        target=target,
        is_ood=bool(arrays["ood"][index]),
        probabilities={k: float(probabilities[k]) for k in shown},
        method=method,
        heatmaps=dict(zip(shown, heatmaps[:, *box].cpu(), strict=True)),
        features=_feature_maps(model, image),
        capsules=_capsules(model, image, shown, target, rule) if has_capsules(model) else None,
    )
