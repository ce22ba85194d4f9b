"""What a calibration's options come to: the bounds of the sets, and the thresholds for deciding and referring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from capsnets.questions.answers import AMBIGUOUS, UNCONFIRMED, Point, Rule, decide
from capsnets.targets.classes import Classes
from capsnets.uncertainty import risk
from capsnets.uncertainty.calibration import Calibration, HeldOut, require_operating_point
from capsnets.uncertainty.conformal import (
    OperatingPoint,
    conformal_quantile,
    filled_sets,
    least_coverage,
    operating_point,
    set_bounds,
)
from capsnets.uncertainty.options import CalibrationOptions

_ONE_GUIDE_IN = 5  # patients
_ROUNDING = 1e-5
_RARE = 3  # A class is rare if the commonest outnumbers it so many times.


@dataclass(frozen=True)
class Thresholds:
    set_bounds: Tensor
    ood: float
    operating_point: Point | None
    least_confidence: float | None = None  # of an image that is not referred, under a risk
    factors: Tensor | None = None  # of the classes' probabilities in the decision, where a class is rare

    @property
    def rule(self) -> Rule:
        return self.operating_point or self.factors

    def decide(self, probabilities: Tensor) -> Tensor:
        return decide(probabilities, self.rule)

    def sets(self, probabilities: Tensor, flattened: Tensor, predicted: Tensor, options: CalibrationOptions) -> Tensor:
        return prediction_sets(probabilities, flattened, predicted, self.set_bounds, options)

    def for_sets(self, calibration: Calibration, kind: str) -> Self:
        """Returns them with the bounds of another kind of sets."""
        return replace(self, set_bounds=bounds_of_sets(calibration, len(self.set_bounds), kind))

    def reasons(self, members: Tensor) -> np.ndarray:
        """Returns for each set why its answer would be referred."""
        return np.where((members.sum(1) > 1).numpy(), AMBIGUOUS, UNCONFIRMED).astype(object)

    def judge(
        self, probabilities: Tensor, options: CalibrationOptions, flattened: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the predicted classes, the prediction sets, and whether each answer is too unsure to accept.

        The flattened probabilities can only add doubt.
        """
        classes = self.decide(probabilities)
        members = self.sets(probabilities, flattened, classes, options)
        confidence = confidence_in(classes, probabilities, flattened)
        if self.least_confidence is not None:
            return classes, members, confidence < self.least_confidence
        is_other = torch.arange(probabilities.shape[1]) != classes[:, None]
        unsure = (members & is_other).sum(1) > 0
        if options.is_earlier:
            return classes, members, unsure
        # An accurate model's sets are empty wherever it is a little less sure than usual, which is no cause to refer.
        is_unsupported = (members.sum(1) == 0) & (confidence < options.coverage)
        return classes, members, unsure | is_unsupported | (probabilities.argmax(1) != classes)


def confidence_in(classes: Tensor, probabilities: Tensor, flattened: Tensor) -> Tensor:
    return probabilities.minimum(flattened).gather(1, classes[:, None])[:, 0]


def prediction_sets(
    probabilities: Tensor, flattened: Tensor, predicted: Tensor, bounds: Tensor, options: CalibrationOptions
) -> Tensor:
    """Returns bool [batch, classes]. A set may be empty, but not that of an image whose probabilities went flat."""
    filled = filled_sets(flattened, predicted, bounds, options.coverage)
    if options.is_earlier:
        return filled
    is_flattened = (flattened - probabilities).abs().sum(1, keepdim=True) > _ROUNDING
    return (1 - probabilities <= bounds) | (filled & is_flattened)


def _require_answers(answers: HeldOut) -> None:
    if not len(answers.labels):
        raise ValueError("This checkpoint keeps no validation probabilities to choose from. Run task=calibrate.")


def choose_point(options: CalibrationOptions, answers: HeldOut, classes: Sequence[str]) -> OperatingPoint | None:
    require_operating_point(options, Classes(classes))
    if options.positive is None:
        return None
    _require_answers(answers)
    label = list(classes).index(options.positive)
    kind, target = ("sensitivity", options.sensitivity) if options.sensitivity else ("specificity", options.specificity)
    return operating_point(answers.probabilities[:, label], answers.labels == label, kind, target or 0, answers.groups)


def _averages_folds(calibration: Calibration) -> bool:
    """The mean of several networks is less extreme than any of them, so their extreme bounds are too tight for it."""
    return bool(calibration.out_of_fold) and len(calibration.novelty.density) > 1 and not calibration.options.is_earlier


def bounds_of_sets(calibration: Calibration, classes: int, kind: str | None = None) -> Tensor:
    conformal, options = calibration.conformal, calibration.options
    bounds = set_bounds(
        conformal.scores,
        conformal.labels,
        classes,
        options.coverage,
        kind or options.sets,
        conformal.groups,
        conformal.probabilities,
        options.is_earlier,
    )
    return bounds.clamp_min(1 - options.coverage) if _averages_folds(calibration) else bounds


