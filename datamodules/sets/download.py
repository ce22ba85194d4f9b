"""Downloads that time out, and that put files in place only once they are whole."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from datamodules.options import DataOptions
from datamodules.read.archives import open_zip

log = logging.getLogger(__name__)


def download(
    options: DataOptions, target: Path, fetch: Callable[[Path], None], is_there: Callable[[], object], by_hand: str
) -> None:
    """Unless the set `is_there`, let `fetch` fill a temporary folder and move its files to `target`."""
    if is_there():
        return
    cure = f"Set data.root to where it lies, or put {by_hand} in {target}."
    if not options.download:
        raise ValueError(f"{options.name} is not under {options.folder}, and data.download is false. {cure}")
    log.info(f"Downloading {options.name} to {target}.")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(options.folder / ".download.lock"):
            if is_there():  # another job fetched it meanwhile
                return
            with tempfile.TemporaryDirectory(prefix=".download-", dir=options.folder) as staging:
                fetch(Path(staging))
                target.mkdir(parents=True, exist_ok=True)
                for file in Path(staging).iterdir():
                    file.replace(target / file.name)
    except Exception as error:  # the network fails in many ways, and all have the same cure
        raise ValueError(f"Could not download {options.name}: {str(error).rstrip('.')}. {cure}") from None


def fetch_urls(mirrors: Sequence[str], files: Sequence[tuple[str, str]], timeout: float, folder: Path) -> None:
    """Fetch each (name, MD5) from the first mirror that has it."""
    from torchvision.datasets.utils import download_url

    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout)  # torchvision has no timeout of its own
    try:
        for name, md5 in files:
            for attempt, mirror in enumerate(mirrors, 1):
                try:
                    download_url(mirror + name, folder, name, md5)
                    break
                except Exception:
                    if attempt == len(mirrors):
                        raise
    finally:
        socket.setdefaulttimeout(previous)


def _bytes_in(folder: Path) -> int:
    try:
        return sum(file.stat().st_size for file in folder.iterdir())
    except FileNotFoundError:  # renamed while we looked
        return -1


def fetch_kaggle(dataset: str, timeout: float, folder: Path) -> None:
    """Run the kaggle command: only it may download anonymously, and importing the package can exit the process."""
    command = shutil.which("kaggle", path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]))
    if command is None:
        raise ValueError("the kaggle command is not installed (pip install kaggle)")
    arguments = [command, "datasets", "download", "-d", dataset, "-p", str(folder)]
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL) as process:
        try:
            size, changed = 0, time.monotonic()
            while process.poll() is None:
                time.sleep(0.1)
                if (now := _bytes_in(folder)) != size:
                    size, changed = now, time.monotonic()
                elif time.monotonic() - changed > timeout:
                    raise TimeoutError(f"kaggle sent nothing for {timeout:g} seconds (data.download_timeout)")
        finally:
            process.kill()
    archives = list(folder.glob("*.zip"))
    if process.returncode or not archives:
        raise ValueError(f"kaggle ended with status {process.returncode} and no whole archive; it may need a login")
    for path in archives:
        with open_zip(path) as archive:
            if archive.testzip():
                raise ValueError("the archive arrived damaged")
