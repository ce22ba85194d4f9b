"""A set's pictures, decoded once into a memory-mapped uint8 file that is checked whenever it is opened."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.options import DataOptions
from datamodules.progress import progress
from datamodules.read.cache import cache_entry
from datamodules.read.greys import Values
from datamodules.read.image import ImageReader, UnreadableImage, fit_channels
from datamodules.read.pictures import FRAME_FACTS, FrameStore, Packed, Pictures, append_packed, facts_of
from datamodules.read.planes import Geometry
from datamodules.read.scan import Scan, strips
from datamodules.read.showing import Evidence
from datamodules.read.signatures import SIDE, signatures_of, thumbnail
from datamodules.read.squares import has_margins, reduction

_COLOUR_NOISE = 6  # lossy formats tint a grey picture by less than this
_BLOCK = 256
_FILES = _IMAGES, _THUMBNAILS, _FRAMES = "images.u8", "thumbnails.u8", "frames.zst"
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
    reader: ImageReader  # with all that was decided for the set
    evidence: list[Evidence]  # of each image
    left_out: list[tuple[int, int, str]]  # an image, a file of its series that is no part of it, and what that is


class _Form(NamedTuple):
    """What all pictures of a set share. Any picture may show that the set needs more."""

    channels: int
    depth: int | None
    showing: ImageReader | None = None  # the reader that was decided on, if the scans disagreed


def _digest(scan: Scan) -> int:
    digest = hashlib.sha256(f"{scan.picture.size}".encode())
    for _, strip in strips(scan.picture):
        digest.update(strip.tobytes())
    for frame in scan.frames:
        digest.update(frame.pixels.tobytes())
    return int.from_bytes(digest.digest()[:8], "little")


def digests_of_ids(ids: Iterable[str]) -> list[int]:
    return [int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) if text else 0 for text in ids]


def _may_be_squashed(scan: Scan) -> bool:
    """A DICOM file and a volume keep their proportions, even if they are square."""
    return not (scan.source or scan.stored_size) and scan.whole_size == scan.picture.size == scan.picture.size[::-1]


def _decide(
    reader: ImageReader, shown: ImageReader | None, evidence: list[Evidence], shapes: list[tuple[int, int]], size: int
) -> tuple[ImageReader, bool]:
    """Returns the set's reader, and whether the scans were `shown` as it shows them."""
    decided = (shown or reader).decided(evidence)
    # Each scan was shown as a set of one. Most sets agree on that, and need no second pass.
    scans = (scan for scan in evidence if scan.values or scan.geometry)
    if not shown and any(not reader.decided([scan]).shows_alike(decided, scan.sequence) for scan in scans):
        return decided, False  # The shapes, too, may change.
    if decided.detail or not (detail := reader.detail_for(shapes, size)):
        return decided, True
    is_unchanged = all(reduction(shape, detail, reader.resize).min() == 1 for shape in set(shapes))
    return replace(decided, detail=detail), is_unchanged