def least_coverages(calibration: Calibration, bounds: Tensor) -> tuple[float, list[float]]:
    """How far the sets' coverage may fall by the luck of the calibration images: over all, and in each class."""
    kind, coverage = calibration.options.sets, calibration.options.coverage
    labels, groups = calibration.conformal.labels, calibration.conformal.groups

    is_rounded = calibration.options.is_earlier

    def least(rows: Tensor) -> float:
        return least_coverage(int(rows.sum()), coverage, None if groups is None else groups[rows], is_rounded)

    by_class = [
        1.0 if bound == math.inf else 0.0 if kind == "marginal" else least(labels == label)
        for label, bound in enumerate(bounds.tolist())
    ]
    overall = 0.0 if kind == "per_class" else least(labels >= 0)
    return max(overall, min(by_class)), by_class


def ood_threshold(calibration: Calibration) -> float:
    options = calibration.options
    known = calibration.novelty.ood_scores.get(options.ood_score)
    if known is None and calibration.is_fitted:
        raise ValueError(
            f"This checkpoint was calibrated without the score {options.ood_score}. Use uncertainty.ood_score=density, "
            "or run task=calibrate on its training images first."
        )
    # With too few scores for the share, their largest: an infinite threshold would flag nothing.
    return math.inf if known is None else min(conformal_quantile(known, options.ood_keep), float(known.max()))


def unfamiliar_known(calibration: Calibration) -> Tensor:
    threshold = ood_threshold(calibration)
    return calibration.novelty.ood_scores[calibration.options.ood_score] > threshold


def risk_answers(calibration: Calibration, thresholds: Thresholds) -> tuple[risk.Answers, risk.Answers, Tensor | None]:
    """Those that guide the search for a risk's threshold; those that test it and chose nothing; their groups."""
    _require_answers(known := calibration.known)

    def answers(held_out: HeldOut, is_used: Tensor) -> risk.Answers:
        predicted = thresholds.decide(held_out.probabilities)
        confidence = held_out.probabilities.gather(1, predicted[:, None])[:, 0]
        return risk.Answers(confidence[is_used].numpy(), (predicted != held_out.labels)[is_used].numpy())

    is_familiar = ~(unfamiliar_known(calibration) if known.ood is None else known.ood)
    is_validation = torch.arange(len(known.labels)) < len(known.labels) - len(calibration.conformal.labels)
    is_guide, tested, is_tested = is_familiar & is_validation, known, is_familiar & ~is_validation
    if (folds := calibration.out_of_fold) and folds.ood is not None:
        is_guide, tested, is_tested = is_familiar, folds, ~folds.ood
        if folds.groups is not None and len(known.labels) == len(folds.labels):  # an ensemble has no other answers
            is_guide = is_tested & (folds.groups % _ONE_GUIDE_IN == 0)
            is_tested = is_tested & ~is_guide
    groups = None if tested.groups is None else tested.groups[is_tested]
    return answers(known, is_guide), answers(tested, is_tested), groups


def decision_factors(calibration: Calibration) -> Tensor | None:
    """A rare class is called as readily as its weight in training asks, or as the network itself would call it.

    Calibrated probabilities lean towards the common classes, so the most probable class would seldom be a rare one.
    """
    weights, scales = calibration.class_weights, calibration.scales
    if scales is None or calibration.prevalence is not None:
        return None
    weights = torch.ones_like(scales.offsets) if weights is None else weights / weights.min()
    is_rare = (weights > 1) | (_RARE * scales.prevalences < scales.prevalences.max())
    undone = (scales.offsets[scales.prevalences.argmax()] - scales.offsets).exp()
    factors = torch.where(is_rare, weights.maximum(undone), 1.0)
    return factors if factors.max() > 1 else None


def threshold_of(point: OperatingPoint, calibration: Calibration) -> float:
    if not _averages_folds(calibration):
        return point.threshold
    options = calibration.options
    return min(max(point.threshold, 1 - (options.specificity or 1)), options.sensitivity or math.inf)


def with_risk(thresholds: Thresholds, calibration: Calibration) -> Thresholds:
    if (options := calibration.options).risk is None:
        return thresholds
    guide, tested, groups = risk_answers(calibration, thresholds)
    least = risk.risk_threshold(guide, tested, options.risk, options.risk_confidence, groups)
    return replace(thresholds, least_confidence=least)


def find_thresholds(calibration: Calibration, classes: Sequence[str]) -> Thresholds:
    """Of one question. A finding is by default called from its prevalence."""
    options, ood = calibration.options, ood_threshold(calibration)
    point = None if calibration.prevalence is None else (1, calibration.prevalence)
    if (factors := decision_factors(calibration)) is not None and len(classes) == 2:
        point = int(factors.argmax()), 1 / (1 + float(factors.max()))
    if chosen := choose_point(options, calibration.operating, classes):
        point = list(classes).index(str(options.positive)), threshold_of(chosen, calibration)
    return with_risk(Thresholds(bounds_of_sets(calibration, len(classes)), ood, point, factors=factors), calibration)
