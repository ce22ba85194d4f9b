"""Samples of several frames: which rows of a set form each, and what they share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from datamodules.discover.sharing import require_one_split, shared_label, shared_marks
from datamodules.discover.words import spelling
from datamodules.options import BY_GROUP, BY_SERIES, DataOptions
from datamodules.read.frames import MOST_FRAMES, PLANES
from datamodules.remarks import some
from datamodules.source import Source
from datamodules.split.copies import connect

_LEAST_SHARED = 0.25  # of the smaller sample's files, for two samples to be copies of each other
_MOST_SHARING = 100  # samples; a picture that more have is a blank tile or the like


def require_one_series(count: int, name: str) -> None:
    if count > 1:
        raise ValueError(
            f"{name} holds {count} DICOM series, and it is not clear which one to classify. Keep one, or pass "
            "data.sample=series to classify each. A patient then also gets one answer for all of them."
        )


def joined(cells: Iterable[str]) -> str:
    """A column's value for a sample. Where its files differ, all their values are kept."""
    return "|".join(sorted({part for cell in cells for part in cell.split("|") if part}))


def _keys(source: Source, options: DataOptions) -> Sequence[str | None] | None:
    if source.samples is not None or not options.joins_files or options.sample == BY_SERIES:
        return source.samples
    for title, cells in source.columns.items():
        if options.sample != BY_GROUP and spelling(title) == spelling(str(options.sample)):
            return cells
    if options.sample != BY_GROUP:
        known = some([BY_GROUP, BY_SERIES, *source.columns])
        raise ValueError(f"There is no column {options.sample!r}. Set data.sample to one of: {known}.")
    if not any(source.groups or ()):
        raise ValueError(
            "data.sample=group needs patients, and none were found. Name them with data.columns.group, "
            "data.group_level or data.group_pattern."
        )
    return source.groups


def with_samples(source: Source, options: DataOptions) -> Source:
    """With a name in `samples` for every row, and one label in each sample. A set of single pictures is unchanged."""
    keys = _keys(source, options)
    if source.frames is None and not any(keys or ()):
        return replace(source, samples=None)
    keys = keys or [None] * len(source.labels)
    source = replace(source, samples=[key or source.name_of(row) for row, key in enumerate(keys)])
    index = SampleIndex(source)
    labels, marks = source.labels.copy(), None if source.marks is None else source.marks.copy()
    for lead, rows in index.rows.items():
        name = f"The sample {index.name_of(lead)}"
        if index.counts[lead] > MOST_FRAMES:
            raise ValueError(f"{name} has {index.counts[lead]:,} frames, and the limit is {MOST_FRAMES:,}. Divide it.")
        if len(rows) == 1:
            continue
        require_one_series(sum(source.paths[row] in source.series for row in rows) if source.paths else 0, name)
        require_one_split(() if source.splits is None else set(source.splits[rows].tolist()), name)
        if marks is None:
            labels[rows] = source.classes.index(shared_label(set(map(source.label_of, rows)), name, options))
        else:
            marks[rows] = shared_marks(marks[rows])
    counts = index.counts[index.leads]
    frames = f"{counts.min():,} to {counts.max():,}" if counts.min() < counts.max() else f"{counts.max():,}"
    source.remarks.note(f"There are {len(counts):,} samples, of {frames} frames each.")
    return replace(source, labels=labels) if marks is None else source.with_findings(source.findings, marks)


