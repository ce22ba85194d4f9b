"""What every layout gives: labelled files, none of which has been opened yet."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from datamodules.options import DataOptions
from datamodules.read.files import natural_order
from datamodules.remarks import Remarks
from datamodules.source import TRAIN, Source, source_from_files

ROW = "row of the table"  # a cell that ties the several images of one row together


@dataclass
class Sample:
    path: Path
    label: str
    split: int = TRAIN
    group: str | None = None
    cells: dict[str, str] = field(default_factory=dict)  # the user's other columns
    sample: str | None = None  # what it shares with the other files of its sample
    marks: dict[str, int] | None = None  # in place of the label, where the target is findings
    series: Sequence[Path] = ()  # the DICOM files that `path` stands for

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


def source_from_samples(options: DataOptions, samples: Sequence[Sample], remarks: Remarks) -> Source:
    labels = [sample.label for sample in samples]
    titles = dict.fromkeys(title for sample in samples for title in sample.cells)
    source = source_from_files(
        options,
        [sample.path for sample in samples],
        labels,
        sorted(set(labels), key=natural_order),
        [sample.split for sample in samples],
        [sample.group for sample in samples],
        {title: [sample.cells.get(title, "") for sample in samples] for title in titles},
        remarks,
        {sample.path: sample.series for sample in samples if sample.series},
    )
    readable = set(source.paths or ())
    samples = [sample for sample in samples if sample.path in readable]
    if any(sample.sample for sample in samples):
        source = replace(source, samples=[sample.sample for sample in samples])
    if samples and samples[0].marks is not None:
        marks = np.array([list((sample.marks or {}).values()) for sample in samples], np.int8)
        source = source.with_findings(list(samples[0].marks), marks)
    return source
