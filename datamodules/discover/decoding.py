"""From a list of files to a manifest with their pixels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from datamodules.channels import channel_of
from datamodules.discover.listing import FileRow, manifest_of
from datamodules.manifest import Manifest
from datamodules.options import CROP, DataOptions
from datamodules.read.decoded import Decoded, decode_once, digests_of_ids
from datamodules.read.headers import read_header
from datamodules.read.image import ImageReader, Scan, UnreadableImage
from datamodules.read.label_maps import Masks
from datamodules.read.pictures import Pictures
from datamodules.read.reporting import report_reading
from datamodules.read.unread import UnreadScan, state_of_scans
from datamodules.read.volumes import is_volume_file
from datamodules.remarks import Remarks

_MOST_STUDIES = 10  # An id with more, and with most of a set's files, stands in for the real ones.
_EVIDENCE_SIDE = 16


def patient_keys(ids: np.ndarray) -> list[str | None] | None:
    """For each DICOM file, the digest of its PatientID, or else of its study's or series' UID.

    Anonymisers leave ids blank, or put one value in their place. That shows as a value that most files have.
    """
    keys: list[str | None] = [None] * len(ids)
    is_open = ids.any(1)
    for level, name in enumerate(["patient", "study", "series"]):
        is_usable = is_open & (ids[:, level] > 0)
        values, counts = np.unique(ids[is_usable, level], return_counts=True)
        if len(values) and counts.max() > 1:
            is_commonest = ids[:, level] == values[counts.argmax()]
            studies = len(np.unique(ids[is_commonest, 1]))
            if is_commonest[ids.any(1)].all() or (2 * counts.max() > len(ids) and studies >= _MOST_STUDIES):
                is_usable &= ~is_commonest
        for row in np.flatnonzero(is_usable).tolist():
            keys[row] = f"dicom-{name}-{ids[row, level]:016x}"
        is_open &= ~is_usable
    return keys if any(keys) else None


def _unread(row: FileRow, options: DataOptions) -> UnreadScan:
    """Masks are read with their scans only if the answers depend on them."""
    masks: Masks = [*row.masks, *row.boxes] if options.predicts_with_masks else []
    channel = channel_of(row.path, row.sequence, options.channel_names)
    return UnreadScan(str(row.path), row.path, row.series, masks, options.masks == CROP, row.sequence, channel)


def _scan(unread: UnreadScan, reader: ImageReader) -> Scan | UnreadableImage:
    try:
        return unread.read(reader).without_voxels()
    except UnreadableImage as error:
        return error


def _with_borrowed_masks(rows: Sequence[FileRow]) -> list[FileRow]:
    """A lesion is often drawn on one sequence only. The other volumes of its sample are cut to the same place."""
    drawn = {row.sample: row.masks for row in rows if row.sample and row.masks and is_volume_file(row.masks[0])}
    return [
        replace(row, masks=drawn.get(row.sample or "", ())) if row.sequence and not (row.masks or row.boxes) else row
        for row in rows
    ]


def _with_patients(manifest: Manifest, dicom_ids: np.ndarray) -> Manifest:
    is_wanted = manifest.options.dicom_groups and manifest.options.find_groups
    return replace(manifest, patients=patient_keys(dicom_ids)) if is_wanted else manifest


def _leave_out_unreadable(
    rows: Sequence[FileRow], errors: dict[int, str], options: DataOptions, remarks: Remarks
) -> None:
    reasons = [f"{'the series of ' * bool(rows[at].series)}{rows[at].path}: {why}" for at, why in errors.items()]
    found = f"{len(reasons):,} of {len(rows):,} images cannot be read"
    if not options.skip_unreadable:
        raise ValueError("\n  ".join([f"{found}. Mend or remove them, or pass data.skip_unreadable=true.", *reasons]))
    remarks.warn(f"{found}, and are skipped.", reasons, most=len(reasons))
    for at, why in errors.items():
        remarks.leave_out(rows[at].series or [rows[at].path], "unreadable", why)


def _leave_out_of_series(rows: list[FileRow], readable: Sequence[int], decoded: Decoded, remarks: Remarks) -> None:
    """Takes duplicate slices and odd pictures out of the rows, and renumbers the files that their frames name."""
    strays = defaultdict(set)
    for image, file, what in decoded.left_out:
        strays[image].add(file)
        remarks.leave_out([rows[readable[image]].series[file]], what, "by the position and size of its series' slices")
    for image, files in strays.items():
        row = rows[readable[image]]
        kept = [file for file in range(len(row.series)) if file not in files]
        series = [row.series[file] for file in kept]
        path = row.path if row.path in series else series[len(series) // 2]
        rows[readable[image]] = replace(row, path=path, series=series)
        if frames := decoded.pictures.frames:
            numbers = frames.facts["file"][slice(*frames.starts[image : image + 2])]
            numbers[:] = np.searchsorted(kept, numbers)
    if counts := Counter(what for _, _, what in decoded.left_out):
        kinds = " and ".join(f"{count:,} {what}{'s' * (count > 1)}" for what, count in counts.items())
        remarks.note(f"In {len(strays):,} DICOM series, these files are left out: {kinds}.")


def decode_files(
    rows: Sequence[FileRow], options: DataOptions, reader: ImageReader, remarks: Remarks | None = None
) -> Manifest:
    """Reads every file into the cache, for training. Those that cannot be read get no row."""
    rows = _with_borrowed_masks(rows) if options.masks == CROP else list(rows)
    scans = [_unread(row, options) for row in rows]
    decoded = decode_once(
        options,
        reader,
        state_of_scans(scans),
        lambda settled: ((_scan(scan, settled), 0) for scan in scans),
        len(rows),
        lambda at, settled: isinstance(_scan(scans[at], settled), Scan),  # The fault may have been the machine's.
    )
    remarks = remarks or Remarks()
    if decoded.errors:
        _leave_out_unreadable(rows, decoded.errors, options, remarks)
    readable = [at for at in range(len(rows)) if at not in decoded.errors]
    report_reading(reader, decoded, remarks, lambda image: rows[readable[image]].path)
    _leave_out_of_series(rows, readable, decoded, remarks)
    manifest = manifest_of(rows, options, decoded.reader, decoded.pictures, remarks, without=decoded.errors)
    return _with_patients(manifest, decoded.facts["ids"])


class _Thumbnails:
    """Stands in for a set's images. Only the few that the search for patients asks for are read."""

    def __init__(self, rows: Sequence[FileRow], reader: ImageReader, options: DataOptions) -> None:
        self.rows, self.reader, self.options = rows, reader, replace(options, masks=None)

    def __getitem__(self, at: int) -> np.ndarray:
        if isinstance(scan := _scan(_unread(self.rows[at], self.options), self.reader), Scan):
            return self.reader.fit(scan.picture, _EVIDENCE_SIDE, 1).numpy()
        return np.zeros((1, _EVIDENCE_SIDE, _EVIDENCE_SIDE), np.uint8)


def defer_files(rows: Sequence[FileRow], options: DataOptions, reader: ImageReader, remarks: Remarks) -> Manifest:
    """Reads only headers, for prediction, which holds no image beyond its batch and stores none."""
    rows = _with_borrowed_masks(rows) if options.masks == CROP else rows
    pictures = Pictures.unidentified(_Thumbnails(rows, reader, options), len(rows))
    ids = [
        digests_of_ids(header.ids if (header := row.header or read_header(row.path)) else ["", "", ""]) for row in rows
    ]
    manifest = replace(manifest_of(rows, options, reader, pictures, remarks), is_labelled=False)
    return _with_patients(manifest, np.array(ids, np.uint64))
