"""The one table that every input becomes, for training and for prediction."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from datamodules.channels import channel_of
from datamodules.columns import CALIBRATION, FITTED, SPLIT_NAMES, VAL
from datamodules.labels import Labels, label_keys
from datamodules.options import CROP, GUIDE, MEASURE, DataOptions
from datamodules.read.frames import PLANES, Frame
from datamodules.read.guiding_masks import GuidingMasks, decode_masks
from datamodules.read.image import ImageReader, Scan
from datamodules.read.label_maps import Box
from datamodules.read.pictures import Pictures
from datamodules.read.unread import UnreadScan, as_picture
from datamodules.remarks import Remarks
from datamodules.ties import tie_rows

Cells = Mapping[str, Sequence[str]]  # A column's text for each row, by its title.
Place = dict[str, object]  # Where a frame comes from, as in frames.csv.


def joined_cell(cells: Iterable[str]) -> str:
    """Returns a column's value for a sample. Where its files differ, all their values are kept."""
    distinct = set(cells)
    parts = {part for cell in distinct for part in cell.split("|") if part}
    return distinct.pop() if len(distinct) == 1 else "|".join(sorted(parts))


def known_positions(positions: np.ndarray) -> np.ndarray | None:
    """A picture among stacks counts as the middle of its own."""
    return None if np.isnan(positions).all() else np.nan_to_num(positions, nan=0.5).astype(np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class Manifest:
    """An immutable table with a row for each scan: a file, a DICOM series or an image in memory.

    The files that are no samples are in `remarks.left_out`. A sample is known by its first row, its lead.
    """

    options: DataOptions
    reader: ImageReader = field(default_factory=ImageReader)  # It holds what was decided for the whole set.
    pictures: Pictures
    labels: Labels
    is_labelled: bool = True  # Otherwise `labels` are only hints for finding patients.
    paths: Sequence[Path] | None = None
    series: Mapping[Path, Sequence[Path]] = field(default_factory=dict)  # the files that a path stands for
    masks: Mapping[Path, Sequence[Path]] = field(default_factory=dict)  # the label maps of a path
    boxes: Mapping[Path, Sequence[Box]] = field(default_factory=dict)  # those that a table draws on a path
    samples: Sequence[str | None] | None = None  # each row's sample, where a sample may have several frames
    sequences: Sequence[str] = ()  # the names of the sequences in use; a model stores them
    row_sequences: np.ndarray | None = None  # each row's place in `sequences`
    row_positions: np.ndarray | None = None  # from 0 to 1 for a picture that is a slice of a stack, and else NaN
    groups: Sequence[str | None] | None = None
    grouped_by: Sequence[str] = ()  # where the groups were found, as in `the column 'patient'`
    patients: Sequence[str | None] | None = None  # Digests of DICOM's ids tie images as groups do.
    columns: Cells = field(default_factory=dict)  # the user's other columns
    covariate_titles: Mapping[str, str] = field(default_factory=dict)  # the column of each covariate
    copies: np.ndarray | None = None  # a number that the copies of a picture share
    given_parts: np.ndarray | None = None  # the split that comes with the set
    from_run: bool = False  # whether `given_parts` are a run's own
    parts: np.ndarray | None = None  # each row's place in `SPLIT_NAMES`, once the manifest is split
    reasons: np.ndarray | None = None  # why a row is excluded as a leak, or ''
    val_fraction: float = 0.15  # The options take precedence over it.
    public: bool = False  # A public benchmark's images may be uploaded, and its duplicates are left as published.
    is_ordered_by_content: bool = False  # Then renaming files leaves every batch as it was.
    remarks: Remarks = field(default_factory=Remarks)

    def __len__(self) -> int:
        return len(self.labels.values)

    @property
    def title(self) -> str:
        return self.options.folder.name if self.options.name == "folder" else self.options.name

    @property
    def channels(self) -> int:
        return int(self.pictures.images.shape[1])

    @property
    def has_frames(self) -> bool:
        return self.samples is not None

    @property
    def offers_masks(self) -> bool:
        """Then the masks of its training rows may guide a model."""
        return (
            self.options.masks in (None, GUIDE, MEASURE) and self.parts is not None and bool(self.masks or self.boxes)
        )

    @cached_property
    def guiding_masks(self) -> GuidingMasks:
        """A mask that does not fit is dropped, and its scan is kept."""
        scans = {row: self.scan_at(row) for row in range(len(self)) if self.masks_of(row)}
        masks = decode_masks(scans, self.pictures, self.reader, self.options)
        if names := list(map(self.name_of, masks.unusable)):
            self.remarks.warn(
                f"The masks of {len(names):,} scans do not fit them or cannot be read, and guide nothing.", names, 3
            )
        return masks

    @property
    def unit(self) -> str:
        """This is what gets an answer, in the plural."""
        return "samples" if self.has_frames else "images"

    @property
    def strata(self) -> np.ndarray:
        return self.labels.strata

    @cached_property
    def classes(self) -> list[str]:
        """These are the names of the classes in use, or of the findings."""
        return self.labels.in_use(self.options, self.given_parts)

    @property
    def is_in_use(self) -> np.ndarray:
        return np.isin(self.strata, self.labels.strata_in_use(self.classes))

    @cached_property
    def numbered_labels(self) -> np.ndarray:
        return self.labels.numbered(self.classes)

    @property
    def finds_near_copies(self) -> bool:
        return not self.public if self.options.near_copies is None else self.options.near_copies

    @property
    def has_complete_split(self) -> bool:
        """Nothing is left to divide. A study's folds, and a tiny set's run, have no images for calibration."""
        given = set() if self.given_parts is None else set(np.unique(self.given_parts).tolist())
        return CALIBRATION in given or (self.from_run and VAL in given)

    @cached_property
    def units(self) -> np.ndarray:
        """Rows share a number if a chain of copies, groups and samples ties them together."""
        keys = self.copies, self.groups, self.patients, self.samples
        return tie_rows(len(self), [column for column in keys if column is not None])

    @cached_property
    def lead_of_row(self) -> np.ndarray:
        codes = np.arange(len(self)) if self.samples is None else pd.factorize(np.array(self.samples, object))[0]
        return np.unique(codes, return_index=True)[1][codes]

    @cached_property
    def leads(self) -> np.ndarray:
        return np.unique(self.lead_of_row)

    @cached_property
    def members(self) -> dict[int, np.ndarray]:
        """Each lead's rows come by sequence and position, and then in an order that renaming leaves alone."""
        known = [key for key in (self.row_positions, self.row_sequences) if key is not None]
        order = np.lexsort([self.pictures.digests, *known, self.lead_of_row])
        rows = np.split(order, np.flatnonzero(np.diff(self.lead_of_row[order])) + 1)
        return dict(zip(self.leads.tolist(), rows, strict=False))

    def sample_totals(self, values: np.ndarray) -> np.ndarray:
        """Returns for each row the sum of `values` over its sample."""
        totals = np.zeros_like(values)
        np.add.at(totals, self.lead_of_row, values)
        return totals[self.lead_of_row]

    @cached_property
    def sample_digests(self) -> np.ndarray:
        return self.sample_totals(self.pictures.digests)

    @cached_property
    def frame_counts(self) -> np.ndarray:
        return self.sample_totals(self.pictures.frame_counts)

    @cached_property
    def frame_rows(self) -> np.ndarray:
        """This gives the row of each frame's id."""
        rows, frames = np.arange(len(self)), self.pictures.frames
        return rows if frames is None else np.append(rows, rows.repeat(np.diff(frames.starts)))

    def sequences_of(self, rows: np.ndarray) -> np.ndarray | None:
        """Returns None unless there are several sequences to tell apart."""
        return self.row_sequences[rows] if self.row_sequences is not None and len(self.sequences) > 1 else None

    def positions_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns how far along its stack each frame lies. A picture that is no slice has NaN."""
        positions = self.pictures.positions(ids)
        if self.row_positions is None:
            return positions
        return np.where(np.isnan(positions), self.row_positions[self.frame_rows[ids]], positions)

    def rows_of(self, leads: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.lead_of_row, leads))

    def name_of(self, row: int) -> str:
        return str(self.paths[row]) if self.paths else f"image {row}"

    def sample_name(self, row: int) -> str:
        return str(self.samples[row]) if self.samples else self.name_of(row)

    def sequence_name(self, row: int) -> str:
        return "" if self.row_sequences is None else self.sequences[self.row_sequences[row]]

    def masks_of(self, row: int) -> tuple[Path | Box, ...]:
        return (*self.masks.get(self.paths[row], ()), *self.boxes.get(self.paths[row], ())) if self.paths else ()

    def sample_cells(self, columns: Cells, leads: Iterable[int]) -> dict[str, list[str]]:
        if not self.has_frames:
            return {title: [cells[lead] for lead in leads] for title, cells in columns.items()}
        return {
            title: [joined_cell(cells[row] for row in self.members[lead]) for lead in leads]
            for title, cells in columns.items()
        }

    def covariates(self, leads: Iterable[int]) -> dict[str, list[str]]:
        return self.sample_cells({name: self.columns[title] for name, title in self.covariate_titles.items()}, leads)

    def scan_at(self, row: int) -> UnreadScan:
        name, pictures = self.name_of(row), self.pictures
        if self.paths:
            path, sequence, crop = self.paths[row], self.sequence_name(row), self.options.masks == CROP
            series, channel = self.series.get(path, ()), channel_of(path, sequence, self.options.channel_names)
            return UnreadScan(name, path, series, self.masks_of(row), crop, sequence, channel)
        if pictures.in_memory is not None:
            image = pictures.in_memory[row]
            return UnreadScan(name, image[0] if isinstance(image, tuple) else image)
        if not (facts := pictures.frame_facts(row)):
            return UnreadScan(name, Scan(as_picture(pictures.images[row], self.reader.scaler())))
        pixels = (frame.transpose(1, 2, 0).squeeze() for frame in pictures.pixels(pictures.frame_ids(np.array([row]))))
        return UnreadScan(name, Scan.of([Frame(frame, *fact[:3]) for frame, fact in zip(pixels, facts, strict=True)]))

    def frame_places(self, row: int, facts: Sequence[tuple[int, int, int, int]]) -> list[Place]:
        """`facts` are those of the row's frames, and empty for one picture."""
        files = self.series.get(self.paths[row]) if self.paths else None
        return [
            {"path": str(files[file]) if files else self.name_of(row), "frame": number}
            | {"plane": PLANES[plane], "slices": slices}
            for number, slices, plane, file in facts or [(0, 1, 0, 0)]
        ]

    def with_given_split(self, names: Sequence[str] | np.ndarray, reasons: np.ndarray | None = None) -> Self:
        """Returns a manifest that is yet to be split, as if a run's splits.csv had these names in it."""
        given = pd.Index(SPLIT_NAMES).get_indexer(names)
        return replace(self, given_parts=given, from_run=True, parts=None, reasons=reasons)

    @property
    def split_names(self) -> np.ndarray:
        return np.full(len(self), "", object) if self.parts is None else np.array(SPLIT_NAMES, object)[self.parts]

    @property
    def is_leak(self) -> np.ndarray:
        return np.zeros(len(self), bool) if self.reasons is None else self.reasons != ""

    @property
    def leaks(self) -> int:
        """So many samples are excluded as leaks."""
        return int(self.is_leak[self.leads].sum())

    @property
    def leads_in_use(self) -> np.ndarray:
        return self.leads[self.is_in_use[self.leads]]

    def leads_in(self, *names: str) -> np.ndarray:
        """Returns the samples of these parts, in the order of their batches. Leaks are in no part."""
        assert self.parts is not None, "The manifest has not been split."
        leads = self.leads[(np.isin(self.parts, list(map(SPLIT_NAMES.index, names))) & ~self.is_leak)[self.leads]]
        if self.is_ordered_by_content:
            return leads[np.lexsort([self.strata[leads], self.sample_digests[leads]])]
        return leads

    @cached_property
    def fingerprint(self) -> str:
        """It changes with any picture, label or split, but not with where the files lie."""
        keys, digest = self.sample_digests + label_keys(self.numbered_labels), hashlib.sha256()
        for name in *FITTED, "test", "excluded":
            digest.update(np.sort(keys[self.leads_in(name)]).tobytes() + b"|")
        return digest.hexdigest()[:16]

    def describe(self) -> str:
        names = *FITTED, "test"
        sizes = ", ".join(f"{len(self.leads_in(name)):,} {name}" for name in names)
        totals = self.labels.counts(self.leads_in(*names))
        counts = ", ".join(f"{name} ({totals[name]:,})" for name in self.classes)
        return f"{self.title}: {sizes} {self.unit}. {self.labels.kind.capitalize()}: {counts}."
