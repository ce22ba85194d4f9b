"""The files of each DICOM series as one scan, before any pixel is read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from datamodules.discover.listing import FileRow
from datamodules.discover.samples import require_one_split
from datamodules.labels import shared_label, shared_marks
from datamodules.options import BY_SERIES, DataOptions
from datamodules.read.files import natural_order
from datamodules.read.headers import read_header


def _as_one(slices: list[FileRow], options: DataOptions) -> FileRow:
    slices = sorted(slices, key=lambda own: natural_order(str(own.path)))
    middle = slices[len(slices) // 2]
    name = f"The series of {middle.path}"
    require_one_split({own.split for own in slices}, name)
    series = replace(middle, series=[own.path for own in slices], cells={})
    series.masks = list(dict.fromkeys(mask for row in slices for mask in row.masks))
    if middle.marks is None:
        series.label = shared_label({own.label for own in slices}, name, options)
    else:
        marks = shared_marks([list((own.marks or {}).values()) for own in slices])
        series.marks = dict(zip(middle.marks, marks.tolist(), strict=True))
    for own in slices:
        series.add_cells(own.cells)
    return series


def join_series(samples: Sequence[FileRow], options: DataOptions) -> list[FileRow]:
    """Slices become a volume only where files are joined into samples. A series without positions stays its views."""
    if not (options.joins_files or any(sample.sample for sample in samples)):
        return list(samples)
    scans: dict[object, list[FileRow]] = defaultdict(list)
    names: dict[str, str] = {}
    in_folder = Counter[object]()
    for place, sample in enumerate(samples):
        header = read_header(sample.path)
        uid = header.ids[2] if header else ""
        if uid and options.sample == BY_SERIES and not sample.sample:
            if uid not in names:  # the UID itself must reach no output
                in_folder[folder := sample.path.parent] += 1
                names[uid] = f"{folder} (series {in_folder[folder]})" if in_folder[folder] > 1 else str(folder)
            sample = replace(sample, sample=names[uid])
        scans[(uid, sample.sample) if uid and header and header.is_slice else place].append(sample)
    return [slices[0] if len(slices) == 1 else _as_one(slices, options) for slices in scans.values()]
