"""From the rows of tables to one label for each image."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

from datamodules.layouts.label_columns import Mark, Marks
from datamodules.layouts.listing import Sample, file_key
from datamodules.layouts.roles import Roles
from datamodules.layouts.words import first_spellings, is_missing, label_key
from datamodules.options import DataOptions
from datamodules.remarks import Remarks, some
from datamodules.source import TRAIN


@dataclass
class _Entry:
    """All the rows about one image."""

    sample: Sample
    where: str
    rows: list[Marks] = field(default_factory=list)


def _entries(tables: Sequence[Roles]) -> list[_Entry]:
    names_tell_splits = {roles.split_by_name or TRAIN for roles in tables} > {TRAIN}
    entries: dict[tuple[str, int], _Entry] = {}
    for roles in tables:
        assert roles.labels
        table = roles.table
        usual_split = (roles.split_by_name or TRAIN) if names_tell_splits else TRAIN
        for row, (written, marks) in enumerate(zip(table.columns[roles.path], roles.labels.rows, strict=True)):
            if not roles.files[row] and (
                re.fullmatch(r"#[A-Z/0]+[?!]", written) or roles.locator.find_several(written)
            ):
                continue  # a spreadsheet took the name for a formula, or the row is about a side that has no image
            if not roles.files[row] and (is_missing(written) or "\n" in written):
                raise ValueError(f"{table.where(row)}: its path is missing or has an unclosed quote. Mend the row.")
            split = roles.split_of(row)
            for path in roles.files[row] or [roles.locator.root / PureWindowsPath(written).as_posix()]:
                sample = Sample(path, "", usual_split if split is None else split)
                entry = entries.setdefault((file_key(path), sample.split), _Entry(sample, table.where(row)))
                entry.sample.group = entry.sample.group or roles.group_of(row)
                entry.sample.add_cells(roles.cells_of(row))
                entry.rows += [] if marks is None else [marks]
    return list(entries.values())


def _present(entry: _Entry, spellings: dict[str, str]) -> list[str]:
    names = (name for marks in entry.rows for name, mark in marks.items() if mark == Mark.PRESENT)
    return list(dict.fromkeys(spellings[name] for name in names))


def _offer_findings(entries: list[_Entry], spellings: dict[str, str]) -> str:
    counts = Counter(name for entry in entries for name in _present(entry, spellings))
    names = sorted(set(spellings.values()), key=lambda name: (-counts[name], name))
    return f"data.finding= one of: {some((f'{name} ({counts[name]:,})' for name in names), most=40)}"


def _classes(tables: Sequence[Roles], entries: list[_Entry], spellings: dict[str, str]) -> list[str | Mark]:
    found = [_present(entry, spellings) for entry in entries]
    for roles in tables:
        if roles.labels and roles.labels.are_findings:
            raise ValueError(
                f"{roles.table} lists findings, of which an image may have several. To tell one from the rest, pass "
                f"{_offer_findings(entries, spellings)}. If one column holds the classes, pass data.columns.label=."
            )
    for entry, names in zip(entries, found, strict=True):
        if len(names) > 1:
            raise ValueError(
                f"{entry.where}: the image has several rows, with the labels {some(names)}. Mend them, or, to tell "
                f"one finding from the rest, pass {_offer_findings(entries, spellings)}."
            )
    return [names[0] if names else Mark.MISSING for names in found]


def _one_finding(entries: list[_Entry], spellings: dict[str, str], options: DataOptions) -> list[str | Mark]:
    names = [name for name in spellings if label_key(name) == label_key(str(options.finding))]
    if not names:
        raise ValueError(f"There is no finding {options.finding!r}. Pass {_offer_findings(entries, spellings)}.")
    finding = spellings[names[0]]

    def mark_of(marks: Marks) -> Mark:
        return max((marks[name] for name in names if name in marks), default=Mark.ABSENT)

    marks = [max(map(mark_of, entry.rows), default=Mark.MISSING) for entry in entries]
    if Mark.UNCERTAIN in marks and options.uncertain is None:
        raise ValueError(
            f"{finding} is marked as uncertain in {marks.count(Mark.UNCERTAIN):,} images. Say what that means with "
            "data.uncertain=positive, negative or skip."
        )
    # In this order by name too, so that the finding is class 1.
    labels = {Mark.ABSENT: f"{finding} absent", Mark.PRESENT: f"{finding} present"}
    if options.uncertain in ("positive", "negative"):
        labels[Mark.UNCERTAIN] = labels[Mark.PRESENT if options.uncertain == "positive" else Mark.ABSENT]
    return [labels.get(mark, mark) for mark in marks]


def label_images(tables: Sequence[Roles], options: DataOptions, remarks: Remarks) -> list[Sample]:
    entries = _entries(tables)
    spellings = first_spellings(name for entry in entries for marks in entry.rows for name in marks)
    if merged := [f"{name!r} as {first!r}" for name, first in spellings.items() if name != first]:
        remarks.warn(f"Labels are spelled in more than one way; reading {some(merged)}.")
    if options.finding is None:
        labels = _classes(tables, entries, spellings)
    else:
        labels = _one_finding(entries, spellings, options)
        remarks.note(f"{options.finding} counts as absent wherever it is not marked.")
    pairs = list(zip(entries, labels, strict=True))
    if unlabelled := [entry for entry, label in pairs if label == Mark.MISSING]:
        if not options.skip_unlabelled:
            raise ValueError(
                f"{unlabelled[0].where}: its label is missing, as for {len(unlabelled):,} images in all. "
                "Mend those rows, or pass data.skip_unlabelled=true."
            )
        remarks.warn(f"{len(unlabelled):,} images have no label, and are skipped.")
        remarks.leave_out((entry.sample.path for entry in unlabelled), "unlabelled", "its label is missing")
    if uncertain := [entry.sample.path for entry, label in pairs if label == Mark.UNCERTAIN]:
        remarks.note(f"{len(uncertain):,} images with an uncertain mark are skipped.")
        remarks.leave_out(uncertain, "uncertain", "data.uncertain=skip")
    return [replace(entry.sample, label=label) for entry, label in pairs if isinstance(label, str)]
