"""A set's pictures, decoded once into a memory-mapped uint8 file that is checked whenever it is opened."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.options import DataOptions
from datamodules.progress import progress
from datamodules.read.cache import cache_entry
from datamodules.read.depth import darkness_fault, guess_depth
from datamodules.read.image import ImageReader, Scan, UnreadableImage, fit_channels, resize, strips
from datamodules.read.pictures import FRAME_FACTS, FrameStore, Pictures, facts_of, resized_frames
from datamodules.read.signatures import SIDE, signatures_of, thumbnail
from datamodules.remarks import Remarks

_COLOUR_NOISE = 6  # lossy formats tint a grey picture by less than this
_BLOCK = 256
_FILES = _IMAGES, _THUMBNAILS, _FRAMES = "images.u8", "thumbnails.u8", "frames.u8"
_FACTS = np.dtype(
    [
        ("digest", "<u8"),
        ("label", "<i8"),
        ("ids", "<u8", 3),  # digests of DICOM's patient, study and series, or 0
        ("width", "<i4"),
        ("height", "<i4"),
        ("frames", "<i4"),  # 0 for a single picture
        ("bits", "u1"),
        ("needed_bits", "u1"),
    ]
)

# Called with the reader to use. Gives each picture, or why it cannot be read, and its label.
Scans = Callable[[ImageReader], Iterable[tuple[Scan | UnreadableImage, int]]]


class Decoded(NamedTuple):
    pictures: Pictures
    facts: np.ndarray  # a record of `_FACTS` for each image
    errors: dict[int, str]  # why each picture that is missing from the above could not be read, by its position
    guessed_depth: int | None


class _Form(NamedTuple):
    """What all pictures of a set share. Any picture may show that the set needs more."""

    channels: int
    depth: int | None


def _digest(scan: Scan) -> int:
    digest = hashlib.sha256(f"{scan.picture.size}".encode())
    for _, strip in strips(scan.picture):
        digest.update(strip.tobytes())
    for frame in scan.frames:
        digest.update(frame.pixels.tobytes())
    return int.from_bytes(digest.digest()[:8], "little")


def digests_of_ids(ids: Iterable[str]) -> list[int]:
    return [int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) if text else 0 for text in ids]


def _write_as(
    form: _Form, folder: Path, scans: Scans, count: int | None, options: DataOptions, reader: ImageReader
) -> _Form | None:
    """Fills the folder, or stops as soon as the pictures turn out to need another form and returns that."""
    facts: list[tuple[Any, ...]] = []
    of_frames: list[tuple[int, ...]] = []
    errors = {}

    def guess() -> tuple[int | None, bool]:
        """The depth of the pictures so far, and whether they were read at it."""
        if reader.format1_pixels or reader.guessed_depth:
            return form.depth, True
        needed = [fact[-1] for fact in facts if fact[-1]]
        depth = guess_depth(needed, not reader.format2_depth)
        return depth, all(max(bits, form.depth or 0) == max(bits, depth or 0) for bits in needed)

    # Plain writes: on a full disk, a writable memory map would kill the process without a message.
    with ExitStack() as files:
        images, thumbnails, frames = (files.enter_context((folder / name).open("wb")) for name in _FILES)
        for position, (scan, label) in enumerate(
            progress(scans(replace(reader, guessed_depth=form.depth)), "Reading images", count)
        ):
            if isinstance(scan, UnreadableImage):
                errors[position] = str(scan)
                continue
            picture = scan.picture
            of_scan = ((frames, pixels) for pixels in resized_frames(scan, options.side, options.resize))
            for file, pixels in itertools.chain([(images, resize(picture, options.side, options.resize))], of_scan):
                may_need_colour = not options.channels and len(pixels) > form.channels
                if may_need_colour and np.ptp(pixels, axis=0).max() > _COLOUR_NOISE:
                    return _Form(3, form.depth)
                file.write(fit_channels(pixels, form.channels).tobytes())
            of_frames += facts_of(scan)
            thumbnails.write(thumbnail(picture).tobytes())
            ids = digests_of_ids(scan.ids)
            facts.append((_digest(scan), label, ids, *picture.size, len(scan.frames), scan.bits, scan.needed_bits))
            if len(facts) == _BLOCK and not form.depth and not guess()[1]:  # an early guess mostly saves a second pass
                break
    depth, is_right = guess()
    if not is_right:
        return _Form(form.channels, depth)
    shape = [len(facts), form.channels, options.side, options.side]
    info = {"shape": shape, "errors": errors, "depth": depth, "checksum": _checksum(folder)}
    blocks = np.split(_mapped(folder / _THUMBNAILS, (len(facts), SIDE, SIDE)), range(_BLOCK, len(facts), _BLOCK))
    # A zip, so that all of it has a checksum.
    np.savez(
        folder / "index.npz",
        facts=np.array(facts, _FACTS),
        frames=np.array(of_frames, FRAME_FACTS),
        signatures=np.concatenate([signatures_of(block) for block in blocks]),
        info=np.frombuffer(json.dumps(info).encode(), np.uint8),
    )
    return None


def _checksum(folder: Path) -> int:
    checksum = 0
    for name in _FILES:
        with (folder / name).open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def _mapped(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    return np.memmap(path, np.uint8, "r", shape=shape) if shape[0] else np.empty(shape, np.uint8)


def _read(folder: Path, verify: bool = False) -> Decoded:
    with (folder / "index.npz").open("rb") as file, np.load(file) as index:
        info = json.loads(index["info"].tobytes())
        signatures = index["signatures"]
        facts, of_frames = index["facts"], index["frames"]
    if verify and _checksum(folder) != info["checksum"]:
        raise ValueError("The cached images are damaged.")
    images = _mapped(folder / _IMAGES, tuple(info["shape"]))
    thumbnails = _mapped(folder / _THUMBNAILS, (len(facts), SIDE, SIDE))
    errors = {int(position): reason for position, reason in info["errors"].items()}
    pixels = _mapped(folder / _FRAMES, (len(of_frames), *images.shape[1:]))
    frames = FrameStore(pixels, of_frames, np.append(0, facts["frames"].cumsum())) if len(pixels) else None
    pictures = Pictures(
        images, facts["digest"].copy(), thumbnails, signatures, facts[["width", "height", "bits"]], frames
    )
    return Decoded(pictures, facts, errors, info["depth"])


def check_depth(needed: Sequence[int], guessed: int | None, reader: ImageReader, remarks: Remarks) -> None:
    """Refuses a set that the `guessed` depth would leave nearly black. `needed` is zero for a file that states one."""
    if not (guessed and any(needed)):
        return
    remarks.note(f"{np.count_nonzero(needed):,} images state no depth, and are read as {guessed}-bit images.")
    if fault := darkness_fault(needed, guessed):
        if not reader.format2_depth:
            raise ValueError(fault)
        remarks.warn(fault)  # a stored run must still open


def decode_once(
    options: DataOptions,
    reader: ImageReader,
    state: str,
    scans: Scans,
    count: int | None = None,
    reads_now: Callable[[int], bool] = lambda position: False,
) -> Decoded:
    """`scans` is called only if the sources' `state` has changed, or a picture that once failed `reads_now`."""

    def build(folder: Path) -> None:
        form: _Form | None = _Form(options.channels or 1, reader.guessed_depth)
        while form:
            form = _write_as(form, folder, scans, count, options, reader)

    def is_whole(folder: Path) -> bool:
        try:
            errors = _read(folder, verify=True).errors
        except MemoryError:
            raise
        except Exception:  # whatever is wrong with a cache, the cure is to build it again
            return False
        return not any(map(reads_now, errors))

    reading = options.side, options.channels, *vars(reader).values()
    identity = options.name, str(options.folder.resolve()), *reading
    with cache_entry(options, identity, state, build, is_whole) as folder:
        return _read(folder)
