"""What a calibration promises and what it cannot, in words."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.conformal import images_needed
from capsnets.uncertainty.risk import error_free_images_needed, risk_threshold
from capsnets.uncertainty.thresholds import bounds_of_sets, choose_point, find_thresholds, least_coverages, risk_answers

_TOLERATED_STRAY = 0.1
_CLASSES_NAMED = 5
_RISKS_TO_SUGGEST = 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3
_MORE_IMAGES = "Raise data.val_fraction, or use the final checkpoint of a study, which is calibrated on every image."


def _units(groups: Tensor | None) -> str:
    return "images" if groups is None or len(groups.unique()) == len(groups) else "patients or groups"


def _of_sets(calibration: Calibration, classes: Sequence[str]) -> Iterator[str]:
    coverage, labels, groups = calibration.options.coverage, calibration.conformal.labels, calibration.conformal.groups
    needed = f"fewer than the {images_needed(coverage)} calibration {_units(groups)} that"
    is_always_in = bounds_of_sets(calibration, len(classes)).isinf()
    if is_always_in.all():
        yield f"There are {needed} prediction sets need, so every set holds every class."
        return
    if names := [name for name, always in zip(classes, is_always_in, strict=True) if always]:
        yield f"These classes have {needed} their sets need, and are always in those sets: {', '.join(names)}."
    overall, by_class = least_coverages(calibration, len(classes))
    parts = [(overall, "all classes", labels >= 0)]
    if calibration.options.sets != "marginal":
        parts = [(by_class[k], classes[k], labels == k) for k in sorted(range(len(classes)), key=by_class.__getitem__)]
    straying = [
        f"{least:.0%} for {name} ({int(rows.sum()) if groups is None else len(groups[rows].unique()):,})"
        for least, name, rows in parts
        if least < coverage - _TOLERATED_STRAY
    ]
    if straying:
        others = len(straying) - _CLASSES_NAMED
        listed = ", ".join(straying[:_CLASSES_NAMED]) + (f" and {others} more" if others > 0 else "")
        yield f"With so few calibration {_units(groups)}, {coverage:.0%} sets may cover as little as {listed}."


def _of_operating_point(calibration: Calibration, classes: Sequence[str]) -> Iterator[str]:
    options, groups = calibration.options, calibration.operating.groups
    point, wanted = choose_point(options, calibration.operating, classes), options.sensitivity or options.specificity
    if point and wanted and point.level < wanted:
        moved = "" if groups is None else " The threshold was therefore moved further, at a cost to the other class."
        yield (
            f"The operating point rests on {point.patients} {_units(groups)}, which alone can promise "
            f"{point.level:.0%} and not {wanted:.0%}; that needs {images_needed(wanted)}.{moved}"
        )


def unsupported_risk(calibration: Calibration, classes: Sequence[str], advice: bool = True) -> str | None:
    """Why the risk that was asked for cannot be promised, if it cannot."""
    risk, confidence = calibration.options.risk, calibration.options.risk_confidence
    if risk is None or (thresholds := find_thresholds(calibration, classes)).least_confidence != math.inf:
        return None
    guide, tested, groups = risk_answers(calibration, thresholds)
    text = (
        f"The {len(tested.is_wrong):,} familiar calibration images, of which {tested.is_wrong.sum():,} are "
        f"misclassified, cannot support an error rate of {100 * risk:g}% with {100 * confidence:g}% confidence: that "
        f"takes at least {error_free_images_needed(risk, confidence):,} accepted {_units(groups)} with no error."
    )
    larger = (other for other in _RISKS_TO_SUGGEST if other > risk)
    supported = next((other for other in larger if risk_threshold(guide, tested, other, confidence, groups) <= 1), None)
    return (
        f"{text}{f' They support uncertainty.risk={supported}.' * bool(supported)} {_MORE_IMAGES}" if advice else text
    )


def cautions(calibration: Calibration, classes: Sequence[str], advice: bool = True) -> list[str]:
    """Without `advice`, they suit a paper's methods."""
    if not calibration.is_fitted:
        return []
    found = [*_of_sets(calibration, classes), *_of_operating_point(calibration, classes)]
    if (known := len(calibration.novelty.ood_scores["density"])) < images_needed(calibration.options.ood_keep):
        found.append(f"The threshold for unfamiliar images rests on only {known}, so it flags more than was asked.")
    if found and advice and not calibration.out_of_fold:
        found[-1] += f" {_MORE_IMAGES}"
    if reason := unsupported_risk(calibration, classes, advice):
        found.append(f"Every image is referred. {reason}")
    return found


def decision_rule(calibration: Calibration, classes: Sequence[str]) -> str:
    options = calibration.options
    if (point := choose_point(options, calibration.operating, classes)) is None:
        return f"Each image is given its most probable class{' (a threshold of 0.5)' * (len(classes) == 2)}."
    kind = "sensitivity" if options.sensitivity else "specificity"
    return (
        f"An image is called {options.positive} from a probability of {point.threshold:.3g}. That threshold was chosen "
        f"for a {kind} of {getattr(options, kind):.1%}, on {point.patients:,} {_units(calibration.operating.groups)}."
    )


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
        f"misclassified, among patients like those of the calibration.{basis}"
    )
