"""Finding the files of a patient by DICOM's PatientID, for a table whose ids stand in no path."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from datamodules.discover.groups.candidate import plain_id
from datamodules.discover.words import spelling
from datamodules.read.headers import read_header

_HEADERS_TRIED = 20


def _patient_of(image: Path) -> str:
    return header.ids[0] if (header := read_header(image)) else ""


class HeaderPatients:
    def __init__(self, images: Sequence[Path]) -> None:
        self.images = images
        self._tried = list(map(_patient_of, images[:: len(images) // _HEADERS_TRIED + 1]))
        # A table may leave out the letters that every id starts with.
        starts = {re.sub(r"\d+$", "", plain_id(patient)) for patient in self._tried if patient}
        self._start = starts.pop() if len(starts) == 1 else ""

    def _key(self, patient: str) -> str:
        return plain_id(spelling(patient)).removeprefix(self._start)

    def are_listed_in(self, cells: Collection[str]) -> bool:
        keys = set(map(self._key, set(cells))) - {""} if any(self._tried) else set()
        found = [key for key in map(self._key, self._tried) if key in keys]
        return 2 * len(found) > len(self._tried) and len(set(found)) > 1

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for image in self.images:
            if key := self._key(_patient_of(image)):
                files[key].append(image)
        return dict(files)

    def files_of(self, patient: str) -> list[Path]:
        return self._files.get(self._key(patient), [])
