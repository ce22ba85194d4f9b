"""The sequences that lie along the fourth axis of one file are named by their number there."""

import re
from contextlib import suppress
from pathlib import Path

from datamodules.read.volumes import channel_count, is_volume_file

CHANNEL = "channel {}"


def channels_in(path: Path) -> int:
    with suppress(Exception):  # Decoding the file will say why it cannot be read.
        return channel_count(path) if is_volume_file(path) else 1
    return 1


def channel_of(path: Path, sequence: str) -> int | None:
    """Returns None for a file of one volume. nnU-Net's channels have the same names, and a file each."""
    found = re.search(CHANNEL.format(r"(\d+)$"), sequence)
    return int(found[1]) if found and channels_in(path) > 1 else None
