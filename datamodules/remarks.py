"""What was understood of a set while it was read: logged at once, and kept for reports."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)


class LeftOut(NamedTuple):
    path: str
    reason: str  # the role of the file, such as unreadable, mask, duplicate or unlabelled
    detail: str


class FoundSequence(NamedTuple):
    name: str
    spellings: Sequence[str]  # as headers or paths describe it, the commonest first
    exams: int
    patients: int  # by DICOM's PatientID; without one, each exam counts


@dataclass
class Remarks:
    notes: list[str] = field(default_factory=list)  # may name tables, columns and folders
    warnings: list[str] = field(default_factory=list)  # name no file and no patient
    left_out: list[LeftOut] = field(default_factory=list)
    is_quiet: bool = False
    sequences: Sequence[FoundSequence] = ()  # all that were found, whether they are used or not

    def copy(self) -> "Remarks":
        return Remarks([*self.notes], [*self.warnings], [*self.left_out], self.is_quiet, self.sequences)

    def note(self, text: str) -> None:
        self.notes.append(text)
        log.log(logging.DEBUG if self.is_quiet else logging.INFO, text)

    def warn(self, text: str, examples: Sequence[object] = (), most: int = 10) -> None:
        """The examples go only to the log."""
        if text in self.warnings:
            return
        self.warnings.append(text)
        shown = [*examples[:most], *(["..."] if examples[most:] else [])]
        log.warning(text + "".join(f"\n  {example}" for example in shown))

    def leave_out(self, paths: Iterable[Path], reason: str, detail: str) -> None:
        self.left_out += [LeftOut(str(path), reason, detail) for path in paths]


def some(names: Iterable[object], most: int = 20) -> str:
    """Names for a message."""
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
