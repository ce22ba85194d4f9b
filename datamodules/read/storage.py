"""Where a volume's voxels are stored, and whether they are all there."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from datamodules.read.depth import UnreadableImage

PAIRS = ".hdr", ".img", ".hdr.gz", ".img.gz"  # Analyze, and NIfTI in two files
META_IMAGE, NRRD = (".mha", ".mhd"), (".nrrd", ".nhdr")
VOXEL_SUFFIXES = ".raw", ".zraw", ".raw.gz"  # Such a file is read through its header.
_BLOCK = 2**20
_MOST_HEADER_BYTES = 2**22
_SHORT = "it holds fewer voxels than its header says, so it is damaged or cut short; copy or export it again"
_CORRUPT = "it is damaged or cut short, and its compressed data fail their checksum; copy or export it again"


class Storage(NamedTuple):
    """The voxels of a MetaImage or an NRRD file."""

    files: list[Path]
    start: int = 0  # where they begin in each file
    encoding: str = "raw"


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.casefold().endswith(suffixes)


def partner(path: Path, suffix: str) -> Path | None:
    """Returns the file of a pair that has this suffix, in either case and perhaps compressed."""
    stem = re.sub(r"\.(hdr|img)(\.gz)?$", "", path.name, flags=re.IGNORECASE)
    endings = (spell(suffix + packed) for packed in ("", ".gz") for spell in (str.lower, str.upper))
    return next((file for ending in endings if (file := path.with_name(stem + ending)).is_file()), None)


def _named_files(folder: Path, value: str, rest: list[str]) -> list[Path]:
    """A header names one file, lists them below itself, or gives a pattern with a first, a last and a step."""
    words = value.split()
    if words[0].upper() == "LIST":
        return [folder / line for line in rest if line]
    if "%" in words[0] and len(words) >= 3:
        first, last, step = map(int, [*words[1:], "1"][:3])
        return [folder / (words[0] % number) for number in range(first, last + (1 if step > 0 else -1), step)[: 2**16]]
    return [folder / value]


def storage_of(path: Path) -> Storage:
    is_meta, fields = has_suffix(path, META_IMAGE), {}
    with path.open("rb") as file:
        while file.tell() < _MOST_HEADER_BYTES and (line := file.readline(_BLOCK)) and (is_meta or line.strip()):
            key, _, value = line.decode(errors="surrogateescape").partition("=" if is_meta else ":")
            key = key.replace(" ", "").casefold()
            fields[key] = value.strip()
            if key == "elementdatafile" or (key == "datafile" and value.upper().split()[:1] == ["LIST"]):
                break
        named, start = fields.get("elementdatafile") or fields.get("datafile") or "LOCAL", file.tell()
        is_list = named.upper().startswith("LIST")
        rest = file.read(_MOST_HEADER_BYTES).decode(errors="surrogateescape").splitlines() if is_list else []
    encoding = fields.get("encoding", "raw").casefold()
    if fields.get("compresseddata", "").casefold() == "true" or encoding == "gz":
        encoding = "gzip"
    elif fields.get("binarydata", "").casefold() == "false":
        encoding = "text"
    if named.upper() == "LOCAL":
        return Storage([path], start, encoding)
    return Storage(_named_files(path.parent, named, [line.strip() for line in rest]), 0, encoding)


def companions(path: Path) -> list[Path]:
    """Returns the other files that reading this one depends on."""
    if has_suffix(path, PAIRS):  # SPM keeps an Analyze volume's orientation in a .mat file.
        return [file for suffix in (".hdr", ".img", ".mat") if (file := partner(path, suffix))]
    try:
        return storage_of(path).files if has_suffix(path, META_IMAGE + NRRD) else []
    except (OSError, ValueError, TypeError):  # Reading it will say what is wrong.
        return []


def _inflated(file: BinaryIO) -> Iterator[bytes]:
    """Yields the content of gzip or zlib data. Their checksum comes last, so all must be read."""
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
    while not inflater.eof:
        packed = inflater.unconsumed_tail or file.read(_BLOCK)
        try:
            block = inflater.decompress(packed, _BLOCK)
        except zlib.error:
            raise UnreadableImage(_CORRUPT) from None
        if not (block or packed or inflater.eof):
            raise UnreadableImage(_CORRUPT)
        yield block
        if inflater.eof and (rest := inflater.unused_data + file.read(2)).startswith(b"\x1f\x8b"):
            file.seek(-len(rest), io.SEEK_CUR)
            inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)


def require_voxels(storage: Storage, count: int, itemsize: int) -> None:
    """ITK allocates what a header claims, and takes damaged compressed data as they come."""
    held = 0
    for path in storage.files:
        if not path.is_file():
            raise UnreadableImage("the file that holds its voxels is missing; put it beside the header")
        if storage.encoding != "gzip":
            held += path.stat().st_size - storage.start
            continue
        with path.open("rb") as file:
            file.seek(storage.start)
            held += sum(map(len, _inflated(file)))
    if held < count * (itemsize if storage.encoding in ("raw", "gzip") else 1):
        raise UnreadableImage(_SHORT)


def _is_packed(path: Path) -> bool:
    """The raw voxels of an .img could begin with any bytes."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b" and not has_suffix(path, (".img",))


def open_unpacked(path: Path) -> BinaryIO:
    return gzip.open(path) if _is_packed(path) else path.open("rb")  # type: ignore[return-value]


def whole_content(path: Path, size: int) -> bytearray:
    """Returns a file's first `size` bytes, unpacked. Memory grows only with what is there, whatever `size` claims."""
    content = bytearray()
    with path.open("rb") as file:
        for block in _inflated(file) if _is_packed(path) else iter(lambda: file.read(_BLOCK), b""):
            content += block[: size - len(content)]
    if len(content) < size:
        raise UnreadableImage(_SHORT)
    return content
