"""What a calibration's options come to: the bounds of the sets, and the thresholds for deciding and referring."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.uncertainty import risk
from capsnets.uncertainty.calibration import Calibration, HeldOut, require_operating_point
from capsnets.uncertainty.conformal import conformal_quantile, least_coverage, set_bounds


class Thresholds(NamedTuple):
    set_bounds: Tensor
    ood: float
    operating_point: tuple[int, float] | None  # the positive class, and the least probability that predicts it
    least_confidence: float | None = None  # of an image that is not referred, under a risk

    def decide(self, probabilities: Tensor) -> Tensor:
        """The most probable class; at an operating point, the positive one if it is probable enough, else another."""
        if self.operating_point is None:
            return probabilities.argmax(1)
        label, threshold = self.operating_point
        is_positive = torch.arange(probabilities.shape[1]) == label
        return torch.where(is_positive, torch.where(probabilities >= threshold, 2.0, -1.0), probabilities).argmax(1)


def _finite_quantile(scores: Tensor, coverage: float) -> float:
    """With too few scores for the guarantee, their largest: an infinite threshold would decide nothing."""
    if not len(scores):
        raise ValueError("The validation images lack a class that the operating point needs. Add such images.")
    return min(conformal_quantile(scores, coverage), float(scores.max()))


def _require_answers(answers: HeldOut) -> None:
    if not len(answers.labels):
        raise ValueError("This checkpoint keeps no validation probabilities to choose from. Run task=calibrate.")


def _operating_point(calibration: Calibration, classes: Sequence[str]) -> tuple[int, float] | None:
    options, answers = calibration.options, calibration.operating
    require_operating_point(options, classes)
    if options.positive is None:
        return None
    _require_answers(answers)
    label = list(classes).index(options.positive)
    scores = answers.probabilities[:, label]
    if options.specificity is not None:
        highest_negative = torch.tensor(_finite_quantile(scores[answers.labels != label], options.specificity))
        return label, float(highest_negative.nextafter(torch.tensor(2.0)))
    return label, -_finite_quantile(-scores[answers.labels == label], options.sensitivity or 0)


def bounds_of_sets(calibration: Calibration, classes: int, kind: str | None = None) -> Tensor:
    conformal, options = calibration.conformal, calibration.options
    return set_bounds(conformal.scores, conformal.labels, classes, options.coverage, kind or options.sets)


def least_coverages(calibration: Calibration, classes: int) -> tuple[float, list[float]]:
    """How far the sets' coverage may fall by the luck of the calibration images: over all, and in each class."""
    kind, coverage = calibration.options.sets, calibration.options.coverage
    counts = calibration.conformal.labels.bincount(minlength=classes).tolist()
    by_class = [
        1.0 if is_always_in else 0.0 if kind == "marginal" else least_coverage(count, coverage)
        for count, is_always_in in zip(counts, bounds_of_sets(calibration, classes).isinf().tolist(), strict=True)
    ]
    overall = 0.0 if kind == "per_class" else least_coverage(sum(counts), coverage)
    return max(overall, min(by_class)), by_class


def risk_answers(calibration: Calibration, thresholds: Thresholds) -> tuple[risk.Answers, risk.Answers]:
    """Those that guide the search for a risk's threshold, and those that test it and have chosen nothing else."""
    _require_answers(known := calibration.known)

    def answers(own: HeldOut, is_used: Tensor) -> risk.Answers:
        predicted = thresholds.decide(own.probabilities)
        confidence = own.probabilities.gather(1, predicted[:, None])[:, 0]
        return risk.Answers(confidence[is_used].numpy(), (predicted != own.labels)[is_used].numpy())

    is_familiar = calibration.novelty.ood_scores[calibration.options.ood_score] <= thresholds.ood
    if (folds := calibration.out_of_fold) and folds.ood is not None:
        return answers(known, is_familiar), answers(folds, ~folds.ood)
    is_validation = torch.arange(len(known.labels)) < len(known.labels) - len(calibration.conformal.labels)
    return answers(known, is_familiar & is_validation), answers(known, is_familiar & ~is_validation)


def find_thresholds(calibration: Calibration, classes: Sequence[str]) -> Thresholds:
    options = calibration.options
    known = calibration.novelty.ood_scores.get(options.ood_score)
    ood = torch.inf if known is None else _finite_quantile(known, options.ood_keep)
    thresholds = Thresholds(bounds_of_sets(calibration, len(classes)), ood, _operating_point(calibration, classes))
    if options.risk is None:
        return thresholds
    least = risk.risk_threshold(*risk_answers(calibration, thresholds), options.risk, options.risk_confidence)
    return thresholds._replace(least_confidence=least)
