"""Which sequences are used, and which scans are one sample with them."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.discover.exams import BIDS_COPY, Named, may_name_sequences, name_scans
from datamodules.discover.listing import FileRow
from datamodules.discover.words import PATIENT_WORDS, words_of
from datamodules.options import BY_SERIES, NO_COLUMN, DataOptions
from datamodules.remarks import FoundSequence, Remarks, some
from datamodules.sequence_names import usual_name

_FEW = 0.1  # So small a share of the exams is an exception, and decides nothing for the set.
_MOST_REPEATS = 4  # More scans of one sequence are no repeats: they are time points, or patients with one id.
_DERIVED = re.compile(r"DERIVED|REFORMATTED|\b(MPR|MIP|SUB)\b")

Exams = Mapping[str, Sequence[Named]]
Chosen = dict[str, dict[str, list[Named]]]  # by exam and sequence, the best fitting scan first


def sequences_override(names: Iterable[str]) -> str:
    return shlex.quote(f"data.sequences=[{','.join(names)}]")


def _tells_more(of_exams: Sequence[set[tuple[str, ...]]], finer: int) -> bool:
    """A finer one of `Naming.names` is taken where it keeps scans apart, unless the set spells it in many ways."""
    told_apart = sum(len({names[finer] for names in scans}) > 1 for scans in of_exams)
    holders = Counter(name for scans in of_exams for name in {names[finer] for names in scans})
    return told_apart > _FEW * len(of_exams) and max(holders.values()) >= (1 - _FEW) * len(of_exams)


def _sequence_names(exams: Exams) -> dict[tuple[str, str, str], str]:
    """Chooses among each scan's `Naming.names`. Axial series need no finer names just because coronal ones have one."""
    chosen = {scan.naming.names: scan.naming.names[0] for scans in exams.values() for scan in scans}
    for finer in 1, 2:
        alike: dict[str, dict[str, set[tuple[str, ...]]]] = defaultdict(lambda: defaultdict(set))
        for exam, scans in exams.items():
            for names in (scan.naming.names for scan in scans):
                alike[chosen[names]][exam].add(names)
        divided = {name for name, of_exams in alike.items() if _tells_more(list(of_exams.values()), finer)}
        chosen = {names: names[finer] if name in divided else name for names, name in chosen.items()}
    return chosen


def _found(exams: Exams) -> list[FoundSequence]:
    names, holders, patients = _sequence_names(exams), defaultdict(set), defaultdict(set)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for exam, scans in exams.items():
        for row, naming, *_ in scans:
            if name := names[naming.names]:
                holders[name].add(exam)
                patients[name].add((row.header and row.header.ids[0]) or exam)
                spellings[name][naming.description or name] += 1
    found = (
        FoundSequence(
            name, [text for text, _ in spellings[name].most_common()], len(holders[name]), len(patients[name])
        )
        for name in holders
    )
    return sorted(found, key=lambda sequence: (-sequence.exams, sequence.name))


def _listed(found: Sequence[FoundSequence]) -> str:
    return some(f"{sequence.name} ({sequence.exams:,})" for sequence in found) or "none"


def _merit(scan: Named) -> tuple[bool, int, int]:
    if header := scan.row.header:
        return not _DERIVED.search(header.description), len(scan.row.series) or header.frames, header.series_number
    run = re.search(r"_run-(\d+)", scan.row.path.name)
    return True, 0, int(run[1]) if run else 0


def _choose(exams: Exams, wanted: Sequence[str]) -> Chosen:
    """Of scans that fit equally well, an original comes first, then the one with more slices, then the later."""
    chosen: Chosen = {}
    for exam, scans in exams.items():
        fitting = defaultdict(list)
        for scan in scans:
            fit, _, name = max((scan.naming.fit(name), len(name), name) for name in wanted)
            if fit:
                fitting[name].append(((fit, *_merit(scan)), scan))
        chosen[exam] = {
            name: [scan for _, scan in sorted(ranked, key=lambda pair: pair[0], reverse=True)]
            for name, ranked in fitting.items()
        }
    return chosen


def _repeats(chosen: Chosen) -> int:
    return max(
        (len(scans) for of_exam in chosen.values() for scans in of_exam.values() if not scans[0].row.sample), default=0
    )