class SampleIndex:
    """A sample is known by its first row, its lead. In a set of single pictures, each row is a sample.

    A frame's id is its row if that is one picture, and else lies beyond the rows, in the order of the frame store.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        rows = np.arange(len(source.labels))
        codes = rows if source.samples is None else pd.factorize(np.array(source.samples, object))[0]
        self.leads = np.unique(codes, return_index=True)[1]
        self.lead = self.leads[codes]  # for each row

    def _totals(self, values: np.ndarray) -> np.ndarray:
        totals = np.zeros_like(values)
        np.add.at(totals, self.lead, values)
        return totals[self.lead]

    @cached_property
    def digests(self) -> np.ndarray:
        """For each row, its sample's. It does not depend on the order of the files."""
        return self._totals(self.source.digests)

    @cached_property
    def counts(self) -> np.ndarray:
        """For each row, its sample's frames."""
        store = self.source.frames
        return self._totals(np.ones(len(self.lead), int) if store is None else np.diff(store.starts).clip(min=1))

    @cached_property
    def rows(self) -> dict[int, np.ndarray]:
        """Of each lead, in an order that renaming leaves alone."""
        order = np.lexsort([self.source.digests, self.lead])
        parts = np.split(order, np.flatnonzero(np.diff(self.lead[order])) + 1)
        return dict(zip(self.leads.tolist(), parts, strict=False))

    def rows_of(self, leads: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.lead, leads))

    def name_of(self, row: int) -> str:
        return str(self.source.samples[row]) if self.source.samples else self.source.name_of(row)

    def of_leads(self) -> Source:
        """For splitting: the labels, the digests and the given split of the samples."""
        source, leads = self.source, self.leads
        splits = None if source.splits is None else np.asarray(source.splits)[leads]
        return replace(source, labels=source.labels[leads], digests=self.digests[leads], splits=splits)

    def frame_ids(self, lead: int) -> np.ndarray:
        rows, store = self.rows[lead], self.source.frames
        if store is None:
            return rows
        spans = (len(self.lead) + np.arange(store.starts[row], store.starts[row + 1]) for row in rows)
        return np.concatenate([ids if len(ids) else [row] for row, ids in zip(rows, spans, strict=True)])

    def pixels(self, ids: np.ndarray) -> np.ndarray:
        images, store = self.source.images, self.source.frames
        pixels = np.empty((len(ids), *images.shape[1:]), np.uint8)
        is_row = ids < len(images)
        pixels[is_row] = images[ids[is_row]]
        if store is not None:
            pixels[~is_row] = store.pixels[ids[~is_row] - len(images)]
        return pixels

    def frame_places(self, lead: int) -> list[dict[str, object]]:
        """Where each frame comes from, as in frames.csv."""
        source, store = self.source, self.source.frames
        places = []
        for frame in self.frame_ids(lead).tolist():
            if store is None or frame < len(self.lead):
                places.append(frame_place(source.name_of(frame)))
                continue
            row = int(np.searchsorted(store.starts, frame - len(self.lead), "right")) - 1
            number, slices, plane, file = store.facts[frame - len(self.lead)].tolist()
            series = source.series.get(source.paths[row]) if source.paths else None
            places.append(frame_place(str(series[file]) if series else source.name_of(row), number, slices, plane))
        return places

    def cells(self, columns: Mapping[str, Sequence[str]], leads: Iterable[int]) -> dict[str, list[str]]:
        if self.source.samples is None:
            return {title: [cells[lead] for lead in leads] for title, cells in columns.items()}

        def cell(values: set[str]) -> str:
            return values.pop() if len(values) == 1 else joined(values)

        return {
            title: [cell({cells[row] for row in self.rows[lead]}) for lead in leads] for title, cells in columns.items()
        }

    def is_common(self, flags: np.ndarray) -> np.ndarray:
        """For each row, whether enough of its sample's files have the flag to make the sample a copy."""
        return self._totals(flags.astype(int)) >= _LEAST_SHARED * self._totals(np.ones(len(flags), int))

    def tie_copies(self, copies: np.ndarray) -> np.ndarray:
        """Without the copies that samples share by the way. One blank tile in each would chain all slides together."""
        if len(self.leads) == len(self.lead):
            return copies
        from scipy.sparse import csr_array

        sample = np.searchsorted(self.leads, self.lead)
        has = (csr_array((np.ones(len(copies)), (sample, copies))) > 0).astype(float)
        sizes = has.sum(1)
        has = has[:, np.flatnonzero(has.sum(0) <= _MOST_SHARING)]
        shared = (has @ has.T).tocoo()
        is_tie = shared.data >= _LEAST_SHARED * np.minimum(sizes[shared.row], sizes[shared.col])
        tied = connect(len(self.leads), np.stack([shared.row[is_tie], shared.col[is_tie]], 1))
        return np.unique(np.stack([copies, tied[sample]]), axis=1, return_inverse=True)[1].ravel()


def frame_place(path: str, number: int = 0, slices: int = 1, plane: int = 0) -> dict[str, object]:
    return {"path": path, "frame": number, "plane": PLANES[plane], "slices": slices}
