"""A whole data set before it is split."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.frames import FrameStore
from datamodules.options import DataOptions
from datamodules.read.cache import state_of
from datamodules.read.decoded import Decoded, decode_once
from datamodules.read.depth import darkness_fault
from datamodules.read.frames import Cutting, frames_of_stack
from datamodules.read.image import ImageReader, Scan, UnreadableImage
from datamodules.remarks import Remarks

TRAIN, VAL, TEST, CALIBRATION, EXCLUDED, UNUSED = range(6)
SPLIT_NAMES = "train", "val", "test", "calibration", "excluded", "unused"
REASON = "reason"  # the manifest's column that says why an image is excluded as a leak
MANIFEST_COLUMNS = "path", "label", "group", "split", "copies"
SAMPLE = "sample"
MARK = "label_"  # before a finding's name, the manifest's column of its marks
NO_FINDING = "none"
_MOST_STUDIES = 10  # an id with more, and with most of a set's files, stands in for the real ones


@dataclass(kw_only=True)
class Source:
    images: np.ndarray  # uint8 [count, channels, size, size]
    digests: np.ndarray  # uint64 [count]: equal for equal pictures, however stored and whatever the image_size
    labels: np.ndarray  # [count]
    classes: list[str]
    splits: np.ndarray | None = None  # TRAIN, VAL, TEST and so on, where the set comes with them
    groups: Sequence[str | None] | None = None
    paths: Sequence[Path] | None = None
    val_fraction: float = 0.15  # of the images that are divided, unless the options say otherwise
    public: bool = False  # a public benchmark: its images may be uploaded, and its duplicates are left as published
    patients: Sequence[str | None] | None = None  # digests of DICOM's ids; they tie images as groups do
    grouped_by: Sequence[str] = ()  # where the groups were found, as in `the column 'patient'`
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the table's other columns
    signatures: np.ndarray | None = None  # int8 [count, length], of the pictures as stored; compared by their cosine
    thumbnails: np.ndarray | None = None  # of the pictures as stored; else copies are looked for in `images`
    stored_as: np.ndarray | None = None  # a record for each image: `width`, `height` and `bits`
    guessed_depth: int | None = None  # of the files that state none
    remarks: Remarks = field(default_factory=Remarks)
    from_run: bool = False  # `splits` come from a run's splits.csv
    frames: FrameStore | None = None  # of the rows that are volumes or clips; `images` has the middle one of each
    series: Mapping[Path, Sequence[Path]] = field(default_factory=dict)  # the files of each path that stands for many
    samples: Sequence[str | None] | None = None  # the sample of each row, where samples have several frames
    findings: Sequence[str] = ()  # where the target is findings; `labels` and `classes` are then only strata
    marks: np.ndarray | None = None  # int8 [count, findings]: 1 for present, 0 for absent, -1 for no label

    @property
    def has_complete_split(self) -> bool:
        """Whether nothing is left to divide. A tiny set's run may have had no image to spare for calibration."""
        given = set() if self.splits is None else set(np.unique(self.splits).tolist())
        return CALIBRATION in given or (self.from_run and given >= {VAL, TEST, UNUSED})

    def name_of(self, row: int) -> str:
        return str(self.paths[row]) if self.paths else f"image {row}"

    def label_of(self, row: int) -> str:
        if self.marks is None:
            return self.classes[self.labels[row]]
        return (
            "|".join(name for name, mark in zip(self.findings, self.marks[row], strict=True) if mark > 0) or NO_FINDING
        )

    def with_findings(self, findings: Sequence[str], marks: np.ndarray) -> "Source":
        """Each row is stratified by its rarest finding, which spreads every finding over the parts of a split."""
        counts = np.where(marks > 0, (marks > 0).sum(0), len(marks) + 1)
        strata = np.where((marks > 0).any(1), counts.argmin(1), len(findings))
        return replace(self, labels=strata, classes=[*findings, NO_FINDING], findings=list(findings), marks=marks)


def source_of(decoded: Decoded, labels: np.ndarray, classes: Sequence[str]) -> Source:
    return Source(
        images=decoded.images,
        digests=decoded.facts["digest"].copy(),
        labels=labels,
        classes=list(classes),
        signatures=decoded.signatures,
        thumbnails=decoded.thumbnails,
        stored_as=decoded.facts[["width", "height", "bits"]],
        frames=decoded.frames,
    )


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


def check_depth(needed: Sequence[int], guessed: int | None, options: DataOptions, remarks: Remarks) -> None:
    """Refuses a set that the `guessed` depth would leave nearly black. `needed` is zero for a file that states one."""
    if not (guessed and any(needed)):
        return
    remarks.note(f"{np.count_nonzero(needed):,} images state no depth, and are read as {guessed}-bit images.")
    if fault := darkness_fault(needed, guessed):
        if not options.format2_depth:
            raise ValueError(fault)
        remarks.warn(fault)  # a stored run must still open


