"""Sequences that have numbers: along the fourth axis of one file, or in the names of nnU-Net's files."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from datamodules.read.cache import state_of
from datamodules.read.volumes import channel_count
from datamodules.sequence_names import CHANNEL, Naming, naming_of, plain


@lru_cache(maxsize=8)
def _names_in(file: Path, state: str) -> list[str]:
    """Returns nothing unless the file tells the channels apart. nnU-Net also writes a kind of scaling there."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        content = json.loads(file.read_bytes())
        written = content.get("channel_names") or content["modality"]
        texts = [written[str(number)] for number in range(len(written))]
        for names in [naming_of(text, True).usual or plain(text) for text in texts], list(map(plain, texts)):
            if len(set(names) - {""}) == len(names):
                return names
    return []


def channel_names(path: Path, stored: Sequence[str] = ()) -> list[str]:
    """Returns those of the dataset.json beside a scan or above its folder, and else those that a model has `stored`."""
    files = (folder / "dataset.json" for folder in path.absolute().parents[:2])
    return next(filter(None, (_names_in(file, state_of([file])) for file in files)), list(stored))


def naming_of_channel(number: int, names: Sequence[str]) -> Naming:
    numbered = CHANNEL.format(number)
    return Naming(names[number], description=numbered, channel=numbered) if number < len(names) else Naming(numbered)


def channel_of(path: Path, sequence: str, stored: Sequence[str] = ()) -> int | None:
    """Returns a sequence's place along the fourth axis, or None for a file of one volume."""
    if not sequence or (count := channel_count(path)) == 1:
        return None
    names = channel_names(path, stored)
    fits = [naming_of_channel(n, names).fit(sequence) or sequence.endswith(CHANNEL.format(n)) for n in range(count)]
    return fits.index(max(fits)) if any(fits) else None
