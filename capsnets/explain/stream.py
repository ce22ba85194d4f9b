"""Any number of images explained in a fixed amount of memory, with the arrays going to the disk."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from capsnets.explain.assessment import BATCH
from capsnets.explain.cases import Case, Cases, explain_batch, study_case, target_index
from capsnets.explain.pointing import FocusTally
from capsnets.formats.arrays import ArrayStream
from datamodules.inputs import InputImage, list_inputs, read_inputs
from datamodules.progress import progress

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor

log = logging.getLogger(__name__)


class InputImages:
    """Images read a batch at a time. `problems` says what was wrong with those that were skipped so far."""

    def __init__(self, predictor: "Predictor", data: Any) -> None:
        self.predictor = predictor
        self.inputs = list(list_inputs(data))
        self.problems: dict[str, str] = {}

    def __iter__(self) -> Iterator[Cases]:
        reader = self.predictor.reader
        for start in range(0, len(self.inputs), BATCH):
            batch = self.inputs[start : start + BATCH]
            images, errors = read_inputs(batch, reader, *self.predictor.input)
            self.problems |= {batch[at].name: f"{batch[at].name} cannot be read: {why}." for at, why in errors.items()}
            if images:
                yield Cases(torch.stack(list(images.values())), [batch[at] for at in images], reader)

    def first(self, count: int) -> Cases:
        """That many readable images, or all if there are fewer."""
        images: list[Tensor] = []
        inputs: list[InputImage] = []
        for batch in self:
            images += batch.images
            inputs += batch.inputs
            if len(images) >= count:
                break
        if not images:
            raise ValueError("\n".join(self.problems.values()))
        return Cases(torch.stack(images[:count]), inputs[:count], self.predictor.reader)


@dataclass
class Explained:
    """What stays in memory."""

    names: list[str] = field(default_factory=list)
    drawn: list[Case] = field(default_factory=list)
    focus: FocusTally = field(default_factory=FocusTally)


def explain_to_disk(
    predictor: "Predictor",
    batches: Iterable[Cases],
    total: int,
    drawn: int,
    target: str | None,
    rule: str,
    folder: Path,
) -> Explained:
    """Write explanations.npz, or explanations.partial.npz if the run is stopped, and study the first `drawn` images."""
    model = predictor.models[0]
    device = next(model.parameters()).device
    index = target_index(model.classes, target)
    log.info(f"Explaining {total:,} image{'s' * (total != 1)}.")
    result = Explained()

    def save(name: str) -> None:
        texts = {"names": result.names[: stream.rows], "classes": model.classes}
        stream.save(name, {key: np.array(value, dtype=str) for key, value in texts.items()})

    with ArrayStream(folder) as stream:
        try:
            for cases in progress(batches, "Explaining", math.ceil(total / BATCH), unit="batch"):
                cases.images = cases.images.to(device)
                arrays = explain_batch(predictor, cases.images, index, rule)
                result.names += [image.name for image in cases.inputs]
                stream.append({name: value.cpu().numpy() for name, value in arrays.items()})
                result.focus.add(arrays["heatmaps"], cases.masks())
                for place in range(min(drawn - len(result.drawn), len(cases.images))):
                    result.drawn.append(study_case(predictor.models, cases, place, arrays, rule))
        except (KeyboardInterrupt, SystemExit):
            if stream.rows:
                with suppress(OSError):
                    save("explanations.partial.npz")
                    log.warning(f"Stopped. The first {stream.rows:,} images are in {folder}/explanations.partial.npz.")
            raise
        save("explanations.npz")
    return result
