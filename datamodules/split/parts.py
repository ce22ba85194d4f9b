"""Stratified splits that keep each group, and each picture's copies, on one side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from datamodules.columns import CALIBRATION, EXCLUDED, SPLIT_NAMES, TEST, TRAIN, UNUSED, VAL
from datamodules.manifest import Manifest
from datamodules.split.audit import audited, crossing_rows
from datamodules.split.coverage import with_every_class


def shuffled(digests: np.ndarray, seed: int) -> np.ndarray:
    """Returns a rank for each image that depends on its content, and not on its name or the folder's layout."""
    offset, factor = np.random.default_rng(seed).integers(2**63, size=2, dtype=np.uint64)
    return (digests ^ offset) * (factor | np.uint64(1))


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


def _too_small(manifest: Manifest, label: int, part: int) -> ValueError:
    members = manifest.leads[manifest.strata[manifest.leads] == label]
    name = manifest.labels.stratum_names[label]
    count = len(np.unique(manifest.units[members]))
    cures = [f"pass data.exclude_classes=[{name if name.isalnum() else repr(name)}]"]
    if manifest.patients:
        cures.append("data.dicom_groups=false if PatientID names no patients")
    elif manifest.groups and any(manifest.groups):
        cures.append("data.find_groups=false if the groups are not patients")
    elif count < len(np.unique(manifest.sample_digests[members])):
        cures.append("data.near_copies=false if they only look alike")
    return ValueError(
        f"The class {name!r} is too small to split: of its {len(members)} images in {count} groups, none is left for "
        f"{SPLIT_NAMES[part]}. Each class needs distinct images, of different groups, for train, val and test. "
        f"Add images, or {', or '.join(cures)}."
    )


def _parts_of_samples(manifest: Manifest, tie_seed: int, repairs: bool) -> np.ndarray:
    """What the set does not give is taken from `train`, unless its split is complete."""
    options, leads = manifest.options, manifest.leads
    is_as_published = manifest.public and not options.near_copies and options.csv is None
    labels, units = manifest.strata[leads], leads if is_as_published else manifest.units[leads]
    ranks = shuffled(manifest.sample_digests[leads], options.split_seed)
    parts = np.full(len(leads), TRAIN) if manifest.given_parts is None else manifest.given_parts[leads]
    is_complete = manifest.has_complete_split
    shares = {TEST: options.test_fraction, VAL: options.val_fraction or manifest.val_fraction}
    shares = {part: share for part, share in shares.items() if share and part not in parts and not is_complete}
    pool = np.flatnonzero(parts == TRAIN)
    if shares and len(pool):
        divided = divide(labels[pool], units[pool], ranks[pool], [*shares.values()], tie_seed)
        parts[pool] = np.array([TRAIN, *shares])[divided]
    required, order = manifest.labels.required_strata(manifest.classes), np.argsort(ranks, kind="stable")

    def repair(needy: list[int], donors: list[int]) -> None:
        if repairs:
            parts[order] = with_every_class(parts[order], labels[order], units[order], required, needy, donors)

    if shares:
        repair([TRAIN, *shares], [TRAIN, *reversed(shares)])
    for part in TRAIN, *shares:
        if lacking := set(required) - set(labels[parts == part].tolist()):
            raise _too_small(manifest, min(lacking), part)
    if not is_complete:
        held = np.flatnonzero(parts == VAL)
        halves = divide(labels[held], units[held], ranks[held], [options.calibration_fraction], tie_seed)
        parts[held[halves == 1]] = CALIBRATION
        made = [TRAIN, *reversed(shares)] if VAL in shares else [VAL]  # A given part keeps its images.
        repair(made, [CALIBRATION, *made])
        if repairs and (lacking := set(labels[held]) & set(required) - set(labels[parts == VAL])):
            # Validation chooses the model, so it needs a class more than calibration does.
            is_needed = (parts == CALIBRATION) & np.isin(labels, list(lacking))
            parts[(parts == CALIBRATION) & np.isin(units, units[is_needed])] = VAL
    return parts


