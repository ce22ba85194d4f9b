"""Whether a batch as a whole differs from the held-out images, though each of its images may pass for familiar.

A permutation test within each predicted class, so that another mix of those classes is no shift.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.prediction import Prediction

FALSE_ALARMS = 0.01
FEWEST_IMAGES = 5
MOST_IMAGES = 1000  # of each side; more would find differences too small to matter
_PERMUTATIONS = 999
_UNKNOWN_CLASS = -1


class Signatures(NamedTuple):
    """Where images lie in the density."""

    values: np.ndarray  # [images, 1 + directions]: the distance, and the place along the directions of most variance
    classes: np.ndarray  # as predicted


class Shift(NamedTuple):
    p_value: float
    farther: float  # how often an image of the batch is farther out than a held-out one of its class; 0.5 is no shift

    @property
    def is_found(self) -> bool:
        return self.p_value <= FALSE_ALARMS

    @property
    def warning(self) -> str:
        return (
            f"These images as a whole differ from those that the model was trained on (p = {self.p_value:.3f}). Its "
            "confidence, sets and error rate may not hold, even where an image is not referred. Score some with "
            "known labels by task=eval, and recalibrate by task=calibrate."
        )


def known_signatures(calibration: Calibration) -> Signatures:
    """A checkpoint of format 1 has only its images' distances, and not their classes."""
    if calibration.novelty.signatures:
        return Signatures(**{name: part.numpy() for name, part in calibration.novelty.signatures.items()})
    distances = np.random.default_rng(0).permutation(calibration.novelty.ood_scores["density"].numpy())[:MOST_IMAGES]
    return Signatures(distances[:, None], np.full(len(distances), _UNKNOWN_CLASS))


def measure_shift(known: Signatures, batch: Signatures) -> Shift | None:
    """None if too few images of the batch can be compared. Its images are taken to be of different patients."""
    if (known.classes == _UNKNOWN_CLASS).all():
        batch = Signatures(batch.values[:, :1], np.full(len(batch.classes), _UNKNOWN_CLASS))
    random = np.random.default_rng(0)
    shared = np.intersect1d(known.classes, batch.classes)
    if np.isin(batch.classes, shared).sum() < FEWEST_IMAGES:
        return None
    sums = np.zeros((1 + _PERMUTATIONS, known.values.shape[1]))  # of the batch's centred ranks; the first is real
    pairs = 0.0
    for label in shared:
        of_class = batch.values[batch.classes == label]
        pooled = np.concatenate([of_class, known.values[known.classes == label]])
        ranks = pd.DataFrame(pooled).rank().to_numpy() / (len(pooled) + 1) - 0.5
        is_batch = np.arange(len(pooled)) < len(of_class)
        sums += np.vstack([is_batch, random.permuted(np.tile(is_batch, (_PERMUTATIONS, 1)), axis=1)]) @ ranks
        pairs += len(of_class) * (len(pooled) - len(of_class)) / (len(pooled) + 1)
    # Two signs of a shift: the batch lies farther out, or it lies to one side. The stronger one counts.
    signs = np.stack([sums[:, 0], np.square(sums).sum(1)])
    strongest = pd.DataFrame(signs).rank(axis=1).to_numpy().max(0)
    return Shift(float((strongest >= strongest[0]).mean()), 0.5 + float(sums[0, 0]) / pairs)


class ShiftTest:
    """Takes predictions as they come, and keeps a random sample of them however many there are."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.random = np.random.default_rng(0)
        self.lots = np.zeros(0)
        self.sample: Signatures | None = None

    def add(self, prediction: Prediction) -> None:
        new = Signatures(prediction.signature.numpy(), prediction.alike.numpy())
        parts = [new] if self.sample is None else [self.sample, new]
        lots = np.append(self.lots, self.random.random(len(new.classes)))
        rows = lots.argsort()[:MOST_IMAGES]
        self.lots = lots[rows]
        self.sample = Signatures(*(np.concatenate(field)[rows] for field in zip(*parts, strict=True)))

    def result(self) -> Shift | None:
        if self.sample is None or not self.calibration.is_fitted:
            return None
        return measure_shift(known_signatures(self.calibration), self.sample)
