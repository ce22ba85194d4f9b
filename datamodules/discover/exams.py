"""Which scans were taken of one patient at one time, and what each one's sequence is called. No pixel is read."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datamodules.channels import CHANNEL, channels_in
from datamodules.discover.listing import FileRow
from datamodules.discover.sequence_names import Naming, PathNames, naming_of
from datamodules.discover.words import name_without_suffix, side_in
from datamodules.read.volumes import is_volume_file

_NNUNET = re.compile(r"(.+)_000(\d)")
_BIDS = re.compile(r"(sub-[^\W_]+(?:_ses-[^\W_]+)?)((?:_[a-z]+-[^\W_]+)*_[^\W_]+)")
_DATATYPES = {"anat", "dwi", "func", "perf", "pet", "fmap"}
_WORD = re.compile(r"[^\W_]+")
_MODALITIES = {"CT": "ct", "PT": "pet"}


class Named(NamedTuple):
    row: FileRow
    naming: Naming
    exam: str  # It becomes the name of their sample.
    is_volume: bool


def _is_scanned_volume(row: FileRow) -> bool:
    header = row.header
    return bool(row.series or (header and header.frames > 1 and header.modality in ("MR", *_MODALITIES)))


def _naming_in_header(row: FileRow) -> Naming:
    assert row.header
    header, is_volume = row.header, _is_scanned_volume(row)
    if not is_volume:
        return naming_of(header.view or header.series_description, False)
    naming = naming_of(header.series_description, True)
    usual = naming.usual or naming_of(row.path.parent.name, True).usual
    if header.modality in _MODALITIES:  # The description of either often mentions both.
        is_phase = header.modality == "CT" and usual not in ("", "pet")
        usual = usual if is_phase else _MODALITIES[header.modality]
    return Naming(usual, header.plane or naming.plane, header.series_description, row.path.parent.name)


def _of_dicom(rows: Sequence[FileRow], by_patient: bool) -> Iterator[Named]:
    exams = defaultdict(list)
    for row in rows:
        assert row.header
        patient, study, _ = row.header.ids
        side = "" if _is_scanned_volume(row) else row.header.side or side_in(row.path.name) or ""
        exams[patient, "" if by_patient and patient else study, side].append(row)
    in_folder = Counter[str]()
    for members in exams.values():  # The ids themselves must reach no output.
        in_folder[folder := os.path.commonpath([row.path.parent for row in members])] += 1
        exam = f"{folder} (exam {in_folder[folder]})" if in_folder[folder] > 1 else folder
        yield from (Named(row, _naming_in_header(row), exam, _is_scanned_volume(row)) for row in members)


def _split(path: Path, root: Path) -> tuple[Path, list[str]]:
    """Returns the root as the path writes it, and the parts below it, without the file's suffix."""
    whole = path.absolute()
    depth = min(len(whole.relative_to(root).parts), len(path.parts)) if whole.is_relative_to(root) else 1
    *folders, name = path.parts[-depth:]
    return Path(*path.parts[:-depth]), [*folders, name_without_suffix(name)]


def _exam_name(top: Path, parts: Iterable[str]) -> str:
    kept = list(filter(None, parts))
    return str(top.joinpath(*(kept[:-1] if kept[-2:-1] == kept[-1:] else kept)))


def _several(named: Sequence[Named]) -> int:
    """Counts the scans that share their exam."""
    return sum(count for count in Counter(scan.exam for scan in named).values() if count > 1)


def _with_one_spelling(named: Sequence[Named]) -> list[Named]:
    """P7_t1 and P007_t2 are one exam, unless each of the two has the same sequence."""
    keys = [re.sub(r"(?<!\d)0+(?=\d)", "", scan.exam) for scan in named]
    spellings, namings = defaultdict(set), defaultdict(list)
    for key, scan in zip(keys, named, strict=True):
        spellings[key].add(scan.exam)
        namings[key].append(scan.naming.names[0])
    joined = {key: min(spellings[key]) for key, names in namings.items() if len(set(names) - {""}) == len(names)}
    return [scan._replace(exam=joined.get(key, scan.exam)) for key, scan in zip(keys, named, strict=True)]


