"""From the rows of tables to one label for each image, or to its findings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

from datamodules.columns import TRAIN
from datamodules.discover.findings import all_findings, mark_findings, mark_of, names_of, offer
from datamodules.discover.label_columns import Mark, Marks
from datamodules.discover.listing import FileRow, file_key
from datamodules.discover.roles import Roles
from datamodules.discover.words import first_spellings, is_missing, label_key
from datamodules.options import DataOptions
from datamodules.remarks import Remarks, some

_LEAST_WITH_SEVERAL = 0.05  # of the images; where fewer have several rows that differ, those may be mistakes


@dataclass
class _Entry:
    """All the rows about one image."""

    sample: FileRow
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
                sample = FileRow(path, "", usual_split if split is None else split)
                entry = entries.setdefault((file_key(path), sample.split), _Entry(sample, table.where(row)))
                roles.add_to(entry.sample, row)
                entry.rows += [] if marks is None else [marks]
    return list(entries.values())


def _offer(entries: list[_Entry], spellings: dict[str, str]) -> str:
    return f"data.finding= {offer([entry.rows for entry in entries], spellings)}"


def _classes(tables: Sequence[Roles], entries: list[_Entry], spellings: dict[str, str]) -> list[str | Mark]:
    found = [names_of(entry.rows, spellings) for entry in entries]
    cures = "To predict several together, pass data.findings=[a,b]. To tell one from the rest, pass"
    for roles in tables:
        if roles.labels and roles.labels.are_findings:
            raise ValueError(
                f"{roles.table} seems to list findings, of which an image may have several. {cures} "
                f"{_offer(entries, spellings)}. If one column or the folders hold the classes, pass "
                "data.columns.label= with its title, or none."
            )
    for entry, names in zip(entries, found, strict=True):
        if len(names) > 1:
            raise ValueError(
                f"{entry.where}: the image has several rows, with the labels {some(names)}. Mend them, unless they "
                f"are findings. {cures} {_offer(entries, spellings)}."
            )
    return [names[0] if names else Mark.MISSING for names in found]


def _clear_findings(
    tables: Sequence[Roles], entries: list[_Entry], spellings: dict[str, str], folders_are_classes: bool
) -> list[str]:
    """All of them, where the table clearly has findings. Columns of marks beside class folders may be covariates."""
    labels = [roles.labels for roles in tables if roles.labels]
    are_columns = any(own.are_columns for own in labels)
    several = sum(len(names_of(entry.rows, spellings)) > 1 for entry in entries)
    is_clear = any(own.are_findings for own in labels) or several >= max(3, _LEAST_WITH_SEVERAL * len(entries))
    names = all_findings(spellings, are_columns)
    return names if is_clear and len(names) > 1 and not (are_columns and folders_are_classes) else []


def _one_finding(entries: list[_Entry], spellings: dict[str, str], options: DataOptions) -> list[str | Mark]:
    names = [name for name in spellings if label_key(name) == label_key(str(options.finding))]
    if not names:
        raise ValueError(f"There is no finding {options.finding!r}. Pass {_offer(entries, spellings)}.")
    finding = spellings[names[0]]
    marks = [mark_of(entry.rows, names) for entry in entries]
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


def label_images(
    tables: Sequence[Roles], options: DataOptions, remarks: Remarks, folders_are_classes: bool
) -> list[FileRow]:
    entries = _entries(tables)
    spellings = first_spellings(name for entry in entries for marks in entry.rows for name in marks)
    if merged := [f"{name!r} as {first!r}" for name, first in spellings.items() if name != first]:
        remarks.warn(f"Labels are spelled in more than one way; reading {some(merged)}.")
    labels: list[str | Mark]
    if options.finding is not None:
        labels = _one_finding(entries, spellings, options)
        remarks.note(f"{options.finding} counts as absent wherever it is not marked.")
    elif findings := options.findings or _clear_findings(tables, entries, spellings, folders_are_classes):
        marks = mark_findings([entry.rows for entry in entries], findings, spellings, options, remarks)
        for entry, own in zip(entries, marks, strict=True):
            entry.sample.marks = own
        labels = ["" if entry.rows else Mark.MISSING for entry in entries]
        for blank in {roles.labels.blank for roles in tables if roles.labels} - {None}:
            remarks.note(f"A blank mark counts as {'absent' if blank else 'missing'}; data.blank= changes that.")
    else:
        options.refuse(["uncertain", "blank"], "the table has classes. For one finding, choose it with data.finding=.")
        labels = _classes(tables, entries, spellings)
    pairs = list(zip(entries, labels, strict=True))
    if unlabelled := [entry for entry, label in pairs if label == Mark.MISSING]:
        if not options.skip_unlabelled:
            raise ValueError(
                f"{unlabelled[0].where}: its label is missing, as for {len(unlabelled):,} images in all. "
                "Mend those rows, or pass data.skip_unlabelled=true."
                + " If a blank cell means no finding, pass data.blank=absent."
                * (entries[0].sample.marks is not None)
            )
        remarks.warn(f"{len(unlabelled):,} images have no label, and are skipped.")
        remarks.leave_out((entry.sample.path for entry in unlabelled), "unlabelled", "its label is missing")
    if uncertain := [entry.sample.path for entry, label in pairs if label == Mark.UNCERTAIN]:
        remarks.note(f"{len(uncertain):,} images with an uncertain mark are skipped.")
        remarks.leave_out(uncertain, "uncertain", "data.uncertain=skip")
    return [replace(entry.sample, label=label) for entry, label in pairs if isinstance(label, str)]