def _identity(row: FileRow) -> tuple[object, ...]:
    """Scans that differ in any of this cannot be one sample."""
    patients = (cell for title, cell in row.cells.items() if set(PATIENT_WORDS) & set(words_of(title)))
    return row.label, str(row.marks), row.split, row.group, *patients


def _across_classes(exams: Exams) -> list[list[Named]]:
    """Returns the exams whose sequences may have been sorted into different class folders."""
    namesakes: dict[tuple[str, ...], list[Named]] = defaultdict(list)
    for exam, scans in exams.items():
        namesakes[tuple(part for part in Path(exam).parts if part != scans[0].row.label)] += scans
    named = (scans for scans in namesakes.values() if all(scan.naming.usual and not scan.row.series for scan in scans))
    return [scans for scans in named if len({scan.naming.usual for scan in scans}) == len(scans)]


def _shared_by_most(exams: Exams, found: Sequence[FoundSequence], remarks: Remarks) -> list[str]:
    """Returns nothing where each scan is to be a sample of its own."""
    several = [scans for scans in exams.values() if len({scan.naming.names for scan in scans}) > 1]
    if not several:
        return []
    if any(len({_identity(scan.row) for scan in scans}) > 1 for scans in (*several, *_across_classes(exams))):
        remarks.note("The sequences of an exam differ in label, patient or split, so each scan is a sample of its own.")
        return []
    shared = [sequence.name for sequence in found if 2 * sequence.exams > len(exams)]
    chosen = _choose(exams, shared) if shared else {}
    without = len(exams) - sum(map(bool, chosen.values()))
    are_volumes = all(scan.is_volume for scans in several for scan in scans)
    if not are_volumes:  # No picture is given up for a guess from its name.
        used = sum(len(of_exam) for of_exam in chosen.values())
        return shared if len(shared) > 1 and used == sum(map(len, exams.values())) else []
    if _repeats(chosen) > _MOST_REPEATS or (without and 2 * len(several) < len(exams)):
        return []
    if without > _FEW * len(exams):
        if not any(scan.row.header for scans in several for scan in scans):
            return []
        raise ValueError(
            f"The {len(exams):,} exams have several DICOM series, and {without:,} have none of those that most share. "
            f"The series and their exams are: {_listed(found)}. Choose by a part of their names, as in "
            f"{sequences_override([found[0].name])}, with | between spellings. "
            "Or pass data.sample=series to classify each."
        )
    return shared


def _require_found(chosen: Chosen, wanted: Sequence[str], found: Sequence[FoundSequence], is_stored: bool) -> None:
    present = {name for of_exam in chosen.values() for name in of_exam}
    if is_stored and not present:
        raise ValueError(
            f"The model takes the sequences {some(wanted)}, and these scans have: {_listed(found)}. Put each "
            "sequence's name in the name of its file, or of the folder of its DICOM series."
        )
    if not is_stored and (absent := [name for name in wanted if name not in present]):
        raise ValueError(
            f"No scan fits {absent[0]!r} in data.sequences. The sequences and their exams are: {_listed(found)}. "
            "Choose among them, or give a word of the files' names."
        )


def _require_few_repeats(chosen: Chosen) -> None:
    if (repeats := _repeats(chosen)) > _MOST_REPEATS:
        raise ValueError(
            f"One exam has {repeats:,} scans of one sequence, so it is not clear which to use. Give a longer part of "
            "its name in data.sequences, or pass data.sample=series to classify each."
        )


def _with_unnamed(chosen: Chosen, exams: Exams, name: str) -> None:
    """A model of one sequence takes an exam's only scan, unless that is plainly of another."""
    for exam, scans in exams.items():
        if not chosen[exam] and len(scans) == 1 and not scans[0].naming.usual:
            chosen[exam][name] = list(scans)


def _report(chosen: Chosen, exams: Exams, wanted: Sequence[str], remarks: Remarks) -> None:
    counts = Counter(name for of_exam in chosen.values() for name in of_exam)
    used = some(f"{name} ({counts[name]:,})" for name in wanted)
    remarks.note(f"The sequences in use, with their exams: {used}. data.sequences chooses others.")
    if without := [exam for exam in exams if not chosen[exam]]:
        remarks.warn(f"{len(without):,} exams have none of the sequences in use, and are left out.", without, most=3)
    if lacking := [exam for exam in exams if 0 < len(chosen[exam]) < len(wanted)]:
        remarks.warn(f"{len(lacking):,} exams lack a sequence, and are used without it.", lacking, most=3)


