"""Which scans were taken of one patient at one time, and what each one's sequence is called. No pixel is read."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datamodules.channels import channel_names, naming_of_channel
from datamodules.discover.listing import ROW, FileRow
from datamodules.discover.words import name_without_suffix, side_in
from datamodules.options import BY_GROUP, DataOptions
from datamodules.read.volumes import MOST_CHANNELS, is_volume_file, volume_count
from datamodules.sequence_names import Naming, PathNames, naming_of, usual_name

BIDS_COPY = "a derivative or a source in BIDS"
_NNUNET = re.compile(r"(.+)_00(\d\d)")
_BIDS = re.compile(r"(sub-[^\W_]+(?:_ses-[^\W_]+)?)((?:_[a-z]+-[^\W_]+)*_[^\W_]+)")
_DATATYPES = {"anat", "dwi", "func", "perf", "pet", "fmap"}
_WORD = re.compile(r"[^\W_]+")
_MODALITIES = {"CT": "ct", "PT": "pet"}
_PLANNING = re.compile(r"(?<![a-z])(survey|loc|smart ?brain|calibration|ref ?scan)(?![a-z])", re.IGNORECASE)


class Named(NamedTuple):
    row: FileRow
    naming: Naming
    exam: str  # It becomes the name of their sample.
    is_volume: bool
    unfit: str = ""  # what it is, if that makes it no scan to classify


def _is_scanned_volume(row: FileRow) -> bool:
    header = row.header
    return bool(row.series or (header and header.frames > 1 and header.modality in ("MR", *_MODALITIES)))


def _naming_in_header(row: FileRow, tells_agent: bool = False) -> Naming:
    assert row.header
    header, is_volume = row.header, _is_scanned_volume(row)
    if not is_volume:
        return naming_of(header.view or header.series_description, False)
    naming = naming_of(header.series_description, True, tells_agent and header.has_agent)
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
        # Some scanners name the agent in every series of an exam.
        tells_agent = not all(row.header and row.header.has_agent for row in members)
        for row in members:
            naming, is_volume = _naming_in_header(row, tells_agent), _is_scanned_volume(row)
            is_localiser = is_volume and len(members) > 1 and _PLANNING.search(naming.description)
            yield Named(row, naming, exam, is_volume, "a localiser" if is_localiser else "")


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


def _shared_names(rows: Sequence[FileRow]) -> list[str]:
    """Where most folders have the same few files, such as pre and post, their names are those of sequences."""
    counts = Counter(usual_name(name_without_suffix(row.path.name)) for row in rows)
    least = max(1, len({row.path.parent for row in rows}) / 2)
    shared = [name for name, count in counts.items() if count > least and not re.search(r"\d", name)]
    return shared if len(shared) > 1 and not any(map(side_in, shared)) else []


def _naming_by_column(row: FileRow, is_volume: bool) -> Naming:
    """A table may have a column of files for each sequence."""
    titles = (title for title, cell in row.cells.items() if title != ROW and Path(cell).name == row.path.name)
    found = [naming_of(title, is_volume) for title in titles] if row.sample else []
    return found[0] if len(found) == 1 and (is_volume or found[0].usual) else Naming()


def _of_paths(rows: Sequence[FileRow], root: Path, options: DataOptions, is_volume: bool) -> list[Named]:
    wanted = [*map(usual_name, options.sequences)] or (_shared_names(rows) if is_volume else [])
    names, places = PathNames(wanted, is_volume), [_split(row.path, root) for row in rows]
    channels = [_NNUNET.fullmatch(parts[-1]) for _, parts in places]
    are_channels = is_volume and all(channels) and any(found and found[2] == "00" for found in channels)
    named, by_start = [], []
    for row, (top, parts), channel in zip(rows, places, channels, strict=True):
        bids, is_in_datatype = _BIDS.fullmatch(parts[-1]), not _DATATYPES.isdisjoint(parts[-2:-1])
        if are_channels and channel:
            naming, rest = (
                naming_of_channel(int(channel[2]), channel_names(row.path, options.channel_names)),
                [*parts[:-1], channel[1]],
            )
            start = rest
        elif is_volume and bids and (is_in_datatype or naming_of(bids[2], True).usual):
            naming = naming_of(bids[2][1:], True)
            rest = start = [*parts[: -1 - is_in_datatype], bids[1]]
        elif (naming := names.naming(parts)) == Naming():
            rest = start = [*parts[:-1], row.path.name]
            naming = _naming_by_column(row, is_volume)
        else:
            rest, start = names.without_names(parts), names.before_name(parts)
        named.append(Named(row, naming, _exam_name(top, rest), is_volume))
        by_start.append(Named(row, naming, _exam_name(top, start), is_volume))
    named, by_start = _with_one_spelling(named), _with_one_spelling(by_start)
    kinds = {(scan.exam, scan.naming.names[1]) for scan in by_start}
    is_unambiguous = len(kinds) >= 0.9 * len(by_start)  # Otherwise the patient's id follows the sequence's name.
    return by_start if is_volume and is_unambiguous and _several(by_start) > _several(named) else named


def _without_derivatives(named: Sequence[Named], root: Path) -> list[Named]:
    """BIDS keeps processed copies of its scans, and their sources, in folders of fixed names."""
    paths = [_split(scan.row.path, root)[1] for scan in named]
    are_copies = [not {"derivatives", "sourcedata"}.isdisjoint(parts[:-1]) for parts in paths]
    if not any(_BIDS.fullmatch(parts[-1]) for parts, is_copy in zip(paths, are_copies, strict=True) if not is_copy):
        return list(named)
    pairs = zip(named, are_copies, strict=True)
    return [scan._replace(unfit=BIDS_COPY) if is_copy else scan for scan, is_copy in pairs]


def _with_channels(scan: Named, stored: Sequence[str]) -> list[Named]:
    if (count := volume_count(scan.row.path)) > MOST_CHANNELS:
        return [scan._replace(unfit=f"4-D, with {count:,} volumes")]
    if count == 1:
        return [scan]
    names, usual = channel_names(scan.row.path, stored), scan.naming.usual
    namings = (naming_of_channel(number, names if len(names) == count else ()) for number in range(count))
    return [
        scan._replace(
            row=replace(scan.row), naming=naming if naming.channel else Naming(f"{usual} {naming.usual}".strip())
        )
        for naming in namings
    ]


def may_name_sequences(rows: Sequence[FileRow]) -> bool:
    """This is quick, so that a large set of plain pictures is not named one by one."""
    words = {word for row in rows for word in _WORD.findall(str(row.path))}
    return any(row.header or is_volume_file(row.path) for row in rows) or PathNames((), False).is_in(words)


def name_scans(rows: Sequence[FileRow], root: Path, options: DataOptions) -> list[Named]:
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
        *_of_dicom(in_headers, options.sample == BY_GROUP),
        *_of_paths(volumes, root, options, True),
        *_of_paths(pictures, root, options, False),
    ]
    of_row = {id(scan.row): scan._replace(exam=scan.row.sample or scan.exam) for scan in named}
    named = _without_derivatives([of_row[id(row)] for row in rows], root)
    return [channel for scan in named for channel in _with_channels(scan, options.channel_names)]
