"""Finding images among whatever else a folder holds."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.reading.image import sniff

_READABLE = ".png .jpg .jpeg .jpe .jfif .tif .tiff .bmp .webp .gif .pgm .ppm .jp2 .dcm .dicom .ima"
_UNREADABLE = ".heic .heif .avif .nii .svs .eps"  # listed so that they are reported, not passed over
_SUFFIXES = {*_READABLE.split(), *_UNREADABLE.split()}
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


def is_image(path: Path) -> bool:
    if path.is_dir() or (path.exists() and not path.is_file()):  # a pipe or a device would block
        return False
    if path.suffix.casefold() in _SUFFIXES:
        return True
    try:
        return sniff(path) is not None
    except OSError:
        return not path.suffix


def find_images(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Images at any depth, following links but not their loops. A `masks` folder beside `images` is left out."""
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        content = entries(folder)
    except PermissionError:  # the reader then reports it among the unreadable files
        yield folder
        return
    has_masks = any(entry.name.casefold() == "images" for entry in content)
    for entry in content:
        if not entry.is_dir():
            if is_image(entry):
                yield entry
        elif not (has_masks and entry.name.casefold() == "masks") and not _leads_up(entry, real):
            yield from find_images(entry, ancestors | {real})


def _leads_up(entry: Path, parent: Path) -> bool:
    return entry.is_symlink() and parent.is_relative_to(entry.resolve())


def mask_of(image: Path) -> Path | None:
    """`masks/NAME` for `images/NAME`, if there is one."""
    mask = image.parent.parent / "masks" / image.name
    return mask if image.parent.name.casefold() == "images" and mask.is_file() else None
