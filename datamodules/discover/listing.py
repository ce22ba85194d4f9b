"""What every layout gives: labelled files, none of which has been opened yet."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from datamodules.columns import TRAIN
from datamodules.discover.label_kinds import typed_labels
from datamodules.labels import FindingLabels, Labels
from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.read.files import natural_order
from datamodules.read.headers import Header
from datamodules.read.image import ImageReader
from datamodules.read.label_maps import Box
from datamodules.read.pictures import Pictures
from datamodules.remarks import Remarks

ROW = "row of the table"  # a cell that ties the several images of one row together


@dataclass
class FileRow:
    path: Path
    label: str = ""
    split: int = TRAIN
    group: str | None = None
    cells: dict[str, str] = field(default_factory=dict)  # the user's other columns
    sample: str | None = None  # what it shares with the other files of its sample
    sequence: str = field(default="", kw_only=True)
    boxes: Sequence[Box] = field(default=(), kw_only=True)
    header: Header | None = field(default=None, kw_only=True)  # once it has been read
    marks: dict[str, int] | None = None  # in place of the label, where the target is findings
    series: Sequence[Path] = ()  # the DICOM files that `path` stands for
    masks: Sequence[Path] = ()
    reason: str = ""  # why a run excluded it as a leak
    quantity: str | None = None  # the title of its label, where that is a number

    def add_cells(self, cells: Mapping[str, str]) -> None:
        """Where several rows about the image differ, their values are joined."""
        for title, cell in cells.items():
            known = self.cells.get(title)
            if not known:
                self.cells[title] = cell
            elif cell and cell != known and cell not in known.split("|"):
                self.cells[title] = f"{known}|{cell}"


def file_key(path: Path | str) -> str:
    return os.path.normpath(path)


def _labels(rows: Sequence[FileRow]) -> Labels:
    if rows and rows[0].marks is not None:
        return FindingLabels(list(rows[0].marks), np.array([list((row.marks or {}).values()) for row in rows], np.int8))
    numbers = {name: number for number, name in enumerate(sorted({row.label for row in rows}, key=natural_order))}
    return Labels(list(numbers), np.array([numbers[row.label] for row in rows], np.int64))


def manifest_of(
    rows: Sequence[FileRow],
    options: DataOptions,
    reader: ImageReader,
    pictures: Pictures,
    remarks: Remarks,
    without: Collection[int] = (),
) -> Manifest:
    """`pictures` are those of the rows that remain `without` these. A class keeps its name if none of it remains."""
    kept = [at for at in range(len(rows)) if at not in without]
    labels = typed_labels(_labels(rows), options, remarks, rows[0].quantity if rows else None)
    labels, titles = labels.take(np.array(kept, int)), dict.fromkeys(title for row in rows for title in row.cells)
    rows = [rows[at] for at in kept]
    # New scans are numbered by a model's list, even if they lack some of it.
    sequences = sorted(
        {row.sequence for row in rows if row.sequence}.union(options.sequences if options.settled else ())
    )
    has_sequences = bool(rows) and all(row.sequence for row in rows)
    return Manifest(
        options=options,
        reader=reader,
        pictures=pictures,
        labels=labels,
        paths=[row.path for row in rows],
        series={row.path: row.series for row in rows if row.series},
        masks={row.path: row.masks for row in rows if row.masks},
        boxes={row.path: row.boxes for row in rows if row.boxes},
        sequences=sequences if has_sequences else (),
        row_sequences=np.array([sequences.index(row.sequence) for row in rows]) if has_sequences else None,
        samples=[row.sample for row in rows] if any(row.sample for row in rows) else None,
        groups=[row.group for row in rows],
        columns={title: [row.cells.get(title, "") for row in rows] for title in titles},
        given_parts=np.array([row.split for row in rows], int),
        reasons=np.array([row.reason for row in rows], object),
        remarks=remarks,
    )
