"""What every layout gives: labelled files, none of which has been opened yet."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.options import DataOptions
from datamodules.reading.files import natural_order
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
    return source_from_files(
        options,
        [sample.path for sample in samples],
        labels,
        sorted(set(labels), key=natural_order),
        [sample.split for sample in samples],
        [sample.group for sample in samples],
        {title: [sample.cells.get(title, "") for sample in samples] for title in titles},
        remarks,
    )
