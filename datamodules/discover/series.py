"""The files of each DICOM series as one scan, before any pixel is read."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from datamodules.discover.listing import FileRow
from datamodules.discover.samples import require_one_split
from datamodules.labels import shared_label, shared_marks
from datamodules.options import BY_SERIES, DataOptions
from datamodules.read.files import natural_order
from datamodules.read.headers import read_header
from datamodules.remarks import Remarks

_FEWEST_SLICES = 3


def _as_one(slices: list[FileRow], options: DataOptions) -> FileRow:
    slices = sorted(slices, key=lambda row: natural_order(str(row.path)))
    middle = slices[len(slices) // 2]
    name = f"The series of {middle.path}"
    require_one_split({row.split for row in slices}, name)
    series = replace(middle, series=[row.path for row in slices], cells={})
    series.masks = list(dict.fromkeys(mask for row in slices for mask in row.masks))
    series.boxes = middle.boxes
    if len({tuple(row.boxes) for row in slices}) > 1:  # Otherwise the table's rows are about the whole series.
        series.boxes = [box._replace(first=at, last=at) for at, row in enumerate(slices) for box in row.boxes]
    if middle.marks is None:
        series.label = shared_label({row.label for row in slices}, name, options)
    else:
        marks = shared_marks([list((row.marks or {}).values()) for row in slices])
        series.marks = dict(zip(middle.marks, marks.tolist(), strict=True))
    for row in slices:
        series.add_cells(row.cells)
    return series


def with_headers(rows: Sequence[FileRow]) -> list[FileRow]:
    return [
        replace(row, header=header) if not row.header and (header := read_header(row.path)) else row for row in rows
    ]


def _series_uid(row: FileRow) -> str:
    return row.header.ids[2] if row.header else ""


def _is_slice(row: FileRow) -> bool:
    return bool(row.header and row.header.is_slice and _series_uid(row))


def _is_stack(slices: Sequence[FileRow]) -> bool:
    """Chosen key slices lie at uneven steps, and the frames of a film lie in one place."""
    depths = np.unique([round(row.header.depth, 2) for row in slices if row.header])
    if len(depths) < max(_FEWEST_SLICES, len(slices) / 2):
        return False
    steps = np.diff(depths)
    return bool(np.isclose(steps[:, None], steps, rtol=0.1).sum(1).max() >= max(2, len(steps) / 3))


def _differ(slices: Collection[FileRow]) -> bool:
    return len({(row.label, str(row.marks), row.split) for row in slices}) > 1


def are_volumes(rows: Sequence[FileRow], remarks: Remarks) -> bool:
    """Tells whether the labels belong to whole series, and most slices lie in a series that is a volume."""
    of_series = defaultdict(list)
    for row in filter(_is_slice, rows):
        of_series[_series_uid(row)].append(row)
    stacks = [slices for slices in of_series.values() if _is_stack(slices)]
    if 2 * sum(map(len, stacks)) <= sum(map(len, of_series.values())):
        return False
    if differing := sum(map(_differ, of_series.values())):
        remarks.note(f"The slices of {differing:,} DICOM series differ in label or split, so each slice is a sample.")
        return False
    remarks.note("Each DICOM series is read as one volume. With data.sample=none, each slice is a sample.")
    return True


def with_series_names(rows: Sequence[FileRow], of_views: bool = False) -> list[FileRow]:
    """Names a sample after the folder of its series, since the UID must reach no output."""
    names: dict[str, str] = {}
    in_folder = Counter[object]()
    named = []
    for row in rows:
        if (uid := _series_uid(row)) and not row.sample and (of_views or row.series):
            if uid not in names:
                in_folder[folder := row.path.parent] += 1
                names[uid] = f"{folder} (series {in_folder[folder]})" if in_folder[folder] > 1 else str(folder)
            row = replace(row, sample=names[uid])
        named.append(row)
    return named


def join_series(rows: Sequence[FileRow], options: DataOptions, by_default: bool = False) -> list[FileRow]:
    """Slices become a volume `by_default`, or where files are joined. A series without positions stays its views."""
    if not (by_default or options.joins_files or any(row.sample for row in rows)):
        return list(rows)
    rows = with_headers(rows)
    if options.sample == BY_SERIES:
        rows = with_series_names(rows, of_views=True)
    scans: dict[object, list[FileRow]] = defaultdict(list)
    for place, row in enumerate(rows):
        scans[(_series_uid(row), row.sample) if _is_slice(row) else place].append(row)
    return [slices[0] if len(slices) == 1 else _as_one(slices, options) for slices in scans.values()]
