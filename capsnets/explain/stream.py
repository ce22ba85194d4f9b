"""Any number of images explained in a fixed amount of memory, with the arrays going to the disk."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from capsnets.explain.assessment import BATCH
from capsnets.explain.cases import Answering, Case, Cases, explain_batch, study_case, target_index
from capsnets.explain.pointing import FocusTally
from capsnets.formats.arrays import ArrayStream
from datamodules.load.stream import read_batches
from datamodules.manifest import Manifest
from datamodules.progress import progress

log = logging.getLogger(__name__)


class InputImages:
    """Images read a batch at a time. `problems` says what was wrong with those that were skipped so far."""

    def __init__(self, predictor: Answering, manifest: Manifest, leads: np.ndarray, target: int | None) -> None:
        self.predictor, self.manifest, self.leads, self.target = predictor, manifest, leads, target
        self.problems: dict[str, str] = {}

    def __iter__(self) -> Iterator[Cases]:
        channels, size = self.predictor.models[0].input
        for batch in read_batches(self.manifest, self.leads, channels, size, BATCH):
            errors = {sample.name: sample.error for sample in batch if sample.error}
            self.problems |= {name: f"{name} cannot be read: {why}." for name, why in errors.items()}
            if readable := [sample for sample in batch if not sample.error]:
                yield Cases.read(self.predictor, readable, self.target)

    def first(self, count: int) -> Cases:
        """That many readable images, or all if there are fewer."""
        parts = []
        for batch in self:
            parts.append(batch)
            if sum(len(part.images) for part in parts) >= count:
                break
        if not parts:
            raise ValueError("\n".join(self.problems.values()))
        return Cases.joined(parts).part(0, count)


@dataclass
class Explained:
    """What stays in memory."""

    names: list[str] = field(default_factory=list)
    drawn: list[Case] = field(default_factory=list)
    focus: FocusTally = field(default_factory=FocusTally)


def explain_to_disk(
    predictor: Answering,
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
                answers = cases.answers
                arrays = explain_batch(predictor, cases.images, answers, index, rule)
                result.names += [image.name for image in cases.inputs]
                stream.append({name: value.cpu().numpy() for name, value in arrays.items()})
                result.focus.add(arrays["heatmaps"], cases.masks())
                for place in range(min(drawn - len(result.drawn), len(cases.images))):
                    result.drawn.append(study_case(predictor, cases, place, answers, arrays, rule))
        except (KeyboardInterrupt, SystemExit):
            if stream.rows:
                with suppress(OSError):
                    save("explanations.partial.npz")
                    log.warning(f"Stopped. The first {stream.rows:,} images are in {folder}/explanations.partial.npz.")
            raise
        save("explanations.npz")
    return result
