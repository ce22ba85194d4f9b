"""Proposes which pictures may be copies, and how one lies on the other, from their keypoints."""

import math
from typing import NamedTuple

import numpy as np

from datamodules.progress import progress
from datamodules.split.keypoints import Keypoints

_BLOCK = 256
_LARGEST_CELL = 4096  # a marker that every scan shares would otherwise take quadratic time
_SAME_MAP = 0.6  # the distance within which two matches' affine maps agree
_FARTHEST_SHIFT = 0.8  # where the side is 2
_TRIES = 3  # proposals for each family in a round
_FEWEST_VOTES = 1  # a perfect match gives one vote, and one match alone is mostly chance


class Proposals(NamedTuple):
    pairs: np.ndarray  # [count, 2]
    maps: np.ndarray  # [count, 2, 3]: affine, from positions in the first picture to those in the second


def _blocks(rows: np.ndarray, size: int = _BLOCK) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def find_cells(keypoints: Keypoints) -> list[np.ndarray]:
    """Clusters of like keypoints, by k-means. Only the keypoints of one cell are compared with each other."""
    vectors = keypoints.descriptors.reshape(-1, keypoints.descriptors.shape[-1])
    real = np.flatnonzero(vectors.any(1))
    if len(real) <= _BLOCK:
        return [real]

    def nearest(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([(vectors[block].astype(np.float32) @ centres.T).argmax(1) for block in _blocks(rows)])

    count = math.isqrt(len(real))
    sample = np.random.default_rng(0).permutation(real)[: 30 * count]
    centres = vectors[sample[:count]].astype(np.float32)
    for _ in range(3):
        np.add.at(centres, nearest(sample), vectors[sample].astype(np.float32))
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-6
    cell = nearest(real)
    cells = np.split(real[np.argsort(cell, kind="stable")], np.bincount(cell).cumsum())
    return [part for members in cells for part in _blocks(members, _LARGEST_CELL)]


def _matches(
    keypoints: Keypoints, cells: list[np.ndarray], families: np.ndarray, asking: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each keypoint of the `asking` pictures: the most like one of another family, and their cosine."""
    count, points, length = keypoints.descriptors.shape
    descriptors = keypoints.descriptors.reshape(-1, length)
    matches, cosines = np.zeros(count * points, int), np.zeros(count * points, np.float32)
    for members in progress(cells, "Matching details"):
        vectors, family = descriptors[members] / np.float32(127), families[members // points]
        for block in _blocks(np.flatnonzero(asking[members // points])):
            products = vectors[block] @ vectors.T
            products[family[block, None] == family] = 0
            best = products.argmax(1)
            matches[members[block]], cosines[members[block]] = members[best], products[np.arange(len(block)), best]
    return matches.reshape(count, points), cosines.reshape(count, points)


def _vote(
    poses: np.ndarray, rows: np.ndarray, matches: np.ndarray, cosines: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best `_TRIES` pairs for each of `rows`, their maps and their votes.

    Each match implies a picture and a map onto it. It gets the votes of all matches that imply the same.
    """
    own, theirs = poses[rows], poses.reshape(-1, 2, 3)[matches]
    turn = theirs[..., :2] @ own[..., :2].mT / np.square(own[..., :1]).sum(-2, keepdims=True)  # the axes are orthogonal
    maps = np.concatenate([turn, theirs[..., 2:] - turn @ own[..., 2:]], -1).reshape(len(rows), -1, 6)
    others = matches // poses.shape[1]
    squares = np.square(maps).sum(-1, keepdims=True)
    agree = (others[..., None] == others[:, None]) & (squares + squares.mT - 2 * maps @ maps.mT < _SAME_MAP**2)
    weights = agree * cosines[:, None] ** 4
    votes = weights.sum(-1)
    maps = (weights @ maps / (votes[..., None] + 1e-9)).reshape(len(rows), -1, 2, 3)
    votes *= np.abs(maps[..., 2]).max(-1) < _FARTHEST_SHIFT
    chosen = []
    for _ in range(_TRIES):
        best = np.arange(len(rows)), votes.argmax(1)
        chosen.append((np.stack([rows, others[best]], 1), maps[best], votes[best]))
        votes[others == others[best][:, None]] = 0
    pairs, maps, votes = map(np.concatenate, zip(*chosen, strict=True))
    return pairs, maps, votes


def propose(keypoints: Keypoints, cells: list[np.ndarray], families: np.ndarray, asking: np.ndarray) -> Proposals:
    """For each family of the `asking` pictures, its likeliest pairs with pictures outside it. The best come first."""
    matches, cosines = _matches(keypoints, cells, families, asking)
    voted = [_vote(keypoints.poses, rows, matches[rows], cosines[rows]) for rows in _blocks(np.flatnonzero(asking))]
    pairs, maps, votes = map(np.concatenate, zip(*voted, strict=True))
    order = np.lexsort([-votes, families[pairs[:, 0]]])
    family = families[pairs[order, 0]]
    rank = np.arange(len(order)) - np.searchsorted(family, family)
    chosen = order[(rank < _TRIES) & (votes[order] > _FEWEST_VOTES)]
    chosen = chosen[np.argsort(-votes[chosen], kind="stable")]
    return Proposals(pairs[chosen], maps[chosen])
