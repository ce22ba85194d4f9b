"""Whether the images that share a key are more alike than others, in their labels and in their pictures."""

import numpy as np
from PIL import Image

from datamodules.manifest import Manifest

_SIDE = 16
_MOST_ROWS = 2000
_MOST_IN_GROUP = 100
_STANDARD_ERRORS = 3


def label_agreement(codes: np.ndarray, labels: np.ndarray, standard_errors: float = _STANDARD_ERRORS) -> float:
    """Cohen's kappa between an image's label and those of the others with its code, or 0 if that may be chance."""
    chances = (np.bincount(labels) / len(labels))[labels[codes >= 0]]
    codes, labels = codes[codes >= 0], labels[codes >= 0]
    others = np.bincount(codes)[codes] - 1
    shared = others > 0
    if not shared.any() or (chance := chances[shared].mean()) == 1:
        return 0.0
    _, cell, counts = np.unique(codes * (labels.max() + 1) + labels, return_inverse=True, return_counts=True)
    excess = ((counts[cell] - 1)[shared] / others[shared]).mean() - chance
    error = np.sqrt(chance * (1 - chance) / (len(codes) - len(np.unique(codes))))
    return float(excess / (1 - chance)) if abs(excess) >= standard_errors * error else 0.0


class Likeness:
    """The `rows` of a manifest, as thumbnails that are made when they are first needed."""

    def __init__(self, manifest: Manifest, rows: np.ndarray) -> None:
        self.manifest = manifest
        self.rows = rows[
            np.argsort(manifest.pictures.digests[rows], kind="stable")
        ]  # so that no name decides which are sampled
        self._thumbnails: dict[int, np.ndarray] = {}

    def _thumbnail(self, row: int) -> np.ndarray:
        if row not in self._thumbnails:
            planes = (Image.fromarray(plane) for plane in self.manifest.pictures.images[row])
            small = np.array([plane.resize((_SIDE, _SIDE), Image.Resampling.BOX) for plane in planes], np.float32)
            self._thumbnails[row] = (small + small[..., ::-1]).ravel()  # so that left eyes look like right ones
        return self._thumbnails[row]

    def _whole_groups(self, codes: np.ndarray) -> np.ndarray:
        groups: dict[int, list[int]] = {}
        for row in self.rows[codes[self.rows] >= 0].tolist():
            groups.setdefault(codes[row], []).append(row)
        return np.array(
            [row for rows in groups.values() if rows[1:] for row in rows[:_MOST_IN_GROUP]][:_MOST_ROWS], int
        )

    def agreement(self, codes: np.ndarray, units: np.ndarray | None = None) -> float:
        """How far beyond chance an image's nearest neighbour has its code, from 0 to 1.

        It is 0 unless the excess is too large for an attribute such as age or body site, which doubles the chance.
        With `units`, only neighbours in another unit count.
        """
        rows = self._whole_groups(codes)
        if len(rows) < 2:
            return 0.0
        vectors = np.stack([self._thumbnail(row) for row in rows.tolist()])
        vectors -= vectors.mean(0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
        likeness = vectors @ vectors.T
        is_apart = ~np.eye(len(rows), dtype=bool) if units is None else units[rows, None] != units[rows]
        likeness[~is_apart] = -np.inf
        nearest = likeness.argmax(1)
        codes, labels = codes[rows], self.manifest.strata[rows]
        same_code = codes[:, None] == codes
        # Pictures of one class are alike anyway, so chance is the code's share of the neighbour's class.
        rivals = (labels[nearest][:, None] == labels) & is_apart
        chance = ((same_code & rivals).sum(1) / rivals.sum(1).clip(min=1)).mean()
        share = (codes[nearest] == codes).mean()
        # Neighbours come in pairs, so there are half as many trials as images.
        is_real = share - chance > max(0.1, (_STANDARD_ERRORS + 1) * np.sqrt(2 * chance / len(rows)))
        is_strong = share >= 5 * chance or share - chance >= 0.7 * (1 - chance)
        return float((share - chance) / (1 - chance)) if is_real and is_strong else 0.0