def _write_as(
    form: _Form, folder: Path, scans: Scans, count: int | None, options: DataOptions, reader: ImageReader
) -> _Form | None:
    """Fills the folder, or stops as soon as the pictures turn out to need another form and returns that."""
    facts: list[tuple[Any, ...]] = []
    of_frames: list[tuple[int, ...]] = []
    positions: list[float] = []
    spans: list[tuple[int, int]] = []
    shapes: list[tuple[int, int]] = []
    margins: list[bool | None] = []
    sizes: dict[int, tuple[str, list[tuple[int, float]]]] = {}
    evidence: list[Evidence] = []
    left_out: list[tuple[int, int, str]] = []
    errors = {}
    showing = replace(form.showing or reader, guessed_depth=form.depth)

    def guess() -> tuple[int | None, bool]:
        """The depth of the pictures so far, and whether they were read at it."""
        needed = [fact[-1] for fact in facts if fact[-1]]
        depth = reader.depth_for(needed)
        return depth, all(max(bits, form.depth or 0) == max(bits, depth or 0) for bits in needed)

    # Plain writes: on a full disk, a writable memory map would kill the process without a message.
    with ExitStack() as files:
        images, thumbnails, frames = (files.enter_context((folder / name).open("wb")) for name in _FILES)
        for position, (scan, label) in enumerate(progress(scans(showing), "Reading images", count)):
            if isinstance(scan, UnreadableImage):
                errors[position] = str(scan)
                continue
            picture, middle = scan.picture, len(scan.frames) // 2
            for at, pixels in enumerate(showing.squares(scan, options.side)):
                may_need_colour = not options.channels and len(pixels) > form.channels
                if may_need_colour and np.ptp(pixels, axis=0).max() > _COLOUR_NOISE:
                    return form._replace(channels=3)
                pixels = fit_channels(pixels, form.channels)
                if at == middle:
                    images.write(pixels.tobytes())
                    margins.append(has_margins(pixels) if _may_be_squashed(scan) else None)
                if scan.frames:
                    spans.append(append_packed(frames, pixels))
            if scan.sizes is not None:
                sizes[len(facts)] = scan.unit, list(scan.sizes.items())
            of_frames += facts_of(scan)
            positions += scan.positions
            shapes += [scan.whole_size] if scan.whole_size else []
            evidence.append(scan.evidence)
            left_out += [(len(facts), file, what) for file, what in scan.left_out]
            thumbnails.write(thumbnail(picture).tobytes())
            ids = digests_of_ids(scan.ids)
            facts.append((_digest(scan), label, ids, *picture.size, len(scan.frames), scan.bits, scan.needed_bits))
            if len(facts) == _BLOCK and not form.depth and not guess()[1]:  # an early guess mostly saves a second pass
                return form._replace(depth=guess()[0])
    depth, is_right = guess()
    decided, agree = _decide(reader, form.showing, evidence, shapes, options.side)
    decided = replace(decided, guessed_depth=depth, settled=True)
    if not (is_right and agree) and not reader.conflict(evidence):
        return _Form(form.channels, depth, form.showing if agree else decided)
    # Square pictures have the same pixels either way.
    if not options.resize and (mode := reader.resize_for(margins)) != reader.resize:
        decided = replace(decided, resize=mode, guessed_resize=True)
    shape = [len(facts), form.channels, options.side, options.side]
    info = {"shape": shape, "errors": errors, "reader": asdict(decided), "checksum": _checksum(folder), "sizes": sizes}
    info |= {"evidence": [scan if scan != Evidence() else 0 for scan in evidence], "left_out": left_out}
    blocks = np.split(_mapped(folder / _THUMBNAILS, (len(facts), SIDE, SIDE)), range(_BLOCK, len(facts), _BLOCK))
    # A zip, so that all of it has a checksum.
    np.savez(
        folder / "index.npz",
        facts=np.array(facts, _FACTS),
        frames=np.array(of_frames, FRAME_FACTS),
        positions=np.array(positions, np.float32),
        frame_spans=np.array(spans, np.int64).reshape(-1, 2),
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


def _evidence(values: list[Any] | None, geometry: list[Any] | None, *others: Any) -> Evidence:
    return Evidence(Values(*values) if values else None, Geometry(*geometry) if geometry else None, *others)


def _read(folder: Path, reader: ImageReader, verify: bool = False) -> Decoded:
    with (folder / "index.npz").open("rb") as file, np.load(file) as index:
        info = json.loads(index["info"].tobytes())
        signatures = index["signatures"]
        facts, of_frames = index["facts"], index["frames"]
        positions, frame_spans = index["positions"], index["frame_spans"]
    if verify and _checksum(folder) != info["checksum"]:
        raise ValueError("The cached images are damaged.")
    images = _mapped(folder / _IMAGES, tuple(info["shape"]))
    thumbnails = _mapped(folder / _THUMBNAILS, (len(facts), SIDE, SIDE))
    errors = {int(position): reason for position, reason in info["errors"].items()}
    pixels = Packed.of_file(folder / _FRAMES, frame_spans, images.shape[1:])
    frames = FrameStore(pixels, of_frames, np.append(0, facts["frames"].cumsum()), positions) if len(pixels) else None
    pictures = Pictures(
        images, facts["digest"].copy(), thumbnails, signatures, facts[["width", "height", "bits"]], frames
    )
    sizes = {int(row): (unit, dict(labels)) for row, (unit, labels) in info["sizes"].items()}
    pictures = replace(pictures, sizes=list(map(sizes.get, range(len(facts)))))
    evidence = [_evidence(*stored) if stored else Evidence() for stored in info["evidence"]]
    return Decoded(pictures, facts, errors, replace(reader, **info["reader"]), evidence, info["left_out"])


def decode_once(
    options: DataOptions,
    reader: ImageReader,
    state: str,
    scans: Scans,
    count: int | None = None,
    reads_now: Callable[[int, ImageReader], bool] = lambda position, reader: False,
) -> Decoded:
    """`scans` is called only if the sources' `state` has changed, or a picture that once failed `reads_now`."""

    def build(folder: Path) -> None:
        form: _Form | None = _Form(options.channels or 1, reader.guessed_depth)
        while form:
            form = _write_as(form, folder, scans, count, options, reader)

    def is_whole(folder: Path) -> bool:
        try:
            decoded = _read(folder, reader, verify=True)
        except MemoryError:
            raise
        except Exception:  # whatever is wrong with a cache, the cure is to build it again
            return False
        return not any(reads_now(position, decoded.reader) for position in decoded.errors)

    reading = options.side, options.channels, options.resize, type(reader).__name__, *vars(reader).values()
    identity = options.name, str(options.folder.resolve()), *reading
    with cache_entry(options, identity, state, build, is_whole) as folder:
        return _read(folder, reader)
