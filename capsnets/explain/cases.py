"""Single decisions explained: the frame that each is shown by, and its raw arrays."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.checks import require_choice
from capsnets.explain.assessment import BATCH, main_method
from capsnets.explain.deciding_parts import Part, deciding_parts
from capsnets.explain.diagnosis import diagnose
from capsnets.explain.explanation import Explanation
from capsnets.explain.heatmaps import frame_heatmaps, shown_heatmaps
from capsnets.explain.outlines import Outline, outline_of
from capsnets.explain.relevance import DEFAULT_RULE, relevance_path
from capsnets.explain.remembering import remembered_features
from capsnets.explain.trace import device_of, has_capsules
from capsnets.explain.volumes import SliceMaps, has_volume
from capsnets.formats.atomic import write_atomically
from capsnets.models import Classifier
from capsnets.predictions import Predictions
from capsnets.samples import is_pooled
from capsnets.targets.base import Target
from datamodules.columns import SAMPLE
from datamodules.load.stream import ReadSample, read_batches
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.progress import progress
from datamodules.read.image import content_box

_LARGEST_DRAWN = 320
_FRAMES_ON_A_BACKBONE = 4


class Answering(Protocol):
    """This is what explanations need of a Predictor."""

    models: list[Classifier]
    target: Target

    def answer(self, samples: Sequence[ReadSample]) -> tuple[pd.DataFrame, pd.DataFrame | None]: ...


@dataclass
class Cases:
    images: Tensor  # the frame that each sample is shown by
    samples: Sequence[ReadSample]
    shares: Sequence[np.ndarray]  # of each sample's frames, in the class that is explained
    answers: pd.DataFrame
    labels: Tensor | None = None
    private: bool = True

    @classmethod
    def read(cls, predictor: Answering, samples: Sequence[ReadSample], target: int | None) -> "Cases":
        """Each sample is shown by its frame with the largest share in the class that is explained."""
        answers, frames = predictor.answer(samples)
        shares = [np.ones(1)] * len(samples)
        if frames is not None:
            of_all = frames["share" if target is None else f"share_{predictor.target.names[target]}"].to_numpy()
            starts = np.cumsum([0, *(len(sample.pixels) for sample in samples)])
            shares = np.split(of_all, starts[1:-1])
            rows = starts[:-1] + [part.argmax() for part in shares]
            chosen = frames.loc[rows, [SAMPLE, "frame", "plane"]].assign(share=of_all[rows], frames=np.diff(starts))
            answers = pd.concat(
                [answers.assign(path=frames["path"][rows].to_numpy()), chosen.set_axis(answers.index)], axis=1
            )
        pixels = np.stack([sample.pixels[part.argmax()] for sample, part in zip(samples, shares, strict=True)])
        return cls(torch.from_numpy(pixels) / 255, samples, shares, answers)

    @classmethod
    def joined(cls, parts: Sequence["Cases"]) -> "Cases":
        return cls(
            torch.cat([part.images for part in parts]),
            [sample for part in parts for sample in part.samples],
            [shares for part in parts for shares in part.shares],
            pd.concat([part.answers for part in parts], ignore_index=True),
        )

    @classmethod
    def of(cls, predictor: Answering, subset: Subset, target: int | None) -> "Cases":
        leads = progress(subset.leads, "Predicting", unit=subset.manifest.unit[:-1])
        batches = batches_for(predictor.models[0], subset.manifest, leads)
        cases = cls.joined([cls.read(predictor, batch, target) for batch in batches])
        return replace(cases, labels=subset.labels, private=not subset.manifest.public)

    @property
    def places(self) -> list[int]:
        """Each shown frame has this place in its sample."""
        return [int(shares.argmax()) for shares in self.shares]

    @property
    def names(self) -> list[str]:
        return [str(sample.places[place]["path"]) for sample, place in zip(self.samples, self.places, strict=True)]

    def original(self, index: int) -> tuple[Tensor, tuple[slice, slice]]:
        """The picture as stored, at a size fit for a report, and the part of the model's square that it fills."""
        reader = self.samples[index].manifest.reader
        picture = self.samples[index].frame(self.places[index]).picture(reader).copy()
        box = content_box(*picture.size, self.images.shape[-1], reader.resize)
        picture.thumbnail((_LARGEST_DRAWN, _LARGEST_DRAWN))
        return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1) / 255, box

    def part(self, start: int, stop: int) -> "Cases":
        rows = slice(start, stop)
        labels = None if self.labels is None else self.labels[rows]
        return Cases(self.images[rows], self.samples[rows], self.shares[rows], self.answers[rows], labels, self.private)

    def batches(self, model: Classifier) -> Iterator["Cases"]:
        size = _frames_at_once(model)
        return (self.part(start, start + size) for start in range(0, len(self.images), size))

    @cached_property
    def outlines(self) -> dict[int, Outline]:
        """The samples that have a mask are known by their place."""
        return {index: found for index, found in enumerate(map(outline_of, self.samples, self.places)) if found}

    def slice_maps(
        self, models: Sequence[Classifier], index: int, explained: int, method: str | None, rule: str
    ) -> SliceMaps | None:
        """Returns None for a sample without a volume."""
        if not has_volume(sample := self.samples[index]):
            return None
        return SliceMaps.of(sample, frame_heatmaps(models, sample, self.shares[index], explained, method, rule))