def _kept(chosen: Chosen, named: Sequence[Named], keeps_apart: bool, remarks: Remarks) -> dict[int, str]:
    """Returns the sequence of each scan that is used, by its identity. The remarks account for the others."""
    sequence_of: dict[int, str] = {}
    repeats: set[int] = set()
    for name, scans in (pair for of_exam in chosen.values() for pair in of_exam.items()):
        kept = scans if keeps_apart or scans[0].row.sample else scans[:1]
        sequence_of |= {id(scan): name for scan in kept}
        repeats |= set(map(id, scans[len(kept) :]))
    used_files = {scan.row.path for scan in named if id(scan) in sequence_of}
    others = [scan for scan in named if scan.row.path not in used_files]
    for scan in others:
        why = "its exam has a larger or later scan of this sequence" if id(scan) in repeats else "it is not in use"
        why = f"it is {scan.unfit}" if scan.unfit else why
        detail = f"{scan.naming.description or scan.naming.names[0] or 'no name'}: {why}"
        remarks.leave_out(scan.row.series or [scan.row.path], "other sequence", detail)
    if others:
        remarks.note(f"Scans that are repeats or of other sequences are left out: {len(others):,}.")
    return sequence_of


def _without(rows: Sequence[FileRow], unfit: Sequence[Named], remarks: Remarks) -> list[FileRow]:
    for scan in (by_path := {scan.row.path: scan for scan in unfit}).values():
        remarks.leave_out(scan.row.series or [scan.row.path], "other sequence", f"it is {scan.unfit}")
    if unfit:
        remarks.note(f"Scans that are left out, such as one that is {unfit[0].unfit}: {len(by_path):,}.")
    return [row for row in rows if row.path not in by_path]


def _exams_of(named: Sequence[Named]) -> Exams:
    """A 4-D file that is all that its exam has stays, so that reading it says what is wrong."""
    exams = defaultdict(list)
    for scan in named:
        exams[scan.exam].append(scan)
    kept = {exam: [scan for scan in scans if not scan.unfit] for exam, scans in exams.items()}
    return {exam: kept[exam] or scans for exam, scans in exams.items() if kept[exam] or scans[0].unfit != BIDS_COPY}


def with_sequences(
    rows: Sequence[FileRow], root: Path, options: DataOptions, remarks: Remarks, is_stored: bool
) -> list[FileRow]:
    """Keeps the scans of the sequences in use, and joins those of an exam. The list may be one that `is_stored`."""
    wanted = sorted(options.sequences if is_stored else set(map(usual_name, options.sequences)))
    keeps_apart = options.sample in (NO_COLUMN, BY_SERIES)
    if not wanted and (is_stored or keeps_apart or not may_name_sequences(rows)):
        return list(rows)
    named = name_scans(rows, root, options)
    exams = _exams_of(named)
    found = _found(exams)
    if not wanted:
        wanted = sorted(_shared_by_most(exams, found, remarks))
    if wanted or any(row.series for row in rows):
        remarks.sequences = found
    if not wanted:
        in_exams = {id(scan) for scans in exams.values() for scan in scans}
        return _without(rows, [scan for scan in named if id(scan) not in in_exams], remarks)
    remarks.note(f"The sequences that were found, with their exams: {_listed(found)}.")
    chosen = _choose(exams, wanted)
    if is_stored and len(wanted) == 1:
        _with_unnamed(chosen, exams, wanted[0])
    _require_found(chosen, wanted, found, is_stored)
    if not keeps_apart:
        _require_few_repeats(chosen)
        _report(chosen, exams, wanted, remarks)
    sequence_of = _kept(chosen, named, keeps_apart, remarks)
    joins = not (keeps_apart or options.joins_files)
    return [
        replace(
            scan.row,
            sequence=sequence_of[id(scan)],
            sample=scan.exam if joins and (len(wanted) > 1 or scan.row.series) else scan.row.sample,
        )
        for scan in named
        if id(scan) in sequence_of
    ]
