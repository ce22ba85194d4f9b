"""Stratified splits that keep each group, and each picture's copies, on one side."""

import logging
from collections.abc import Sequence

import numpy as np

from datamodules.options import DataOptions
from datamodules.source import TEST, TRAIN, VAL, Source

log = logging.getLogger(__name__)

_NAMES = {TRAIN: "train", VAL: "val", TEST: "test"}


def _units(source: Source) -> np.ndarray:
    """A number for each image, shared by all that a chain of equal pictures and equal groups connects."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(source.labels)
    if source.public:
        return np.arange(count)
    first: dict[object, int] = {}
    links = [(index, first.setdefault(digest, index)) for index, digest in enumerate(source.digests.tolist())]
    links += [(index, first.setdefault(group, index)) for index, group in enumerate(source.groups or []) if group]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _shuffled(source: Source, seed: int) -> np.ndarray:
    """A rank for each image that depends on its content, and not on its name or the folder's layout."""
    offset, factor = np.random.default_rng(seed).integers(2**63, size=2, dtype=np.uint64)
    return (source.digests ^ offset) * (factor | np.uint64(1))


def _quotas(counts: np.ndarray, share: float) -> np.ndarray:
    """Each class's part of `share` of the whole, by largest remainder."""
    exact = counts * share
    quotas = np.floor(exact + 1e-9).astype(int)
    quotas[np.argsort(quotas - exact, kind="stable")[: max(0, round(exact.sum()) - quotas.sum())]] += 1
    return quotas


def divide(labels: np.ndarray, units: np.ndarray, ranks: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """A part for each image: part i + 1 takes `shares[i]` of each class, at least one image, and part 0 the rest."""
    counts = np.bincount(labels)
    wanted = np.stack([counts, *(np.maximum(_quotas(counts, share), 1) for share in shares)])
    for part in range(len(shares), 0, -1):  # leave an image for each earlier part
        wanted[part] = np.minimum(wanted[part], np.maximum(wanted[0] - part, 0))
        wanted[0] -= wanted[part]
    missing, parts = wanted.copy(), np.zeros(len(labels), int)
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)

    # Groups go first, the largest first, each to the part that most lacks its classes.
    order = np.argsort(ranks, kind="stable")
    groups: dict[int, list[int]] = {}
    for index in order[sizes[unit[order]] > 1]:
        groups.setdefault(unit[index], []).append(index)
    for members in sorted(groups.values(), key=len, reverse=True):
        content = np.bincount(labels[members], minlength=len(counts))
        lack = np.where(wanted > 0, missing / np.maximum(wanted, 1), -1e9)
        parts[members] = part = int(np.argmax(lack @ content))
        missing[part] -= content

    singles = order[sizes[unit[order]] == 1]
    for label in range(len(counts)):
        members = singles[labels[singles] == label]
        room = np.maximum(missing[:, label], 0)
        empty = np.flatnonzero((missing[:, label] == wanted[:, label]) & (room > 0))
        room[empty] -= 1
        parts[members] = np.concatenate([empty, np.repeat(np.arange(len(room)), room)[::-1]])[: len(members)]
    return parts


def _name(source: Source, index: int) -> str:
    return str(source.paths[index]) if source.paths else f"image {index}"


def _conflicts(keys: np.ndarray, values: np.ndarray) -> list[tuple[int, int]]:
    """For each key that has more than one value, a pair of images that show it."""
    first: dict[int, int] = {}
    found: dict[int, tuple[int, int]] = {}
    for index, key in enumerate(keys.tolist()):
        if values[first.setdefault(key, index)] != values[index]:
            found.setdefault(key, (first[key], index))
    return list(found.values())


def _audit(source: Source, units: np.ndarray, given: np.ndarray) -> None:
    if copies := len(source.digests) - len(np.unique(source.digests)):
        log.info(f"{copies:,} images are copies of others.")
    for pairs, problem in (
        (_conflicts(source.digests, source.labels), "identical images have different labels"),
        (_conflicts(units, given), "groups or duplicate images cross the given split, which flatters test scores"),
    ):
        if pairs:
            examples = "".join(f"\n  {_name(source, a)} and {_name(source, b)}" for a, b in pairs[:10])
            log.warning(f"In {len(pairs):,} cases, {problem}:{examples}{chr(10) + '  ...' if pairs[10:] else ''}")


def make_splits(source: Source, options: DataOptions) -> dict[str, np.ndarray]:
    """Indices of `train`, `val`, `calibration` and `test`. What the set does not give is taken from `train`."""
    labels, units, ranks = source.labels, _units(source), _shuffled(source, options.split_seed)
    parts = np.full(len(labels), TRAIN) if source.splits is None else source.splits.copy()
    if not source.public:
        _audit(source, units, parts)
    shares = {TEST: options.test_fraction, VAL: options.val_fraction or source.val_fraction}
    shares = {part: share for part, share in shares.items() if part not in parts}
    pool = np.flatnonzero(parts == TRAIN)
    if shares and len(pool):
        parts[pool] = np.array([TRAIN, *shares])[divide(labels[pool], units[pool], ranks[pool], [*shares.values()])]
    for part in TRAIN, *shares:
        for label in np.flatnonzero(np.bincount(labels[parts == part], minlength=len(source.classes)) == 0):
            raise ValueError(
                f"The class {source.classes[label]!r} is too small to split: of its {(labels == label).sum()} images "
                f"in {len(np.unique(units[labels == label]))} groups, none is left for {_NAMES[part]}. Each class "
                "needs distinct images, of different groups, for train, val and test. Add images, or remove the class."
            )
    splits = {name: np.flatnonzero(parts == part) for part, name in _NAMES.items()}
    held = splits["val"]
    calibrates = divide(labels[held], units[held], ranks[held], [options.calibration_fraction]) == 1
    splits["val"], splits["calibration"] = held[~calibrates], held[calibrates]
    return splits


def subsample(source: Source, indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    """A stratified `size` of `indices`, with at least one image of each class."""
    if size > len(indices):
        raise ValueError(f"data.train_size={size} is more than the {len(indices):,} training images. Lower it.")
    labels, ranks = source.labels[indices], _shuffled(source, seed + 1)[indices]
    quotas, order = np.maximum(_quotas(np.bincount(labels), size / len(indices)), 1), np.argsort(ranks, kind="stable")
    return indices[np.sort(np.concatenate([order[labels[order] == k][:quota] for k, quota in enumerate(quotas)]))]
