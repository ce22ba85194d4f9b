"""Exact and near copies: the same picture rescaled, recompressed, brightened, mirrored, turned or cropped."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.manifest import Manifest
from datamodules.options import DataOptions
from datamodules.progress import progress
from datamodules.read.cache import cache_entry
from datamodules.read.signatures import SIDE, signatures_of, thumbnail
from datamodules.split.alignment import agreement
from datamodules.split.keypoints import find_keypoints
from datamodules.split.matching import find_cells, propose
from datamodules.split.slices import shared_slices
from datamodules.ties import connect

_METHOD = 1  # raise it when the search changes, so that cached results are found anew
_CORRELATION, _COVARIANCE = 0.48, 0.07  # of the aligned texture, from which two pictures are copies
_UNMOVED_COSINE, _UNMOVED_CORRELATION = 0.9, 0.7  # the same for simple pictures, whose signatures must agree too
_STRICTER = 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, np.inf
_LARGEST_FAMILY = 100  # distinct pictures, or a hundredth of a large set; more are look-alikes, such as printed forms
_BLOCK = 64
_LEAST_SHARED = 0.25  # of the smaller sample's files, for two samples to be copies of each other
_MOST_SHARING = 100  # samples; a picture that more have is a blank tile or the like


def _thumbnails(manifest: Manifest) -> np.ndarray:
    if manifest.pictures.thumbnails is not None:
        return manifest.pictures.thumbnails
    pictures = (
        Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)) for image in manifest.pictures.images
    )
    return np.array([thumbnail(picture) for picture in pictures], np.uint8).reshape(-1, SIDE, SIDE)


def _likeness(first: np.ndarray, second: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """For each pair of thumbnails, the correlation of their texture if they are copies, and else zero."""
    correlation, covariance = agreement(first, second, maps).T
    are_copies = (correlation >= _CORRELATION) & (covariance >= _COVARIANCE)
    if (simple := ~are_copies & (correlation >= _UNMOVED_CORRELATION)).any():
        one, other = (signatures_of(thumbnails[simple]).astype(np.float32) for thumbnails in (first, second))
        are_copies[simple] = np.vecdot(one, other) > _UNMOVED_COSINE * np.sqrt(
            np.vecdot(one, one) * np.vecdot(other, other)
        )
    return correlation * are_copies


def _is_crowded(families: np.ndarray) -> np.ndarray:
    return np.bincount(families)[families] > max(_LARGEST_FAMILY, len(families) // 100)


def _links(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of positions in `rows` that are copies, enough to hold each family together, and their likeness.

    A family that has grown looks again, now outside itself. Its closest members would otherwise find only each other.
    """
    keypoints = find_keypoints(thumbnails, rows)
    cells = find_cells(keypoints)
    families, asking = np.arange(len(rows)), np.ones(len(rows), bool)
    found = [(np.zeros((0, 2), int), np.zeros(0))]
    while asking.any():
        pairs, maps = propose(keypoints, cells, families, asking)
        distinct = np.sort(np.unique(np.sort(pairs), axis=0, return_index=True)[1])
        for start in progress(range(0, len(distinct), _BLOCK), "Comparing possible copies"):
            block = distinct[start : start + _BLOCK]
            likeness = _likeness(thumbnails[rows[pairs[block, 0]]], thumbnails[rows[pairs[block, 1]]], maps[block])
            found.append((pairs[block][likeness > 0], likeness[likeness > 0]))
        links, strengths = map(np.concatenate, zip(*found, strict=True))
        sizes = np.bincount(families)[families]
        families = connect(len(rows), links)
        asking = (np.bincount(families)[families] > sizes) & ~_is_crowded(families)
    return links, strengths