def _frames_at_once(model: Classifier) -> int:
    """A backbone fills a CPU with a few frames, and the progress shows sooner."""
    return _FRAMES_ON_A_BACKBONE if model.has_grid and device_of(model).type == "cpu" else BATCH


def batches_for(model: Classifier, manifest: Manifest, leads: Iterable[int]) -> Iterator[list[ReadSample]]:
    return read_batches(manifest, leads, *model.input, _frames_at_once(model))


def target_index(classes: Sequence[str], target: object) -> int | None:
    if target is None:
        return None
    require_choice("explain.target", str(target), classes)
    return classes.index(str(target))


def explain_samples(
    predictor: Answering,
    manifest: Manifest,
    leads: np.ndarray,
    target: str | None,
    method: str | None = None,
    in_full: bool = True,
) -> Explanation:
    """See `Predictor.explain`. Only `in_full` adds the volumes and the parts."""
    index, models = target_index(predictor.target.explained, target), predictor.models
    pictures: list[Tensor] = []
    heatmaps: list[Tensor] = []
    slices: list[SliceMaps | None] = []
    parts: list[list[Part]] = []
    targets, tables = [], []
    with remembered_features(models):
        for batch in batches_for(models[0], manifest, progress(leads, "Explaining", unit=manifest.unit[:-1])):
            cases = Cases.read(predictor, batch, index)
            tables.append(cases.answers)
            chosen = predictor.target.leading(tables[-1]).tolist() if index is None else [index] * len(batch)
            for place, heatmap in enumerate(shown_heatmaps(models, batch, cases.places, chosen, method)):
                picture, box = cases.original(place)
                pictures.append(picture)
                heatmaps.append(heatmap[box])
                of_slices = in_full and cases.slice_maps(models, place, chosen[place], method, DEFAULT_RULE)
                slices.append(of_slices or None)
                named = deciding_parts(models[0], batch[place], cases.places[place], chosen[place]) if in_full else []
                parts.append([part.within(box) for part in named])
            targets += [predictor.target.names[number] for number in chosen]
    answers = pd.concat(tables, ignore_index=True)
    return Explanation(
        pictures, heatmaps, targets, answers, method or main_method(models[0]), predictor.target, slices, parts
    )


def explain_batch(predictor: Answering, cases: Cases, target: int | None, rule: str) -> dict[str, Tensor]:
    model, images, answers = predictor.models[0], cases.images, cases.answers
    leading = torch.tensor(predictor.target.leading(answers)).long()
    classes = leading if target is None else torch.full_like(leading, target)
    arrays = {
        "probabilities": torch.tensor(Predictions(predictor.target, answers).probabilities),
        "ood": torch.tensor(answers["ood"].tolist()),
    }
    arrays |= {"predictions": leading, "targets": classes}
    arrays |= {"frames": torch.tensor(answers["frame"].tolist())} if is_pooled(model) else {}
    shown = predictor.models, cases.samples, cases.places, classes.tolist()
    if not has_capsules(model) or predictor.target.is_signed:
        return arrays | {"heatmaps": shown_heatmaps(*shown, rule=rule)}
    path = relevance_path(model, images, classes, rule)
    diagnosis = diagnose(model, images)
    maps = shown_heatmaps(*shown, rule=rule, first=path)
    arrays |= {"heatmaps": maps, "presence": diagnosis.presence, "agreement": diagnosis.agreement}
    return arrays | {f"relevance_{name}": level.relevance for name, level in path.levels.items()}


def save_arrays(path: Path, arrays: dict[str, Tensor]) -> None:
    buffer = io.BytesIO()
    content = {name: value.cpu().numpy() for name, value in arrays.items()}
    np.savez_compressed(buffer, **content)  # type: ignore[arg-type]
    write_atomically(path, buffer.getbuffer())
