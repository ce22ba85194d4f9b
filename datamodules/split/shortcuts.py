"""Whether a column, or a crude property of the images, predicts the label by itself."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.manifest import Manifest

_FOLDS = 5
_MOST_BINS = 16
_LEAST_GAIN = 0.1  # of the way from chance to a perfect score
_BLOCK = 1024


class Shortcut(NamedTuple):
    feature: str
    balanced_accuracy: float
    predicts: bool  # clearly, and beyond what luck explains


def brightness(images: np.ndarray) -> np.ndarray:
    blocks = (images[start : start + _BLOCK].mean((1, 2, 3)) for start in range(0, len(images), _BLOCK))
    return np.concatenate(list(blocks))


def _features(manifest: Manifest) -> dict[str, np.ndarray]:
    features = {f"The column {title!r}": np.array(cells, object) for title, cells in manifest.columns.items()}
    features["Brightness"] = brightness(manifest.pictures.images)
    if manifest.pictures.stored_as is not None:
        width, height = manifest.pictures.stored_as["width"].astype(float), manifest.pictures.stored_as["height"]
        features |= {
            "Image size": width * height,
            "Aspect ratio": width / height,
            "Depth": manifest.pictures.stored_as["bits"],
        }
    if manifest.paths:
        features["File type"] = np.array([Path(path).suffix.casefold() for path in manifest.paths], object)
    return features


def _categories(values: np.ndarray) -> np.ndarray:
    """Many different numbers are put into bins, with one more for the cells that are not numbers."""
    cells = pd.Series(values, dtype=object)
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    bins = int(np.clip(len(cells) // 10, 2, _MOST_BINS))
    if numbers.nunique() <= bins:
        return pd.factorize(cells)[0]
    return np.ceil(bins * numbers.rank(pct=True)).fillna(0).to_numpy(int)


def _held_out_score(categories: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    """The balanced accuracy of answering with the class that a category is most typical of in the other folds."""
    counts = np.zeros((_FOLDS, categories.max() + 1, labels.max() + 1), np.float32)
    np.add.at(counts, (folds, categories, labels), 1)
    elsewhere = counts.sum(0) - counts
    answers = (elsewhere / np.maximum(elsewhere.sum(1, keepdims=True), 1)).argmax(2)
    return float(np.mean(np.bincount(labels, answers[folds, categories] == labels) / np.bincount(labels)))


def find_shortcuts(manifest: Manifest, rows: np.ndarray) -> list[Shortcut]:
    """Returns the strongest first. Folds follow the patients, so that a patient's id predicts nothing."""
    labels = np.unique(manifest.strata[rows], return_inverse=True)[1]
    classes = int(labels.max(initial=0)) + 1
    if classes < 2:
        return []
    units = manifest.units
    folds = np.random.default_rng(0).permutation(units.max() + 1)[units[rows]] % _FOLDS
    chance = 1 / classes
    independent = np.bincount(np.unique(np.stack([labels, units[rows]]), axis=1)[0])
    error = np.sqrt(np.sum(chance * (1 - chance) / independent)) / classes
    least = chance + max(_LEAST_GAIN * (1 - chance), 3 * error)
    found = []
    for name, values in _features(manifest).items():
        categories = _categories(values[rows])
        if categories.min() < categories.max():
            score = _held_out_score(categories, labels, folds)
            found.append(Shortcut(name, score, bool(score > least)))
    return sorted(found, key=lambda shortcut: -shortcut.balanced_accuracy)
