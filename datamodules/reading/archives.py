"""Zip files, opened within limits and unpacked into the cache."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from datamodules.cache import cache_entry, file_state, state_of
from datamodules.options import DataOptions
from datamodules.progress import progress

MOST_BYTES = 200 * 10**9
MOST_MEMBERS = 5_000_000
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


def unpacked(path: Path, options: DataOptions) -> Path:
    """The folder that holds the archive's content. Links in it become plain files."""

    def unpack(folder: Path) -> None:
        with open_zip(path) as archive:
            files = {
                _destination(path, member, folder): member
                for member in archive.infolist()
                if not member.filename.endswith(("/", "\\"))
            }
            needed = sum(member.file_size for member in files.values())
            if needed > shutil.disk_usage(folder).free:
                raise ValueError(f"{path} needs {needed / 1e9:.1f} GB. Free some space, or set data.cache_dir.")
            for target, member in progress(files.items(), "Unpacking"):
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
        receipt = {str(file.relative_to(folder)): file_state(file) for file in files if file.name != _RECEIPT}
        (folder / _RECEIPT).write_text(json.dumps(receipt))

    with cache_entry(options, ["zip", str(path.resolve())], state_of([path]), unpack, _is_untouched) as folder:
        return folder
