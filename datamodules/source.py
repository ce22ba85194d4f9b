"""The way in for a data set that is not a folder of files. It becomes a manifest at once."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.discover.label_kinds import typed_labels
from datamodules.earlier.readers import reader_for
from datamodules.labels import FindingLabels, Labels
from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.read.cache import state_of
from datamodules.read.decoded import Decoded, decode_once
from datamodules.read.frames import Stack
from datamodules.read.image import ImageReader, Scan
from datamodules.read.pictures import Pictures
from datamodules.read.reporting import refuse_unused, report_reading
from datamodules.remarks import Remarks


@dataclass(kw_only=True)
class Source:
    """What the loader of a registered data set returns."""

    images: np.ndarray  # uint8 [count, channels, size, size]
    digests: np.ndarray  # uint64 [count]: equal for equal pictures, however stored and whatever the image_size
    labels: np.ndarray  # [count] places in `classes`, or [count, findings] marks of 1, 0 and -1 for no label
    classes: list[str]
    splits: np.ndarray | None = None  # 0, 1 or 2 for train, val or test, where the set comes with them
    groups: Sequence[str | None] | None = None
    paths: Sequence[Path] | None = None
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    val_fraction: float = 0.15  # The options take precedence over it.
    public: bool = False  # A public benchmark's images may be uploaded, and its duplicates are left as published.
    decoded: Pictures | None = None  # what else the cache holds of the images
    guessed_depth: int | None = None
    reader: ImageReader | None = None  # It holds what was decided while the images were decoded.
    remarks: Remarks = field(default_factory=Remarks)

    def as_manifest(self, options: DataOptions) -> Manifest:
        pictures = self.decoded or Pictures(self.images, self.digests)
        if (reader := self.reader) is None:
            refuse_unused(reader := reader_for(options))
        labels = (FindingLabels if np.ndim(self.labels) > 1 else Labels)(self.classes, np.asarray(self.labels))
        return Manifest(
            options=options,
            reader=replace(reader, guessed_depth=self.guessed_depth or reader.guessed_depth, settled=True),
            pictures=replace(pictures, images=self.images, digests=self.digests),
            labels=typed_labels(labels, options, self.remarks, may_be_number=True),
            given_parts=None if self.splits is None else np.asarray(self.splits),
            **{name: vars(self)[name] for name in ("groups", "paths", "columns", "val_fraction", "public", "remarks")},
        )


def source_of(decoded: Decoded, options: DataOptions, labels: np.ndarray, classes: Sequence[str]) -> Source:
    pictures = decoded.pictures
    source = Source(images=pictures.images, digests=pictures.digests, labels=labels, classes=list(classes))
    report_reading(reader_for(options), decoded, source.remarks, "image {}".format)
    return replace(source, decoded=pictures, reader=decoded.reader)


def _scan_of_array(pixels: np.ndarray, reader: ImageReader) -> Scan:
    """`pixels` are [height, width], [height, width, 3], or a volume [slices, height, width]."""
    if pixels.ndim == 3 and pixels.shape[-1] > 4:
        return reader.scan_of(Stack(pixels))
    return reader.scan_of_picture(lambda scale: Image.fromarray(pixels if pixels.dtype == np.uint8 else scale(pixels)))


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

    def scans(reader: ImageReader) -> Iterator[tuple[Scan, int]]:
        given = 0
        for image, label in labelled():
            given += 1
            yield _scan_of_array(image, reader), label
        if count not in (None, given):
            raise ValueError(f"The set {options.name} must give the same images each time that `parts` is called.")

    content = hashlib.sha256(state_of(files).encode())
    count = None
    if not trust_files:
        count = 0
        for image, label in labelled():
            count += 1
            content.update(f"{image.shape} {image.dtype.str} {label}".encode() + image.tobytes())
    decoded = decode_once(options, reader_for(options), content.hexdigest(), scans, count)
    labels, splits = np.divmod(decoded.facts["label"], 3)
    if len(labels) and not 0 <= labels.min() <= labels.max() < len(classes):
        place = files[0].parent if files else options.name
        raise ValueError(f"{place} has labels outside 0 to {len(classes) - 1}. Copy the set again.")
    return replace(source_of(decoded, options, labels, classes), splits=splits)