def _search(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """A number for each of `rows` that its near copies share, and how many pictures were too alike to tell."""
    pairs, likeness = _links(thumbnails, rows)
    families = connect(len(rows), pairs)
    look_alikes = int(_is_crowded(families).sum())
    for threshold in _STRICTER if look_alikes else ():
        kept = ~_is_crowded(families)[pairs[:, 0]] | (likeness >= threshold)
        pairs, likeness = pairs[kept], likeness[kept]
        families = connect(len(rows), pairs)
    return families, look_alikes


def _read(folder: Path) -> tuple[np.ndarray, int]:
    with (folder / "copies.npz").open("rb") as file, np.load(file) as stored:
        return stored["families"], int(stored["look_alikes"])


def _is_whole(folder: Path) -> bool:
    try:
        _read(folder)
    except Exception:  # whatever is wrong with a cache, the cure is to build it again
        return False
    return True


def _families(digests: np.ndarray, thumbnails: np.ndarray, options: DataOptions | None) -> tuple[np.ndarray, int]:
    """`_search` for each image. The pictures are taken in the order of their digests, so their own does not matter."""
    distinct, rows, exact = np.unique(digests, return_index=True, return_inverse=True)
    if len(rows) < 2:
        return exact, 0
    if options is None:
        families, look_alikes = _search(thumbnails, rows)
        return families[exact], look_alikes

    def build(folder: Path) -> None:
        families, look_alikes = _search(thumbnails, rows)
        np.savez(folder / "copies.npz", families=families, look_alikes=look_alikes)

    identity = "copies", _METHOD, hashlib.sha256(distinct.tobytes()).hexdigest()
    with cache_entry(options, identity, "", build, _is_whole) as folder:
        families, look_alikes = _read(folder)
    return families[exact], look_alikes


def _with_shared_slices(families: np.ndarray, manifests: Sequence[Manifest], options: DataOptions | None) -> np.ndarray:
    """Joins the `families` of the manifests' rows where scans share their slices. Only middle frames were compared."""
    digests = np.concatenate([manifest.pictures.digests for manifest in manifests])
    counts = np.concatenate([manifest.pictures.frame_counts for manifest in manifests])
    distinct = np.unique(digests, return_index=True)[1]
    if len(rows := distinct[counts[distinct] > 1]) < 2:
        return families
    every_scan = [(manifest, row) for manifest in manifests for row in range(len(manifest))]
    scans = [every_scan[row] for row in rows]

    def build(folder: Path) -> None:
        np.savez(folder / "copies.npz", families=connect(len(rows), shared_slices(scans)), look_alikes=0)

    if options is None:
        tied = connect(len(rows), shared_slices(scans))
    else:
        sides = [manifest.pictures.images.shape[1:] for manifest in manifests]
        identity = "slices", _METHOD, sides, hashlib.sha256(digests[rows].tobytes()).hexdigest()
        with cache_entry(options, identity, "", build, _is_whole) as folder:
            tied = _read(folder)[0]
    first = rows[np.unique(tied, return_index=True)[1][tied]]
    pairs = np.stack([families[rows], families[first]], 1)[~_is_crowded(tied)]
    return connect(families.max() + 1, pairs)[families]


def find_copies(
    manifest: Manifest, near: bool, options: DataOptions | None = None, by_slices: bool = True
) -> np.ndarray:
    """Ties the copies of each picture together. The result depends on the pictures, and not on their order.

    Args:
        manifest: The images.
        near: Whether to look for near copies too, and not only for identical pictures.
        options: If given, the result is kept in their cache.
        by_slices: Whether scans that share most of their slices are near copies.

    Returns:
        A number for each image, shared by its copies.
    """
    if not near:
        return np.unique(manifest.pictures.digests, return_inverse=True)[1]
    families, look_alikes = _families(manifest.pictures.digests, _thumbnails(manifest), options)
    if look_alikes:
        manifest.remarks.warn(
            f"{look_alikes:,} images look so like many others that only the closest count as near copies. If they "
            "are frames or slices of one scan, give them a group."
        )
    return _with_shared_slices(families, [manifest], options) if by_slices else families


def is_common(manifest: Manifest, flags: np.ndarray) -> np.ndarray:
    """Returns for each row whether enough of its sample's files have the flag to make the sample a copy."""
    return manifest.sample_totals(flags.astype(int)) >= _LEAST_SHARED * manifest.sample_totals(np.ones(len(flags), int))


def _between_samples(manifest: Manifest, copies: np.ndarray) -> np.ndarray:
    """Drops the copies that samples share by the way. One blank tile in each would chain all slides together."""
    if len(manifest.leads) == len(manifest):
        return copies
    from scipy.sparse import csr_array

    sample = np.searchsorted(manifest.leads, manifest.lead_of_row)
    has = (csr_array((np.ones(len(copies)), (sample, copies))) > 0).astype(float)
    sizes = has.sum(1)
    has = has[:, np.flatnonzero(has.sum(0) <= _MOST_SHARING)]
    shared = (has @ has.T).tocoo()
    is_tie = shared.data >= _LEAST_SHARED * np.minimum(sizes[shared.row], sizes[shared.col])
    tied = connect(len(manifest.leads), np.stack([shared.row[is_tie], shared.col[is_tie]], 1))
    return np.unique(np.stack([copies, tied[sample]]), axis=1, return_inverse=True)[1].ravel()


def repeated_blanks(manifest: Manifest) -> list[int]:
    """Returns the rows of single pictures that have one shade throughout, and that others equal."""
    pictures = manifest.pictures
    _, exact, counts = np.unique(pictures.digests, return_inverse=True, return_counts=True)
    shown = pictures.images if pictures.thumbnails is None else pictures.thumbnails
    repeated = np.flatnonzero((counts[exact] > 1) & (pictures.frame_counts == 1))
    return [row for row in repeated.tolist() if not np.ptp(shown[row])]


def with_copies(manifest: Manifest, by_slices: bool = True, ties_blanks: bool = False) -> Manifest:
    """Blank slices are equal without being copies, and they would chain their patients together."""
    copies = find_copies(manifest, manifest.finds_near_copies, manifest.options, by_slices)
    if not ties_blanks and (blanks := repeated_blanks(manifest)):
        copies[blanks] = copies.max() + 1 + np.arange(len(blanks))
        copies = np.unique(copies, return_inverse=True)[1]
    return replace(manifest, copies=_between_samples(manifest, copies))


def copies_of(
    manifest: Manifest, other: Manifest, rows: np.ndarray | None = None, options: DataOptions | None = None
) -> np.ndarray:
    """Finds the images of one set that are exact or near copies of those of another.

    Args:
        manifest: The images to check.
        other: The images that they may be copies of.
        rows: The rows of `other` that count. By default, all do.
        options: If given, the search is kept in their cache, and then serves any `rows`.

    Returns:
        For each image of `manifest`, whether it is a copy.
    """
    digests = np.concatenate([manifest.pictures.digests, other.pictures.digests])
    families, _ = _families(digests, np.concatenate([_thumbnails(manifest), _thumbnails(other)]), options)
    checked, others = np.split(_with_shared_slices(families, [manifest, other], options), [len(manifest)])
    return np.isin(checked, others if rows is None else others[np.asarray(rows, int)])
