"""Zip files, opened within limits and unpacked into the cache."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from datamodules.options import DataOptions
from datamodules.progress import progress
from datamodules.read.cache import cache_entry, file_state, state_of
from datamodules.read.files import has_image_suffix, is_image
from datamodules.read.storage import VOXEL_SUFFIXES, has_suffix

MOST_BYTES = 200 * 10**9
MOST_MEMBERS = 5_000_000
_HEADER_BYTES = 1024
_FILLER_RATIO = 500  # no table of distinct images packs this well
_ORIENTATION_BYTES = 4096  # SPM keeps an Analyze volume's orientation in so small a .mat file.
_RECEIPT = ".unpacked.json"


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if len(members) > MOST_MEMBERS or sum(member.file_size for member in members) > MOST_BYTES:
                raise ValueError(
                    f"{path} unpacks to more than {MOST_BYTES // 10**9} GB or {MOST_MEMBERS:,} files. "
                    "If you trust it, unpack it yourself."
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}). Download or copy it again.") from None
    except (RuntimeError, NotImplementedError):
        raise ValueError(f"{path} has a password or an unusual compression. Unpack it yourself.") from None


def _destination(path: Path, member: zipfile.ZipInfo, folder: Path) -> Path:
    name = member.filename
    if not member.flag_bits & 0x800:  # macOS and Linux write UTF-8 names without saying so
        try:
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = member.filename
    relative = PureWindowsPath(name)  # takes either kind of slash
    if relative.anchor or ".." in relative.parts:
        raise ValueError(f"{path} would write outside its folder ({name}). Do not use it.")
    return folder.joinpath(*relative.parts)


def _is_untouched(folder: Path) -> bool:
    """Cleaners of temporary folders delete some files and leave others."""
    try:
        receipt = json.loads((folder / _RECEIPT).read_text())
    except (OSError, ValueError):
        return False
    return all(file_state(folder / name) == state for name, state in receipt.items())


def _is_needed(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path, is_wanted: Callable[[Path], bool]
) -> bool:
    if has_image_suffix(target.name) or has_suffix(target, VOXEL_SUFFIXES):
        return True
    if has_suffix(target, (".mat",)) and member.file_size < _ORIENTATION_BYTES:
        return True
    if is_wanted(target):
        return target.suffix.casefold() == ".npz" or member.file_size <= _FILLER_RATIO * member.compress_size
    with archive.open(member) as source:  # a DICOM file may have any name
        target.write_bytes(source.read(_HEADER_BYTES))
    is_scan = is_image(target)
    target.unlink()
    return is_scan


def unpacked(path: Path, options: DataOptions, is_table: Callable[[Path], bool] = lambda path: False) -> Path:
    """Unpacks an archive's images, arrays and tables, once. Links in it become plain files.

    Args:
        path: The zip file.
        options: They name the cache, and perhaps a table in the archive.
        is_table: Whether a file of this name may hold labels.

    Returns:
        The folder that holds them.
    """
    named = Path(str(options.csv)) if options.csv else None
    unusual = [named.name] if named and not is_table(named) else []

    def is_wanted(file: Path) -> bool:
        return is_table(file) or file.suffix.casefold() == ".npz" or file.name in unusual

    def unpack(folder: Path) -> None:
        with open_zip(path) as archive:
            files = {
                _destination(path, member, folder): member
                for member in archive.infolist()
                if not member.filename.endswith(("/", "\\"))
            }
            for parent in {target.parent for target in files}:
                parent.mkdir(parents=True, exist_ok=True)
            files = {
                target: member for target, member in files.items() if _is_needed(archive, member, target, is_wanted)
            }
            needed = sum(member.file_size for member in files.values())
            if needed > shutil.disk_usage(folder).free:
                raise ValueError(f"{path} needs {needed / 1e9:.1f} GB. Free some space, or set data.cache_dir.")
            for target, member in progress(files.items(), "Unpacking"):
                with archive.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
        receipt = {str(file.relative_to(folder)): file_state(file) for file in files if file.name != _RECEIPT}
        (folder / _RECEIPT).write_text(json.dumps(receipt))

    identity = "zip", str(path.resolve()), *unusual
    with cache_entry(options, identity, state_of([path]), unpack, _is_untouched) as folder:
        return folder