def source_from_files(
    options: DataOptions,
    paths: Sequence[Path],
    labels: Sequence[str],
    classes: Sequence[str],
    splits: Sequence[int] | None = None,
    groups: Sequence[str | None] | None = None,
    columns: Mapping[str, Sequence[str]] | None = None,
    remarks: Remarks | None = None,
    series: Mapping[Path, Sequence[Path]] | None = None,
) -> Source:
    series = series or {}

    def scan(path: Path, depth: int | None = None) -> Scan | UnreadableImage:
        try:
            return ImageReader.of(vars(options) | {"guessed_depth": depth}).scan(path, series.get(path, ()))
        except UnreadableImage as error:
            return error

    decoded = decode_once(
        options,
        state_of([*paths, *itertools.chain(*series.values())]),
        lambda depth: ((scan(path, depth), 0) for path in paths),
        len(paths),
        lambda position: isinstance(scan(paths[position]), Scan),  # the fault may have been the machine's
    )
    remarks = remarks or Remarks()
    if decoded.errors:
        names = {at: f"the series of {paths[at]}" if paths[at] in series else paths[at] for at in decoded.errors}
        reasons = [f"{names[position]}: {reason}" for position, reason in decoded.errors.items()]
        found = f"{len(reasons):,} of {len(paths):,} images cannot be read"
        if not options.skip_unreadable:
            raise ValueError(
                "\n  ".join([f"{found}. Mend or remove them, or pass data.skip_unreadable=true.", *reasons])
            )
        remarks.warn(f"{found}, and are skipped.", reasons, most=len(reasons))
        for position, reason in decoded.errors.items():
            remarks.leave_out(series.get(paths[position], [paths[position]]), "unreadable", reason)
    check_depth(decoded.facts["needed_bits"].tolist(), decoded.guessed_depth, options, remarks)
    kept = [position for position in range(len(paths)) if position not in decoded.errors]
    number = {name: index for index, name in enumerate(classes)}
    return replace(
        source_of(decoded, np.array([number[labels[position]] for position in kept], np.int64), classes),
        splits=None if splits is None else np.array(splits)[kept],
        groups=None if groups is None else [groups[position] for position in kept],
        paths=[paths[position] for position in kept],
        patients=patient_keys(decoded.facts["ids"]) if options.dicom_groups and options.find_groups else None,
        columns={title: [cells[position] for position in kept] for title, cells in (columns or {}).items()},
        guessed_depth=decoded.guessed_depth,
        remarks=remarks,
        series=series,
    )


def scan_of_array(pixels: np.ndarray, options: DataOptions) -> Scan:
    """uint8 [height, width], [height, width, 3], or a volume [slices, height, width]."""
    if pixels.ndim == 3 and pixels.shape[-1] > 4:
        return Scan.of(frames_of_stack(pixels, Cutting.of(options)))
    return Scan(Image.fromarray(pixels))


Part = tuple[int, Iterable[np.ndarray], np.ndarray]  # a split, its images and their labels


def source_from_arrays(
    options: DataOptions,
    files: Sequence[Path],
    parts: Callable[[], Iterable[Part]],
    classes: Sequence[str],
    trust_files: bool = False,
) -> Source:
    """The images of a data set that you register.

    Args:
        options: As the loader received them.
        files: The files that the images come from. The cache is renewed when one changes.
        parts: Gives each part: 0, 1 or 2 for train, val or test; uint8 images [height, width(, 3)] or volumes
            [slices, height, width]; and their labels.
        classes: The names that the labels stand for.
        trust_files: Call `parts` only when `files` change. Otherwise it is called each time, to check the cache.

    Returns:
        What the loader should return.
    """

    def labelled() -> Iterator[tuple[np.ndarray, int]]:
        for split, images, labels in parts():
            for image, label in zip(images, labels, strict=True):
                yield np.asarray(image), 3 * int(label) + split

    def scans(depth: int | None) -> Iterator[tuple[Scan, int]]:
        given = 0
        for image, label in labelled():
            given += 1
            yield scan_of_array(image, options), label
        if count not in (None, given):
            raise ValueError(f"The set {options.name} must give the same images each time that `parts` is called.")

    content = hashlib.sha256(state_of(files).encode())
    count = None
    if not trust_files:
        count = 0
        for image, label in labelled():
            count += 1
            content.update(f"{image.shape} {image.dtype.str} {label}".encode() + image.tobytes())
    decoded = decode_once(options, content.hexdigest(), scans, count)
    labels, splits = np.divmod(decoded.facts["label"], 3)
    if len(labels) and not 0 <= labels.min() <= labels.max() < len(classes):
        place = files[0].parent if files else options.name
        raise ValueError(f"{place} has labels outside 0 to {len(classes) - 1}. Copy the set again.")
    return replace(source_of(decoded, labels, classes), splits=splits)
