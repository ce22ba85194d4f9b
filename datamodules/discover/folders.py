"""Classes and splits from the folders that images lie in."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from datamodules.columns import TRAIN
from datamodules.discover.listing import FileRow
from datamodules.discover.words import (
    PATIENT_WORDS,
    STORAGE_WORDS,
    first_spellings,
    means_unlabelled,
    spelling,
    split_in_cell,
    split_in_name,
    words_of,
)
from datamodules.remarks import some

_STORAGE_WORDS = {*STORAGE_WORDS, "image", "img", "hospital", "site", "center", "centre", "clinic", "scanner"}
_OUTCOME = re.compile("normal|healthy|benign|malignant|control|positive|negative|tumou?r|cancer|yes")

Folders = tuple[str, ...]


def folders_of(path: Path, root: Path) -> Folders:
    """The folders between the root and an image. A locked folder stands for the images in it."""
    parts = path.parts[len(root.parts) :] if path.parts[: len(root.parts)] == root.parts else ()
    return parts if not path.suffix and path.is_dir() else parts[:-1]


def look_like_storage(
    names: Collection[str], words: Collection[str] = (*_STORAGE_WORDS, *PATIENT_WORDS, "case", "p")
) -> bool:
    """As `part_1`, `images_002` and `hospital_a` do, which differ only in a number or a letter."""
    kinds = {
        tuple(word for word in words_of(name) if word in words or not re.fullmatch(r"\d+|.", word)) for name in names
    }
    return len(kinds) == 1 and any(word in words for word in kinds.pop())


def is_storage_only(names: Collection[str]) -> bool:
    return look_like_storage(names, _STORAGE_WORDS)


def splits_among(names: Iterable[str]) -> dict[str, int]:
    """`seg_train` is a split only beside another, such as `seg_test`: a class may be called `stress test`."""
    mentioned = {name: split for name in names if (split := split_in_name(name)) is not None}
    if set(mentioned.values()) > {TRAIN}:
        return mentioned
    return {name: split for name, split in mentioned.items() if split_in_cell(name) is not None}


def _tops(chains: Iterable[Folders]) -> list[str]:
    return list(dict.fromkeys(chain[0] for chain in chains if chain))


def _wrapping(chains: Collection[Folders], in_split: bool = False) -> int:
    """How many folders only wrap the rest, as in `training_set/training_set/cats`."""
    tops = _tops(chains)
    if len(tops) != 1:
        return 0
    inner = [chain[1:] for chain in chains if chain]
    holds_splits = TRAIN in splits_among(_tops(inner)).values() and any(chain[1:] for chain in inner)
    below = _tops(inner)
    holds_classes = len(below) > 1 and all(chains) and all(inner) and not _OUTCOME.fullmatch(spelling(tops[0]))
    holds_classes &= not (in_split or look_like_storage(below) or are_ids(below))
    is_wrapper = holds_splits or holds_classes or is_storage_only(tops) or split_in_name(tops[0]) is not None
    return 1 + _wrapping(inner, in_split) if is_wrapper else 0


def _without_split(name: str) -> str:
    return " ".join(word for word in re.split(r"[ _-]+", name) if split_in_name(word) is None)


def _meanings(chains: Collection[Folders]) -> dict[Folders, tuple[Folders, int]]:
    """For each folder that may have a class: the folders from the first that may be the class, and its split."""
    tops = _tops(chains)
    splits = splits_among(tops)
    nested = {chain[0] for chain in chains if chain[1:]}
    are_all_splits = len(splits) == len(tops)
    if are_all_splits and not nested and len(set(map(_without_split, tops))) > 1:  # cats_train, cats_test, ...
        return {chain: ((_without_split(chain[0]),), splits[chain[0]]) for chain in chains if chain}
    # `train` may also be a class, as beside `car` and `ship`; a split holds folders, or has only splits beside it.
    if are_all_splits or any(split == TRAIN and name in nested for name, split in splits.items()):
        meanings: dict[Folders, tuple[Folders, int]] = {}
        for name, split in splits.items():
            inside = [chain for chain in chains if chain[:1] == (name,)]
            level = 1 + _wrapping([chain[1:] for chain in inside], in_split=True)
            meanings |= {chain: (chain[level:], split) for chain in inside if chain[level:]}
        return meanings
    inner = {chain: split_in_cell(chain[1]) if chain[1:] else None for chain in chains if chain}
    if None not in inner.values() and TRAIN in inner.values():  # cats/train, cats/test, ...
        return {chain: (chain[:1], split or TRAIN) for chain, split in inner.items()}
    return {chain: (chain, TRAIN) for chain in inner}


def are_ids(names: Collection[str]) -> bool:
    """Numbered, but not as classes are: from 0 or 1 to a small number, or with a word each."""
    numbers = [int(found[-1]) for name in names if (found := re.findall(r"\d+", name))]
    words = {word for name in names for word in re.findall(r"\b[^\W\d_]{3,}\b", name.replace("_", " "))}
    return len(numbers) >= max(5, 0.8 * len(names)) and max(numbers) > 10 and 2 * len(words) < len(names)


def _recurring(chains: Collection[Folders], level: int) -> set[str]:
    """The names at this level, if they recur under the folders above and could be classes."""
    deep = {chain[: level + 1] for chain in chains if chain[level:]}
    parents = defaultdict(set)
    for *above, name in deep:
        parents[spelling(name)].add(tuple(above))
    names = {chain[level] for chain in deep}
    recurs = sum(len(found) for found in parents.values() if len(found) > 1) >= 0.8 * len(deep)
    is_everywhere = sum(bool(chain[level:]) for chain in chains) >= 0.9 * len(chains)
    is_numbering = len({re.sub(r"\d+", "#", name) for name in parents}) == 1 and not {"0", "1"} <= set(parents)
    is_numbering &= not any(re.match("class|grade|stage|label|type", name) for name in parents)
    is_other = look_like_storage(names) or are_ids(names) or len(splits_among(names)) == len(names) or is_numbering
    return names if len(parents) > 1 and recurs and is_everywhere and not is_other else set()


def _class_level(chains: Collection[Folders]) -> tuple[int, dict[int, Collection[str]]]:
    """The level of the classes, from 0; and, if that is in doubt, the names at each level that it may be."""
    tops = _tops(chains)
    levels: dict[int, Collection[str]] = {}
    for level in range(1, max(map(len, chains), default=0)):
        levels |= {level: found} if (found := _recurring(chains, level)) else {}
    is_storage = len(tops) > 1 and look_like_storage(tops)
    if not (is_storage or are_ids(tops)):  # as in `cat/0` and `cat/1`
        levels = {level: names for level, names in levels.items() if not all(map(str.isdecimal, names))}
    if not levels:
        return 0, {0: tops} if is_storage else {}
    is_counted = all(map(str.isdecimal, tops)) and max(map(int, tops)) <= len(tops)  # as classes may be
    if len(tops) > 1 and not is_storage and (is_counted or not are_ids(tops)):
        levels = {0: tops} | levels
    for level, names in levels.items():
        if set(names) == {"0", "1"} or any(map(_OUTCOME.fullmatch, map(spelling, names))):
            return level, {}
    return min(levels), {} if len(levels) == 1 else levels


class FolderLabels(NamedTuple):
    files: list[FileRow]  # the images that lie in a class's folder
    merged: list[str]  # a remark for each class that is spelled in two ways
    doubt: str  # why the folders cannot be taken for the classes unasked


def label_by_folders(root: Path, images: Sequence[Path], class_level: int | None) -> FolderLabels:
    """The classes are the top folders, unless those are patients or storage and the names below them recur."""
    chains = [folders_of(image, root) for image in images]
    distinct = dict.fromkeys(chain for chain in chains if not any(map(means_unlabelled, chain)))
    skipped = _wrapping(distinct)
    inner = _meanings(dict.fromkeys(chain[skipped:] for chain in distinct))
    meanings = {chain: inner[chain[skipped:]] for chain in distinct if chain[skipped:] in inner}
    doubt = ""
    if class_level is None:
        level, rivals = _class_level({folders for folders, _ in meanings.values()})
        classes = {chain: (folders[level], split) for chain, (folders, split) in meanings.items() if folders[level:]}
        if rivals:
            starts = Counter(p.index(folders[0]) + 1 for p, (folders, _) in meanings.items() if folders[0] in p)
            start = max(starts, key=starts.__getitem__, default=1)
            offers = " or ".join(f"data.class_level={start + n} ({some(sorted(rivals[n]), most=3)})" for n in rivals)
            doubt = f"It is not clear which folders are the classes. Pass {offers}, or name a table with data.csv."
    else:
        deep = (chain for chain in meanings if len(chain) >= abs(class_level))
        classes = {chain: (chain[class_level - (class_level > 0)], meanings[chain][1]) for chain in deep}
    # The training folder's spelling wins.
    spellings = first_spellings(name for name, _ in sorted(classes.values(), key=lambda meaning: meaning[1]))
    files = [
        FileRow(image, spellings[meaning[0]], meaning[1])
        for image, chain in zip(images, chains, strict=True)
        if (meaning := classes.get(chain))
    ]
    merged = [f"{name!r} as {first!r}" for name, first in spellings.items() if name != first and first in spellings]
    return FolderLabels(files, merged, doubt)


def split_by_folders(root: Path, files: Sequence[FileRow]) -> dict[str, int]:
    """The folders, all of one level, that stand for splits."""
    chains = {(folders_of(file.path, root), file.label) for file in files}
    for level in range(min((len(chain) for chain, _ in chains), default=0)):
        names = {chain[level] for chain, _ in chains}
        splits = splits_among(names)
        is_class = any(chain[level] == label for chain, label in chains)
        if len(splits) == len(names) and set(splits.values()) > {TRAIN} and not is_class:
            return splits
    return {}
