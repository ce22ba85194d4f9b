"""Which files are label maps, and of which scans.

Reading every file would take as long as decoding the set. So files are sorted into kinds by the form of their paths,
and a few of each kind are looked at. `require_no_label_maps` later checks the samples without this shortcut.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.discover.label_maps import LABEL_LOOKS, Look, Sight, see, size_of
from datamodules.discover.namesakes import MOST_SCANS, Namesakes, Parts, pieces_of
from datamodules.discover.words import name_without_suffix
from datamodules.read.volumes import is_volume_file, volume_shape

_HINT = re.compile(r"masks?|seg|segm|segmentations?")  # Such a word settles only what the values leave open.
_WORD = re.compile(r"[^\W\d_]+")
_CODE = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[\da-f]{4,}(?![^\W_])|\d+")
_MOST_KINDS, _MOST_KINDS_OF_VOLUMES = 100, 25  # A volume takes longer to look at.
_MOST_WORDS = 25
_MOST_CHANNELS = 6

Channel = tuple[int, str]  # A number, after its place from the end of the path.
Seer = Callable[[Path], Sight]


class Masks(NamedTuple):
    files: set[Path]  # A few of them may have lost their scan.
    of_scan: dict[Path, list[Path]]


def _kinds(paths: Sequence[Path], root: Path) -> list[list[Path]]:
    """Paths of one kind differ only in numbers, and in words so rare that they are probably ids."""
    forms: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        forms[_CODE.sub("#", "/".join(path.parts[len(root.parts) :]).casefold())].append(path)
    if len(forms) <= (_MOST_KINDS_OF_VOLUMES if any(map(is_volume_file, paths[:9])) else _MOST_KINDS):
        return list(forms.values())
    counts = Counter[str]()
    for form, members in forms.items():
        counts.update(dict.fromkeys(_WORD.findall(form), len(members)))
    common = {word for word, count in counts.most_common(_MOST_WORDS) if count >= max(8, len(paths) / 50)}
    kinds: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for form, members in forms.items():
        kinds[tuple(word for word in _WORD.findall(form) if word in common or _HINT.fullmatch(word))] += members
    return list(kinds.values())


def _examples(kind: Sequence[Path], sizes: Mapping[Path, int]) -> list[Path]:
    """They span the sizes of the files, since label maps compress well."""
    by_size, last = sorted(kind, key=sizes.__getitem__), len(kind) - 1
    return [by_size[place] for place in sorted({0, last // 8, last // 2, 7 * last // 8, last})]


def _channels(kind: Sequence[Path], root: Path) -> Iterator[tuple[Channel, list[Path]]]:
    """Yields the files that share a number of which there are only a few, as `_0002` in `case_017_0002`."""
    numbers = [_CODE.findall("/".join(path.parts[len(root.parts) :]).casefold()) for path in kind]
    for place, column in enumerate(zip(*(found[::-1] for found in numbers), strict=False)):
        if 1 < len(values := sorted(set(column))) <= min(_MOST_CHANNELS, len(kind) / 2):
            for value in values:
                yield (place, value), [path for path, number in zip(kind, column, strict=True) if number == value]


def _hints(path: Path, root: Path) -> int:
    return sum(bool(_HINT.fullmatch(piece)) for part in path.parts[len(root.parts) :] for piece in pieces_of(part))


class _Suspects(NamedTuple):
    """Files of one kind that may be label maps."""

    files: list[Path]
    examples: list[Path]
    is_hinted: bool
    channel: Channel | None = None


def _suspects(kind: list[Path], root: Path, sight: Seer, is_hinted: bool) -> Iterator[_Suspects]:
    sizes = {path: size_of(path) for path in kind}

    def look_like_maps(examples: list[Path], is_hinted: bool) -> bool:
        if any(sight(path).look is Look.SCAN for path in reversed(examples)):
            return False
        looks = Counter(sight(path).look for path in examples)
        maps = sum(looks[look] for look in LABEL_LOOKS)
        return is_hinted or looks[Look.BLANK] == len(examples) or looks[Look.MOSTLY_FLAT] < maps

    if look_like_maps(examples := _examples(kind, sizes), is_hinted):
        yield _Suspects(kind, examples, is_hinted)
    elif sight(examples[0]).look is not Look.SCAN or sizes[examples[0]] == sizes[examples[-1]]:
        for channel, files in _channels(kind, root):
            if look_like_maps(examples := _examples(files, sizes), False):
                yield _Suspects(files, examples, False, channel)


def _without_empty_slices(kinds: Sequence[_Suspects], sight: Seer) -> list[_Suspects]:
    """The first slice of every stack may be blank. A number marks masks only if some of its files have labels."""
    with_labels = {
        suspects.channel
        for suspects in kinds
        if any(sight(path).look in (Look.LABELS, Look.BLURRED_LABELS) for path in suspects.examples)
    }
    return [suspects for suspects in kinds if suspects.channel in (None, *with_labels)]


def _fits(mask: Sight, scan: Sight) -> bool:
    """Publishers resize masks, and a volume may be the mask of a series of slices."""
    first, second = (np.array([side for side in sight.shape if side > 1], float) for sight in (mask, scan))
    if len(first) != len(second):
        return len(second) == 2 and set(second) <= set(first)
    ratios = np.sort(first) / np.sort(second)
    return bool(len(ratios) and ratios.max() <= 1.05 * ratios.min())


def _with_same_grid(mask: Path, scans: list[Path], shape_of: Callable[[Path], tuple[int, ...]]) -> list[Path]:
    if len(scans) < 2 or not all(map(is_volume_file, [mask, *scans])):
        return scans
    return [scan for scan in scans if shape_of(scan) == shape_of(mask)] or scans


def _header_shape(path: Path) -> tuple[int, ...]:
    try:
        return volume_shape(path)[:3]
    except Exception:  # Decoding the file will say why it cannot be read.
        return ()


def _are_masks(suspects: _Suspects, scans_of: dict[Path, list[Path]], sight: Seer, has_company: bool) -> bool:
    """`has_company` says whether other files of the set are certainly masks."""
    paired = [path for path in suspects.files if scans_of[path]]
    if suspects.is_hinted:
        return bool(paired) or has_company
    if 2 * len(paired) < len(suspects.files) and not (paired and has_company):
        return False
    examples = [path for path in suspects.examples if scans_of[path]] or paired[:1]
    looks = {sight(path).look for path in suspects.examples}
    if looks == {Look.BLURRED_LABELS} and len(suspects.files) < 3 and not has_company:  # A very dull scan looks so too.
        return False
    is_apart = any(path.parent != scans_of[path][0].parent for path in examples)
    if looks == {Look.BLANK} and is_apart and not has_company:  # They may be a class of empty tiles.
        return False
    fitting = sum(any(_fits(sight(path), sight(scan)) for scan in scans_of[path][:MOST_SCANS]) for path in examples)
    return 2 * fitting >= len(examples)


def find_masks(root: Path, images: Sequence[Path]) -> Masks:
    """A mask has the values of a label map, and the name and shape of a scan. Shapes with no scans are samples."""

    def parts_of(path: Path) -> Parts:
        return (*path.parts[len(root.parts) : -1], name_without_suffix(path.name))

    sight, shape_of = cache(see), cache(_header_shape)
    hints = [(kind, _hints(kind[0], root)) for kind in _kinds(images, root)]
    fewest = min((count for _, count in hints), default=0)  # A word that all paths have says nothing.
    kinds = [suspects for kind, count in hints for suspects in _suspects(kind, root, sight, count > fewest)]
    kinds = _without_empty_slices(kinds, sight)
    if len({path for suspects in kinds for path in suspects.files}) == len(images):  # Drawings may have masks too.
        kinds = [suspects for suspects in kinds if suspects.is_hinted]
    doubted = {path for suspects in kinds for path in suspects.files}
    scans = [path for path in images if path not in doubted]
    if not (scans and doubted):
        return Masks(set(), {})
    namesakes = Namesakes(list(map(parts_of, scans)))
    scans_of = {path: [scans[number] for number in namesakes.of(parts_of(path))] for path in doubted}
    for suspects in kinds:  # Where each slice has its mask, one that has lost its slice is not that of all the others.
        if sum(len(scans_of[path]) == 1 for path in suspects.files) >= 0.9 * len(suspects.files):
            scans_of |= {path: [] for path in suspects.files if len(scans_of[path]) > 1 and not is_volume_file(path)}
    has_company = any(_are_masks(suspects, scans_of, sight, False) for suspects in kinds)
    masks = Masks(set(), {})
    for suspects in kinds:
        if _are_masks(suspects, scans_of, sight, has_company):
            for path in (path for path in suspects.files if path not in masks.files):
                masks.files.add(path)
                for scan in _with_same_grid(path, scans_of[path], shape_of):
                    masks.of_scan.setdefault(scan, []).append(path)
    return masks
