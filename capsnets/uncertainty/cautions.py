"""What a calibration promises and what it cannot, in words."""

import math
from collections.abc import Iterator, Sequence

from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.conformal import images_needed
from capsnets.uncertainty.risk import error_free_images_needed, risk_threshold
from capsnets.uncertainty.thresholds import bounds_of_sets, find_thresholds, least_coverages, risk_answers

_TOLERATED_STRAY = 0.1
_CLASSES_NAMED = 5
_RISKS_TO_SUGGEST = 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3
_MORE_IMAGES = "Raise data.val_fraction, or use the final checkpoint of task=study, calibrated on every image."


def _of_sets(calibration: Calibration, classes: Sequence[str]) -> Iterator[str]:
    options = calibration.options
    coverage = options.coverage
    needed = f"fewer than the {images_needed(coverage)} calibration images that"
    is_always_in = bounds_of_sets(calibration, len(classes)).isinf()
    if is_always_in.all():
        yield f"There are {needed} prediction sets need, so every set holds every class."
        return
    if names := [name for name, always in zip(classes, is_always_in, strict=True) if always]:
        yield f"These classes have {needed} per-class sets need, and are always in those sets: {', '.join(names)}."
    overall, by_class = least_coverages(calibration, len(classes))
    counts = calibration.conformal.labels.bincount(minlength=len(classes)).tolist()
    parts = [(overall, "all classes", sum(counts))]
    if options.sets != "marginal":
        parts = sorted(zip(by_class, classes, counts, strict=True))
    straying = [
        f"{least:.0%} for {name} ({count:,})" for least, name, count in parts if least < coverage - _TOLERATED_STRAY
    ]
    if straying:
        others = len(straying) - _CLASSES_NAMED
        listed = ", ".join(straying[:_CLASSES_NAMED]) + (f" and {others} more" if others > 0 else "")
        yield f"With so few calibration images, {coverage:.0%} sets may cover as little as {listed}. {_MORE_IMAGES}"


def _of_operating_point(calibration: Calibration, classes: Sequence[str]) -> Iterator[str]:
    options = calibration.options
    if options.positive is None:
        return
    is_positive = calibration.operating.labels == list(classes).index(options.positive)
    count = int((is_positive if options.sensitivity else ~is_positive).sum())
    wanted = options.sensitivity or options.specificity or 0
    if count < images_needed(wanted):
        yield (
            f"The operating point rests on {count} validation images, which can promise {count / (count + 1):.0%} "
            f"and not {wanted:.0%}. That needs {images_needed(wanted)}: raise data.val_fraction, or add images."
        )


def unsupported_risk(calibration: Calibration, classes: Sequence[str]) -> str | None:
    """Why the risk that was asked for cannot be promised, if it cannot."""
    options = calibration.options
    risk = options.risk
    if risk is None or find_thresholds(calibration, classes).least_confidence != math.inf:
        return None
    confidence = options.risk_confidence
    guide, held_out = risk_answers(calibration, find_thresholds(calibration, classes))
    larger = (other for other in _RISKS_TO_SUGGEST if other > risk)
    supported = next((other for other in larger if risk_threshold(guide, held_out, other, confidence) <= 1), None)
    return (
        f"The {len(held_out.is_wrong):,} familiar calibration images, of which {held_out.is_wrong.sum():,} are "
        f"misclassified, cannot support an error rate of {100 * risk:g}% with {100 * confidence:g}% confidence: that "
        f"takes at least {error_free_images_needed(risk, confidence):,} accepted images with no error. "
        + (f"They support uncertainty.risk={supported}. " if supported else "")
        + _MORE_IMAGES
    )


def cautions(calibration: Calibration, classes: Sequence[str]) -> list[str]:
    found = [*_of_sets(calibration, classes), *_of_operating_point(calibration, classes)]
    if (known := len(calibration.novelty.ood_scores["density"])) < images_needed(calibration.options.ood_keep):
        found.append(f"The OOD threshold rests on only {known} images, so it will flag more known ones than asked.")
    if reason := unsupported_risk(calibration, classes):
        found.append(f"Every image is referred. {reason}")
    return found


def referral_rule(calibration: Calibration, classes: Sequence[str]) -> str:
    options = calibration.options
    if not calibration.is_fitted:
        return "The model has no calibration, so every image is referred."
    least = find_thresholds(calibration, classes).least_confidence
    if least is None or options.risk is None:
        return (
            f"An image is referred if it is unfamiliar, or if its {options.coverage:.0%} prediction set is not a "
            "single class. To bound the error rate among the others, set uncertainty.risk."
        )
    if least == math.inf:
        return f"Every image is referred, since an error rate of {100 * options.risk:g}% cannot be promised."
    basis = " That rests on a study's folds, whose models stand in for this one." if calibration.out_of_fold else ""
    return (
        f"An image is referred if it is unfamiliar, or if its confidence is below {least:.2%}. With "
        f"{100 * options.risk_confidence:g}% confidence, at most {100 * options.risk:g}% of the others are "
        f"misclassified, among images like those of the calibration.{basis}"
    )
