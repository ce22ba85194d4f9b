"""A whole data set before it is split: images decoded once, into a memory-mapped uint8 file."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from rich.progress import track

from datamodules.cache import cache_entry, console
from datamodules.options import DataOptions
from datamodules.reading.image import UnreadableImage, decode, fit_channels, resize

log = logging.getLogger(__name__)

TRAIN, VAL, TEST = 0, 1, 2
_COLOUR_NOISE = 6  # lossy formats tint a grey picture by less than this
_BLOCK = 256


@dataclass(kw_only=True)
class Source:
    images: np.ndarray  # uint8 [count, channels, size, size]
    digests: np.ndarray  # uint64 [count]: equal for equal pictures, however stored and whatever the image_size
    labels: np.ndarray  # [count]
    classes: list[str]
    splits: np.ndarray | None = None  # TRAIN, VAL or TEST, where the set comes with them
    groups: Sequence[str | None] | None = None
    paths: Sequence[Path] | None = None
    val_fraction: float = 0.15  # of the images that are divided, unless the options say otherwise
    public: bool = False  # a public benchmark: its images may be uploaded, and its duplicates are left as published


class Decoded(NamedTuple):
    images: np.ndarray
    digests: np.ndarray
    labels: np.ndarray
    errors: dict[int, str]  # why each picture that is missing from the above could not be read, by its position


Pictures = Iterable[tuple[Image.Image | UnreadableImage, int]]


def _write(folder: Path, pictures: Pictures, count: int | None, options: DataOptions) -> None:
    # Plain writes: on a full disk, a writable memory map would kill the process without a message.
    size, channels = options.image_size, options.channels or 3
    digests, labels, errors, has_colour = [], [], {}, False
    with (folder / "images.u8").open("wb") as file:
        for position, (picture, label) in enumerate(track(pictures, "Reading images", count, console=console)):
            if isinstance(picture, UnreadableImage):
                errors[position] = str(picture)
                continue
            pixels = resize(picture, size)
            has_colour = has_colour or (len(pixels) == 3 and int(np.ptp(pixels, axis=0).max()) > _COLOUR_NOISE)
            file.write(fit_channels(pixels, channels).tobytes())
            digests.append(hashlib.sha256(f"{picture.size}".encode() + picture.tobytes()).digest()[:8])
            labels.append(label)
    if not (options.channels or has_colour):
        channels = 1
        with (folder / "images.u8").open("rb") as colour, (folder / "grey.u8").open("wb") as grey:
            while block := colour.read(_BLOCK * 3 * size * size):
                grey.write(fit_channels(np.frombuffer(block, np.uint8).reshape(-1, 3, size, size), 1).tobytes())
        (folder / "grey.u8").replace(folder / "images.u8")
    np.savez(folder / "index.npz", digests=np.frombuffer(b"".join(digests), "<u8"), labels=np.array(labels, np.int64))
    (folder / "info.json").write_text(json.dumps({"shape": [len(labels), channels, size, size], "errors": errors}))


def _read(folder: Path) -> Decoded:
    info = json.loads((folder / "info.json").read_text())
    shape = tuple(info["shape"])
    images = np.memmap(folder / "images.u8", np.uint8, "r", shape=shape) if shape[0] else np.empty(shape, np.uint8)
    with np.load(folder / "index.npz") as index:
        return Decoded(images, index["digests"], index["labels"], {int(k): v for k, v in info["errors"].items()})


def _is_whole(folder: Path) -> bool:
    try:
        _read(folder)
    except Exception:  # whatever is wrong with a cache, the cure is to build it again
        return False
    return True


def decode_once(
    options: DataOptions, files: Sequence[Path], pictures: Callable[[], Pictures], count: int | None = None
) -> Decoded:
    """`pictures` yields each picture with its label, and is called only if `files` changed since the last time."""
    identity = [options.name, str(options.folder.resolve()), options.image_size, options.channels, options.bit_depth]
    with cache_entry(options, identity, files, lambda to: _write(to, pictures(), count, options), _is_whole) as folder:
        return _read(folder)


def source_from_files(
    options: DataOptions,
    paths: Sequence[Path],
    labels: Sequence[str],
    classes: Sequence[str],
    splits: Sequence[int] | None = None,
    groups: Sequence[str | None] | None = None,
) -> Source:
    def pictures() -> Iterator[tuple[Image.Image | UnreadableImage, int]]:
        for path in paths:
            try:
                yield decode(path, options.bit_depth), 0
            except UnreadableImage as error:
                yield error, 0

    decoded = decode_once(options, paths, pictures, len(paths))
    if decoded.errors:
        listing = "".join(f"\n  {paths[position]}: {reason}" for position, reason in decoded.errors.items())
        found = f"{len(decoded.errors)} of {len(paths):,} images cannot be read"
        if not options.skip_unreadable:
            raise ValueError(f"{found}. Mend or remove them, or pass data.skip_unreadable=true.{listing}")
        log.warning(f"{found}, and are skipped:{listing}")
    kept = [position for position in range(len(paths)) if position not in decoded.errors]
    number = {name: index for index, name in enumerate(classes)}
    return Source(
        images=decoded.images,
        digests=decoded.digests,
        labels=np.array([number[labels[position]] for position in kept], np.int64),
        classes=list(classes),
        splits=None if splits is None else np.array(splits)[kept],
        groups=None if groups is None else [groups[position] for position in kept],
        paths=[paths[position] for position in kept],
    )


Part = tuple[int, Iterable[np.ndarray], np.ndarray]  # a split, its images and their labels


def source_from_arrays(
    options: DataOptions, files: Sequence[Path], parts: Callable[[], Iterable[Part]], classes: Sequence[str]
) -> Source:
    """A set whose `parts` are (0, 1 or 2 for train, val or test; uint8 images [height, width(, 3)]; labels)."""

    def pictures() -> Iterator[tuple[Image.Image, int]]:
        for split, images, labels in parts():
            for image, label in zip(images, labels, strict=True):
                yield Image.fromarray(image), 3 * int(label) + split

    decoded = decode_once(options, files, pictures)
    labels, splits = np.divmod(decoded.labels, 3)
    if len(labels) and not 0 <= labels.min() <= labels.max() < len(classes):
        raise ValueError(f"{files[0].parent} has labels outside 0 to {len(classes) - 1}. Copy the set again.")
    return Source(images=decoded.images, digests=decoded.digests, labels=labels, classes=list(classes), splits=splits)
