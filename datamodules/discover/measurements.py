"""Under `data.masks=measure`, the size of each label in each sequence becomes a covariate."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.manifest import Manifest
from datamodules.progress import progress
from datamodules.read.image import UnreadableImage
from datamodules.remarks import some

_TITLE = re.compile(r"log size of label (-?\d+)(?: in (.+))? \((\w+)\)")
_MOST_MEASURES = 64

Sizes = tuple[str, Mapping[int, float]]  # a unit, and each label's size in it


class _Measure(NamedTuple):
    label: int
    sequence: str  # empty where the sequences share their masks
    unit: str

    @property
    def title(self) -> str:
        return f"log size of label {self.label}{f' in {self.sequence}' * bool(self.sequence)} ({self.unit})"


def is_measurement(name: str) -> bool:
    return _TITLE.fullmatch(name) is not None


def _read_sizes(manifest: Manifest) -> Iterator[Sizes | None]:
    for row in progress(range(len(manifest)), "Measuring masks", len(manifest)):
        if not (unread := manifest.scan_at(row)).masks:
            yield None
            continue
        try:
            scan = unread.read(manifest.reader)
        except UnreadableImage as error:
            raise ValueError(f"{unread.name} cannot be measured: {error}.") from None
        yield scan.unit, scan.sizes or {}


def _share_masks(manifest: Manifest) -> bool:
    """BraTS has one label map for all sequences, and ACDC one for each phase."""
    for rows in manifest.members.values():
        masks: dict[str, set[object]] = defaultdict(set)
        for row in rows:
            masks[manifest.sequence_name(row)].update(manifest.masks_of(row))
        if len({frozenset(of_sequence) for of_sequence in masks.values() if of_sequence}) > 1:
            return False
    return True


def _choose(manifest: Manifest, sizes: Sequence[Sizes | None]) -> list[_Measure]:
    """A label that only one sample has teaches nothing."""
    if len(units := sorted({found[0] for found in sizes if found})) > 1:
        raise ValueError(f"The masks' sizes are in different units: {some(units)}. Save all scans in one format.")
    is_shared, holders = _share_masks(manifest), defaultdict(set)
    for row, found in enumerate(sizes):
        for label in found[1] if found else ():
            measure = _Measure(label, "" if is_shared else manifest.sequence_name(row), units[0])
            holders[measure].add(manifest.lead_of_row[row])
    measures = sorted(measure for measure, leads in holders.items() if len(leads) > 1)
    if not 0 < len(measures) <= _MOST_MEASURES:
        raise ValueError(
            f"The masks give {len(measures):,} sizes, and data.masks=measure takes 1 to {_MOST_MEASURES}. Check that "
            "they are label maps, and keep only the labels that matter."
        )
    return measures


def _cell(manifest: Manifest, lead: int, measure: _Measure, sizes: Sequence[Sizes | None]) -> str:
    rows = [row for row in manifest.members[lead] if measure.sequence in ("", manifest.sequence_name(row))]
    if not rows:  # The sample lacks this sequence.
        return ""
    # A mask that sequences share counts once, but the same box on two slices counts twice.
    slices = np.nan_to_num(manifest.positions_of(np.array(rows)))
    by_mask = {
        (manifest.masks_of(row), at): found for row, at in zip(rows, slices, strict=True) if (found := sizes[row])
    }
    sample = f"The sample {manifest.sample_name(lead)}{f', in {measure.sequence},' * bool(measure.sequence)}"
    if not by_mask:
        raise ValueError(
            f"{sample} has no mask, and data.masks=measure needs one. Put it beside the scan as NAME_mask."
        )
    if units := {unit for unit, _ in by_mask.values()} - {measure.unit}:
        raise ValueError(
            f"{sample} is measured in {some(units)}, and the model takes {measure.unit}. Save it in the format of the "
            "training scans."
        )
    return f"{math.log1p(sum(found.get(measure.label, 0) for _, found in by_mask.values())):.5f}"


def with_measurements(manifest: Manifest) -> tuple[Manifest, list[str]]:
    """Adds a column for each size, and returns their titles too. A trained model names those that it takes."""
    sizes = manifest.pictures.sizes if manifest.is_labelled else list(_read_sizes(manifest))
    stored = filter(None, map(_TITLE.fullmatch, manifest.options.covariates))
    measures = [_Measure(int(found[1]), found[2] or "", found[3]) for found in stored] or _choose(manifest, sizes)
    columns = dict(manifest.columns)
    for measure in measures:
        cells = {lead: _cell(manifest, lead, measure, sizes) for lead in manifest.members}
        columns[measure.title] = [cells[lead] for lead in manifest.lead_of_row.tolist()]
    titles = [measure.title for measure in measures]
    manifest.remarks.note(f"The masks give these covariates: {some(titles)}. Predictions will need masks too.")
    return replace(manifest, columns=columns), titles
