"""Stratified splits that keep each group, and each picture's copies, on one side."""

from collections.abc import Collection, Sequence

import numpy as np

from datamodules.options import DataOptions
from datamodules.source import CALIBRATION, SPLIT_NAMES, TEST, TRAIN, VAL, Source
from datamodules.split.copies import connect


def find_units(source: Source, copies: np.ndarray) -> np.ndarray:
    """A number for each image, shared by all that a chain of copies, groups, patients and samples connects."""
    links = []
    for keys in copies.tolist(), source.groups, source.patients, source.samples:
        first: dict[object, int] = {}
        known = [(row, key) for row, key in enumerate(() if keys is None else keys) if key not in (None, "")]
        links += [(row, first.setdefault(key, row)) for row, key in known]
    return connect(len(copies), np.array(links, int).reshape(-1, 2))


def label_keys(labels: np.ndarray) -> np.ndarray:
    """uint64, for a fingerprint: a sample's class, or one number for all its marks."""
    if labels.ndim == 1:
        return labels.astype(np.uint64)
    return (labels + 1).astype(np.uint64) @ np.uint64(3) ** np.arange(labels.shape[1], dtype=np.uint64)


def shuffled(source: Source, seed: int) -> np.ndarray:
    """A rank for each image that depends on its content, and not on its name or the folder's layout."""
    offset, factor = np.random.default_rng(seed).integers(2**63, size=2, dtype=np.uint64)
    return (source.digests ^ offset) * (factor | np.uint64(1))


def _quotas(counts: np.ndarray, share: float) -> np.ndarray:
    """Each class's part of `share` of the whole, by largest remainder."""
    exact = counts * share
    quotas = np.floor(exact + 1e-9).astype(int)
    quotas[np.argsort(quotas - exact, kind="stable")[: max(0, round(exact.sum()) - quotas.sum())]] += 1
    return quotas


def divide(
    labels: np.ndarray, units: np.ndarray, ranks: np.ndarray, shares: Sequence[float], seed: int = 0
) -> np.ndarray:
    """A part for each image: part i + 1 takes `shares[i]` of each class, at least one image, and part 0 the rest."""
    counts = np.bincount(labels)
    wanted = np.stack([counts, *(np.maximum(_quotas(counts, share), 1) for share in shares)])
    for part in range(len(shares), 0, -1):  # leave an image for each earlier part
        wanted[part] = np.minimum(wanted[part], np.maximum(wanted[0] - part, 0))
        wanted[0] -= wanted[part]
    return allocate(labels, units, ranks, wanted, seed)


def allocate(labels: np.ndarray, units: np.ndarray, ranks: np.ndarray, wanted: np.ndarray, seed: int) -> np.ndarray:
    """A part for each image, near the counts `wanted` [parts, classes] and with each unit in one part."""
    counts = wanted.sum(0)
    missing, parts = wanted.copy(), np.zeros(len(labels), int)
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)

    # Groups go first, the largest first, each to the part that most lacks its classes.
    order = np.argsort(ranks, kind="stable")
    groups: dict[int, list[int]] = {}
    for index in order[sizes[unit[order]] > 1]:
        groups.setdefault(unit[index], []).append(index)
    # That order would give unequal groups the same parts whatever the seed, so any seed but 0 disturbs it.
    factors = np.random.default_rng(seed).uniform(0.1 if seed else 1, 1, len(groups))
    for _, members in sorted(zip(factors, groups.values(), strict=True), key=lambda own: -own[0] * len(own[1])):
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


def _too_small(source: Source, units: np.ndarray, label: int, part: int) -> ValueError:
    members = source.labels == label
    name = source.classes[label]
    count = len(np.unique(units[members]))
    cures = [f"pass data.exclude_classes=[{name if name.isalnum() else repr(name)}]"]
    if source.patients:
        cures.append("data.dicom_groups=false if PatientID names no patients")
    elif source.groups and any(source.groups):
        cures.append("data.find_groups=false if the groups are not patients")
    elif count < len(np.unique(source.digests[members])):
        cures.append("data.near_copies=false if they only look alike")
    return ValueError(
        f"The class {name!r} is too small to split: of its {members.sum()} images in {count} groups, none is left for "
        f"{SPLIT_NAMES[part]}. Each class needs distinct images, of different groups, for train, val and test. "
        f"Add images, or {', or '.join(cures)}."
    )


def make_splits(source: Source, units: np.ndarray, options: DataOptions, needed: Collection[int]) -> np.ndarray:
    """A part for each image. Each of the `needed` labels gets images in every part that is made here.

    What the set does not give is taken from `train`, unless its split is complete.
    """
    labels = source.labels
    ranks = shuffled(source, options.split_seed)
    parts = np.full(len(labels), TRAIN) if source.splits is None else np.array(source.splits)
    is_complete = source.has_complete_split
    shares = {TEST: options.test_fraction, VAL: options.val_fraction or source.val_fraction}
    shares = {part: share for part, share in shares.items() if share and part not in parts and not is_complete}
    seed = 0 if options.format1_listing else options.split_seed
    pool = np.flatnonzero(parts == TRAIN)
    if shares and len(pool):
        divided = divide(labels[pool], units[pool], ranks[pool], [*shares.values()], seed)
        parts[pool] = np.array([TRAIN, *shares])[divided]
    for part in TRAIN, *shares:
        if lacking := set(needed) - set(labels[parts == part].tolist()):
            raise _too_small(source, units, min(lacking), part)
    if not is_complete:
        held = np.flatnonzero(parts == VAL)
        halves = divide(labels[held], units[held], ranks[held], [options.calibration_fraction], seed)
        parts[held[halves == 1]] = CALIBRATION
    return parts


def subsample(source: Source, indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    """A stratified `size` of `indices`, with at least one image of each class."""
    if size > len(indices):
        raise ValueError(f"data.train_size={size} is more than the {len(indices):,} training images. Lower it.")
    labels, ranks = source.labels[indices], shuffled(source, seed + 1)[indices]
    quotas, order = np.maximum(_quotas(np.bincount(labels), size / len(indices)), 1), np.argsort(ranks, kind="stable")
    return indices[np.sort(np.concatenate([order[labels[order] == k][:quota] for k, quota in enumerate(quotas)]))]