def _beyond_train_size(manifest: Manifest, train: np.ndarray, size: int) -> np.ndarray:
    """Returns the leads that a stratified sample of `size` leaves out. It has at least one of each class."""
    # A sample is rounded up for rare classes, and a run's splits.csv has been sampled already.
    strata = len(manifest.labels.strata_in_use(manifest.classes))
    if manifest.from_run and manifest.has_complete_split and 0 <= len(train) - size < strata:
        return train[:0]
    if size > len(train):
        raise ValueError(f"data.train_size={size} is more than the {len(train):,} training images. Lower it.")
    labels, ranks = manifest.strata[train], shuffled(manifest.sample_digests[train], manifest.options.split_seed + 1)
    quotas, order = np.maximum(_quotas(np.bincount(labels), size / len(train)), 1), np.argsort(ranks, kind="stable")
    return train[np.concatenate([order[labels[order] == label][quota:] for label, quota in enumerate(quotas)])]


def require_learnable(manifest: Manifest) -> None:
    if not len(manifest):
        raise ValueError(f"No image under {manifest.options.folder} can be read. Check data.root.")
    manifest.labels.require_learnable(manifest.options, manifest.classes)


def assign_parts(manifest: Manifest, tie_seed: int | None = None, repairs: bool = True) -> Manifest:
    """Gives each row a part. Each class in use gets images in every part that is made here."""
    require_learnable(manifest)
    options, leads = manifest.options, manifest.leads
    of_samples = _parts_of_samples(manifest, options.split_seed if tie_seed is None else tie_seed, repairs)
    parts = of_samples[np.searchsorted(leads, manifest.lead_of_row)]
    is_in_use = np.isin(manifest.strata, manifest.labels.strata_in_use(manifest.classes))
    parts[~is_in_use] = np.where(np.isin(parts[~is_in_use], [TEST, EXCLUDED]), EXCLUDED, UNUSED)
    stored = "" if manifest.reasons is None else manifest.reasons
    reasons = np.where(is_in_use & (parts == EXCLUDED), stored, "").astype(object)
    parts[is_in_use & (parts == EXCLUDED) & (reasons == "")] = UNUSED
    if options.train_size:
        parts[manifest.rows_of(_beyond_train_size(manifest, leads[parts[leads] == TRAIN], options.train_size))] = UNUSED
    return replace(manifest, parts=parts, reasons=reasons)


def excluding(manifest: Manifest, reasons: np.ndarray) -> Manifest:
    """Takes the rows that have a reason out of their parts."""
    assert manifest.parts is not None
    is_leak, earlier = reasons != "", "" if manifest.reasons is None else manifest.reasons
    return replace(
        manifest, parts=np.where(is_leak, EXCLUDED, manifest.parts), reasons=np.where(is_leak, reasons, earlier)
    )


def _without_leaks(manifest: Manifest) -> Manifest:
    """A split that comes with the images may have a patient or a copy on two sides."""
    parts = manifest.parts
    if parts is None or manifest.given_parts is None or (manifest.public and not manifest.options.near_copies):
        return manifest
    crossing = crossing_rows(manifest, parts)
    for part in (set(parts[crossing != ""]) - set(parts[crossing == ""])) & {VAL, TEST}:
        raise ValueError(
            f"Every {SPLIT_NAMES[part]} image of the given split has its patient or a copy in an earlier part, "
            "so none can be scored. Pass data.columns.split=none for a new split, or use task=study."
        )
    return excluding(manifest, crossing)


def split_manifest(manifest: Manifest, repairs: bool = True) -> Manifest:
    """Returns a new manifest, in which no patient and no copy is in two parts."""
    return audited(_without_leaks(assign_parts(manifest, repairs=repairs)))
