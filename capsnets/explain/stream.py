"""Any number of images explained in a fixed amount of memory, with the arrays going to the disk."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from capsnets.explain.cases import Answering, Cases, batches_for, explain_batch, target_index
from capsnets.explain.drawn import Case, study_case
from capsnets.explain.pointing import FocusTally, strengths
from capsnets.explain.volumes import file_names
from capsnets.formats.arrays import ArrayStream
from capsnets.formats.tables import write_table
from datamodules.load.stream import ReadSample
from datamodules.manifest import Manifest
from datamodules.progress import progress

log = logging.getLogger(__name__)

VOLUMES = "heatmaps"


class InputImages:
    """Images read a batch at a time. `problems` says what was wrong with those that were skipped so far."""

    def __init__(self, predictor: Answering, manifest: Manifest, leads: np.ndarray, target: int | None) -> None:
        self.predictor, self.manifest, self.leads, self.target = predictor, manifest, leads, target
        self.problems: dict[str, str] = {}

    def __iter__(self) -> Iterator[Cases]:
        return (Cases.read(self.predictor, batch, self.target) for batch in self._readable())

    def _readable(self) -> Iterator[list[ReadSample]]:
        for batch in batches_for(self.predictor.models[0], self.manifest, self.leads):
            errors = {sample.name: sample.error for sample in batch if sample.error}
            self.problems |= {name: f"{name} cannot be read: {why}." for name, why in errors.items()}
            if readable := [sample for sample in batch if not sample.error]:
                yield readable

    def require_readable(self) -> None:
        if next(self._readable(), None) is None:
            raise ValueError("\n".join(self.problems.values()))

    def first(self, count: int) -> Cases:
        """That many readable images, or all if there are fewer."""
        parts = []
        for batch in self:
            parts.append(batch)
            if sum(len(part.images) for part in parts) >= count:
                break
        return Cases.joined(parts).part(0, count)


@dataclass
class Explained:
    """What stays in memory."""

    names: list[str] = field(default_factory=list)
    drawn: list[Case] = field(default_factory=list)
    focus: FocusTally = field(default_factory=FocusTally)
    volumes: dict[str, str] = field(default_factory=dict)  # the scan that each NIfTI file is the heat map of


def explain_to_disk(
    predictor: Answering,
    batches: Iterable[Cases],
    total: int,
    drawn: int,
    target: str | None,
    rule: str,
    folder: Path,
) -> Explained:
    """Write explanations.npz and the volumes' heat maps, and study the first `drawn` images.

    A run that is stopped writes explanations.partial.npz.
    """
    model = predictor.models[0]
    device = next(model.parameters()).device
    index = target_index(predictor.target.explained, target)
    log.info(f"Explaining {total:,} image{'s' * (total != 1)}.")
    result = Explained()

    def save(name: str) -> None:
        texts = {"names": result.names[: stream.rows], "classes": model.classes}
        stream.save(name, {key: np.array(value, dtype=str) for key, value in texts.items()})

    names_in = cache(file_names)

    def add(cases: Cases, advance: Callable[[], object]) -> None:
        cases.images = cases.images.to(device)
        arrays = explain_batch(predictor, cases, index, rule)
        result.names += cases.names
        stream.append({name: value.cpu().numpy() for name, value in arrays.items()})
        result.focus.add(strengths(arrays["heatmaps"], predictor.target), cases.outlines)
        for place, explained in enumerate(arrays["targets"].tolist()):
            if slices := cases.slice_maps(predictor.models, place, explained, None, rule):
                files = slices.save(folder / VOLUMES, names_in(slices.manifest))
                result.volumes |= {file.name: slices.manifest.name_of(row) for row, file in files.items()}
            if len(result.drawn) < drawn:
                result.drawn.append(study_case(predictor, cases, place, arrays, rule, slices))
            advance()

    with ArrayStream(folder) as stream, progress(None, "Explaining", total, unit="image") as bar:
        try:
            for cases in batches:
                add(cases, bar.update)
        except (KeyboardInterrupt, SystemExit):
            if stream.rows:
                with suppress(OSError):
                    save("explanations.partial.npz")
                    log.warning(f"Stopped. The first {stream.rows:,} images are in {folder}/explanations.partial.npz.")
            raise
        save("explanations.npz")
    if result.volumes:
        write_table(folder / VOLUMES / "scans.csv", pd.DataFrame(result.volumes.items(), columns=["heatmap", "path"]))
    return result
