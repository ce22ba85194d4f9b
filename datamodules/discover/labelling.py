"""From the rows of tables to one label or number for each image, or to its findings."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath

from datamodules.columns import TRAIN
from datamodules.discover.cells import Mark, mark_in
from datamodules.discover.findings import all_findings, label_by_finding, mark_findings, offer
from datamodules.discover.label_columns import FINDINGS, Form, Labels, majority, wants_classes, wants_findings
from datamodules.discover.listing import FileRow, file_key
from datamodules.discover.roles import Roles
from datamodules.discover.several_rows import Entry, Opinion, are_rows_of_findings, difference_among
from datamodules.discover.table import override
from datamodules.discover.titles import names_visit
from datamodules.discover.words import first_spellings, is_missing, spelling
from datamodules.labels import number_text
from datamodules.options import DataOptions
from datamodules.remarks import Remarks, some


def _entries(tables: Sequence[Roles]) -> list[Entry]:
    names_tell_splits = {roles.split_by_name or TRAIN for roles in tables} > {TRAIN}
    # A table may list more patients than have images. Where images lack a row too, their ids may just be misspelt.
    labels_all = {path for roles in tables for files in roles.files for path in files} >= set(tables[0].locator.images)
    entries: dict[tuple[str, int], Entry] = {}
    for roles in tables:
        assert roles.labels
        table = roles.table
        split_of_table = (roles.split_by_name or TRAIN) if names_tell_splits else TRAIN
        for row, (written, marks) in enumerate(zip(table.columns[roles.path], roles.labels.rows, strict=True)):
            if not roles.files[row]:
                is_formula = re.fullmatch(r"#[A-Z/0]+[?!]", written)  # A spreadsheet took the name for one.
                if not is_formula and (is_missing(written) or "\n" in written):
                    raise ValueError(f"{table.where(row)}: its path is missing or has an unclosed quote. Mend the row.")
                if is_formula or roles.rows.found(written) or (roles.has_rows_of_patients and labels_all):
                    continue  # The row may be about a visit or a side that has no image here.
            split = roles.split_of(row)
            reader = spelling(table.columns[roles.reader][row]) if roles.reader else ""
            for path in roles.files[row] or [roles.locator.root / PureWindowsPath(written).as_posix()]:
                file = FileRow(path, "", split_of_table if split is None else split)
                entry = entries.setdefault((file_key(path), file.split), Entry(file, table.where(row)))
                roles.add_to(entry.file, row)
                entry.opinions += [] if marks is None else [Opinion(marks, reader, roles, row)]
    return list(entries.values())


def _disagreement(disputed: Sequence[Entry], entries: Sequence[Entry], spellings: Mapping[str, str]) -> ValueError:
    """Returns the error that says what the rows of an image seem to be, with the cure for each reading."""
    first, difference = disputed[0], difference_among(disputed)
    roles = first.opinions[0].roles
    assert roles.labels
    labels, titles = roles.labels, [*difference.others, *difference.numbers]
    said = "different marks" if labels.are_findings else f"the labels {some(dict.fromkeys(first.names(spellings)))}"
    problem = f"{first.where}: the image has several rows, with {said}, as {len(disputed):,} images have in all."
    cures = ["Keep one row for each image."]
    if difference.are_places:
        problem += f" The rows differ in {some(difference.numbers, most=6)}, so they label places, not scans."
    else:
        problem += f" The rows differ in {some(titles, most=6)}, which the paths do not show." if titles else ""
        cures += ["If the rows are visits or lesions, name each row's own files."] * roles.rows.are_ids
        if not roles.reader:
            cures.append("If the rows are readers, name them in a column called reader. The majority then decides.")
    cures.append(f"To ask whether any row has one label, pass data.finding= {offer(entries, spellings)}.")
    says_yes_or_no = all(mark_in(name) is not None for name in spellings.values())
    if not says_yes_or_no or (difference.others and not difference.are_places):
        column = override("columns.label", roles.table.choice_for(labels.titles[0]))
        cures.append(
            f"If each row is about a finding, pass data.target={FINDINGS}{f' {column}' * (not labels.are_marks)}."
        )
    return ValueError("\n  ".join([problem, *cures]))


def _require_one_visit(entries: Sequence[Entry], spellings: Mapping[str, str]) -> None:
    """Readers of different visits do not disagree, so they must not outvote each other."""
    with_readers = (entry for entry in entries if any(row.reader and row.roles.rows.are_ids for row in entry.opinions))
    disputed = [entry for entry in with_readers if len(set(map(frozenset, entry.names_by_reader(spellings)))) > 1]
    if any(map(names_visit, difference_among(disputed).others)):
        raise _disagreement(disputed, entries, spellings)


def _classes(entries: Sequence[Entry], spellings: Mapping[str, str], remarks: Remarks) -> list[str | Mark]:
    said = [entry.names_by_reader(spellings) for entry in entries]
    if disputed := [
        entry for entry, readers in zip(entries, said, strict=True) if max(map(len, readers), default=0) > 1
    ]:
        raise _disagreement(disputed, entries, spellings)
    votes = [[name for (name,) in readers] for readers in said]
    winners = list(map(majority, votes))
    outvoted = [sum(name != winner for name in names) for names, winner in zip(votes, winners, strict=True) if winner]
    if any(outvoted):
        remarks.note(
            f"Readers disagree about {sum(map(bool, outvoted)):,} images. The majority decides, so {sum(outvoted):,} "
            "rows are outvoted."
        )
    return [winner or Mark.MISSING for winner in winners]


def _numbers(entries: Sequence[Entry], spellings: Mapping[str, str], remarks: Remarks) -> list[str | Mark]:
    said = [entry.names_by_reader(spellings) for entry in entries]
    for entry, readers in zip(entries, said, strict=True):
        if differing := next((names for names in readers if len(names) > 1), None):
            raise ValueError(
                f"{entry.where}: the image has several rows, with the numbers {some(differing)}. Keep one row for each "
                "image. If the rows are readers, name them in a column called reader, and their mean is taken."
            )
    if several := sum(len(readers) > 1 for readers in said):
        remarks.note(f"{several:,} images have numbers of several readers, and get their mean.")
    means = (statistics.fmean(float(name) for (name,) in readers) if readers else None for readers in said)
    return [Mark.MISSING if mean is None else number_text(mean) for mean in means]


def _findings(
    labels: Sequence[Labels], entries: list[Entry], spellings: Mapping[str, str], options: DataOptions
) -> list[str]:
    """Returns the findings to predict, or nothing where the labels are classes."""
    if options.names_findings:
        return [str(options.finding)] if options.finding is not None else list(options.findings)
    are_findings = any(of_table.are_findings for of_table in labels)
    if not wants_findings(options):
        if not are_findings and (wants_classes(options) or not are_rows_of_findings(entries, spellings)):
            return []
        disputed = [entry for entry in entries if entry.has_conflicting_marks()]
        if disputed and not difference_among(disputed).are_places:
            raise _disagreement(disputed, entries, spellings)
    return all_findings(spellings, any(of_table.are_marks for of_table in labels))


def _leave_out_unlabelled(
    entries: Sequence[Entry], tables: Sequence[Roles], options: DataOptions, remarks: Remarks
) -> None:
    labels = [roles.labels for roles in tables if roles.labels]
    has_readers = any(roles.reader for roles in tables) or labels[0].reading.form == Form.READERS
    # A clinical table has gaps in most of its columns. A patient with a gap is like one that has no row.
    are_expected = options.columns.label is not None and all(roles.rows.are_ids for roles in tables)
    are_expected &= not any(of_table.are_findings for of_table in labels)
    are_expected |= all(of_table.are_numbers for of_table in labels)  # A blank measurement can mean nothing else.
    cause = "its label is missing" + " or its readers are tied" * has_readers
    if not (options.skip_unlabelled or are_expected):
        raise ValueError(
            f"{entries[0].where}: {cause}, as for {len(entries):,} images in all. "
            "Mend those rows, or pass data.skip_unlabelled=true."
            + " If a blank cell means no finding, pass data.blank=absent."
            * (wants_findings(options) or any(of_table.are_findings for of_table in labels))
        )
    remarks.warn(f"{len(entries):,} images have no label, and are skipped.")
    remarks.leave_out((entry.file.path for entry in entries), "unlabelled", cause)


def label_images(tables: Sequence[Roles], options: DataOptions, remarks: Remarks) -> list[FileRow]:
    entries, of_tables = _entries(tables), [roles.labels for roles in tables if roles.labels]
    spellings = first_spellings(name for entry in entries for row in entry.opinions for name in row.marks)
    if merged := [f"{name!r} as {first!r}" for name, first in spellings.items() if name != first]:
        remarks.warn(f"Labels are spelled in more than one way; reading {some(merged)}.")
    if not options.names_findings:
        _require_one_visit(entries, spellings)
    quantity = of_tables[0].titles[0] if all(of_table.are_numbers for of_table in of_tables) else None
    findings = [] if quantity else _findings(of_tables, entries, spellings, options)
    labels: list[str | Mark]
    if quantity:
        options.refuse(["uncertain", "blank"], f"{quantity!r} is a number.")
        labels = _numbers(entries, spellings, remarks)
    elif len(findings) == 1:
        labels = label_by_finding(entries, findings[0], spellings, options, remarks)
    elif findings:
        for entry, marks in zip(entries, mark_findings(entries, findings, spellings, options, remarks), strict=True):
            entry.file.marks = marks
        labels = ["" if entry.opinions else Mark.MISSING for entry in entries]
    else:
        options.refuse(["uncertain", "blank"], "the table has classes. For one finding, choose it with data.finding=.")
        labels = _classes(entries, spellings, remarks)
    if findings and any(entry.has_several_rows_of_one_reader for entry in entries):
        remarks.note("Where one reader has several rows for an image, a finding is present if any of them has it.")
    for blank in {of_table.blank for of_table in of_tables if findings} - {None}:
        remarks.note(f"A blank mark counts as {'absent' if blank else 'missing'}; data.blank= changes that.")
    pairs = list(zip(entries, labels, strict=True))
    if unlabelled := [entry for entry, label in pairs if label == Mark.MISSING]:
        _leave_out_unlabelled(unlabelled, tables, options, remarks)
    if uncertain := [entry.file.path for entry, label in pairs if label == Mark.UNCERTAIN]:
        remarks.note(f"{len(uncertain):,} images with an uncertain mark are skipped.")
        remarks.leave_out(uncertain, "uncertain", "data.uncertain=skip")
    return [replace(entry.file, label=label, quantity=quantity) for entry, label in pairs if isinstance(label, str)]