def _of_paths(rows: Sequence[FileRow], root: Path, wanted: Sequence[str], is_volume: bool) -> list[Named]:
    names, places = PathNames(wanted, is_volume), [_split(row.path, root) for row in rows]
    channels = [_NNUNET.fullmatch(parts[-1]) for _, parts in places]
    are_channels = is_volume and all(channels) and any(found and found[2] == "0" for found in channels)
    named, by_start = [], []
    for row, (top, parts), channel in zip(rows, places, channels, strict=True):
        bids, is_in_datatype = _BIDS.fullmatch(parts[-1]), not _DATATYPES.isdisjoint(parts[-2:-1])
        if are_channels and channel:
            naming, rest = Naming(CHANNEL.format(channel[2])), [*parts[:-1], channel[1]]
            start = rest
        elif is_volume and bids and (is_in_datatype or naming_of(bids[2], True).usual):
            naming = naming_of(bids[2][1:], True)
            rest = start = [*parts[: -1 - is_in_datatype], bids[1]]
        elif (naming := names.naming(parts)) == Naming():
            rest = start = [*parts[:-1], row.path.name]
        else:
            rest, start = names.without_names(parts), names.before_name(parts)
        named.append(Named(row, naming, _exam_name(top, rest), is_volume))
        by_start.append(Named(row, naming, _exam_name(top, start), is_volume))
    named, by_start = _with_one_spelling(named), _with_one_spelling(by_start)
    kinds = {(scan.exam, scan.naming.names[1]) for scan in by_start}
    is_unambiguous = len(kinds) >= 0.9 * len(by_start)  # Otherwise the patient's id follows the sequence's name.
    return by_start if is_volume and is_unambiguous and _several(by_start) > _several(named) else named


def _with_channels(scan: Named) -> list[Named]:
    if (count := channels_in(scan.row.path)) == 1:
        return [scan]
    names = (f"{scan.naming.usual} {CHANNEL.format(channel)}".strip() for channel in range(count))
    return [scan._replace(row=replace(scan.row), naming=Naming(name)) for name in names]


def may_name_sequences(rows: Sequence[FileRow]) -> bool:
    """This is quick, so that a large set of plain pictures is not named one by one."""
    words = {word for row in rows for word in _WORD.findall(str(row.path))}
    return any(row.header or is_volume_file(row.path) for row in rows) or PathNames((), False).is_in(words)


def name_scans(rows: Sequence[FileRow], root: Path, wanted: Sequence[str], by_patient: bool) -> list[Named]:
    """Returns the scans in the rows' order. A file with several channels gives one for each."""
    volumes: list[FileRow] = []
    pictures: list[FileRow] = []
    in_headers, slices = [], []
    in_series = Counter(row.header.ids[2] for row in rows if row.header and row.header.is_slice and not row.series)
    for row in rows:
        is_volume = _is_scanned_volume(row)
        if row.header and row.header.ids[2] and in_series[row.header.ids[2]] > 1:  # Each has a label of its own.
            slices.append(Named(row, _naming_in_header(row), str(row.path), False))
        elif row.header and any(row.header.ids[:2]) and (is_volume or _naming_in_header(row).usual):
            in_headers.append(row)
        else:
            (volumes if is_volume or is_volume_file(row.path) else pictures).append(row)
    named = [
        *slices,
        *_of_dicom(in_headers, by_patient),
        *_of_paths(volumes, root, wanted, True),
        *_of_paths(pictures, root, wanted, False),
    ]
    of_row = {id(scan.row): scan._replace(exam=scan.row.sample or scan.exam) for scan in named}
    return [channel for row in rows for channel in _with_channels(of_row[id(row)])]
