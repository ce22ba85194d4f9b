"""Finding images among whatever else a folder holds."""

import os
import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from datamodules.read.opening import sniff
from datamodules.read.storage import VOXEL_SUFFIXES, companions, has_suffix, open_unpacked, partner
from datamodules.read.volumes import ARRAY, VOLUME_SUFFIXES, is_scan_array

_READABLE = ".png .jpg .jpeg .jpe .jfif .tif .tiff .bmp .webp .gif .pgm .ppm .jp2 .dcm .dicom .ima"
_UNREADABLE = ".heic .heif .avif .svs .eps"  # listed so that they are reported, not passed over
_SUFFIXES = {*_READABLE.split(), *_UNREADABLE.split()}
_OTHER_SCANS = (  # as above
    *(".mgz", ".mgh", ".mnc", ".dcm.gz", ".vtk"),
    *(".ndpi", ".mrxs", ".scn", ".vsi", ".bif", ".czi", ".nd2", ".lif", ".oib", ".ims", ".e2e", ".fda"),
    *(".jxl", ".j2k", ".exr", ".psd", ".dng", ".cr2", ".nef", ".avi", ".mp4", ".mov"),
)
_ALL_SUFFIXES = (*_SUFFIXES, *VOLUME_SUFFIXES, *_OTHER_SCANS)
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "dicomdir", "@eadir", "$recycle.bin", "__pycache__"}


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name.casefold()))], name


def entries(folder: Path) -> list[Path]:
    """A folder's content in natural order, without hidden files and what systems leave behind."""
    names = [name for name in os.listdir(folder) if name[0] != "." and name.casefold() not in _CLUTTER]
    return [folder / name for name in sorted(names, key=natural_order)]


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()]


def has_image_suffix(name: str) -> bool:
    return name.casefold().endswith(_ALL_SUFFIXES)


def _is_lone_header(path: Path) -> bool:
    """A pair is listed by its .img. An Analyze header without one is listed, so that it is reported."""
    try:
        with open_unpacked(path) as file:
            size = file.read(4)
    except (OSError, EOFError, zlib.error):
        return False
    return not partner(path, ".img") and bool({int.from_bytes(size), int.from_bytes(size, "little")} & {348, 540})


def is_image(path: Path) -> bool:
    """Whether a file looks like a picture or a scan."""
    if path.is_dir() or (path.exists() and not path.is_file()):  # a pipe or a device would block
        return False
    if has_suffix(path, (".hdr", ".hdr.gz")):
        return _is_lone_header(path)
    if has_suffix(path, ARRAY):
        return is_scan_array(path)
    if has_suffix(path, VOXEL_SUFFIXES):
        return False
    if path.suffix == ".img" and any(path in companions(path.with_suffix(suffix)) for suffix in (".mhd", ".nhdr")):
        return False
    if has_image_suffix(path.name):
        return True
    try:
        return sniff(path) is not None
    except OSError:
        return not path.suffix


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Files at any depth, and folders that cannot be opened. It follows links, but not their loops."""
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        content = entries(folder)
    except PermissionError:
        yield folder
        return
    for entry in content:
        if not entry.is_dir():
            yield entry
        elif not (entry.is_symlink() and real.is_relative_to(entry.resolve())):
            yield from walk(entry, ancestors | {real})


def is_sample(path: Path) -> bool:
    """Of what `walk` gives: an image, or a locked folder, which the reader then reports as unreadable."""
    return is_image(path) or path.is_dir()


def find_images(folder: Path) -> Iterator[Path]:
    """Images at any depth, lazily. A `masks` folder beside `images` is left out."""

    @cache
    def holds_masks(below: Path) -> bool:
        if below == folder:
            return False
        if below.name.casefold() == "masks" and any(e.name.casefold() == "images" for e in entries(below.parent)):
            return True
        return holds_masks(below.parent)

    for path in walk(folder):
        if not holds_masks(path if path.is_dir() else path.parent) and is_sample(path):
            yield path


def mask_of(image: Path) -> Path | None:
    """`masks/NAME` for `images/NAME`, or `NAME_mask` beside it, if there is one."""
    places = [image.with_name(f"{image.stem}_mask{suffix}") for suffix in (image.suffix, ".png")]
    if image.parent.name.casefold() == "images":
        places.insert(0, image.parent.parent / "masks" / image.name)
    return next((mask for mask in places if mask.is_file()), None)
