"""What a calibration promises and what it cannot, in words."""

import math
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.conformal import OperatingPoint, images_needed
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.questions import Question
from capsnets.uncertainty.risk import error_free_images_needed, risk_threshold
from capsnets.uncertainty.thresholds import (
    Thresholds,
    choose_point,
    least_coverages,
    risk_answers,
)

_TOLERATED_STRAY = 0.1
_CLASSES_NAMED = 5
_RISKS_TO_SUGGEST = 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3
_MORE_IMAGES = "Raise data.val_fraction, or use the final checkpoint of a study, which is calibrated on every image."


def describe_units(groups: Tensor | None) -> str:
    return "images" if groups is None or len(groups.unique()) == len(groups) else "patients or groups"


def _of_one_size(groups: Tensor | None) -> str:
    is_unequal = groups is not None and len(groups.unique(return_counts=True)[1].unique()) > 1
    return " of equal size" * is_unequal


def of_sets(calibration: Calibration, classes: Sequence[str], bounds: Tensor) -> Iterator[str]:
    coverage, labels, groups = calibration.options.coverage, calibration.conformal.labels, calibration.conformal.groups
    needed = f"fewer than the {images_needed(coverage)} calibration {describe_units(groups)}{_of_one_size(groups)} that"
    is_always_in = bounds.isinf()
    if is_always_in.all():
        yield f"There are {needed} prediction sets need, so every set holds every class."
        return
    if names := [name for name, always in zip(classes, is_always_in, strict=True) if always]:
        yield f"These classes have {needed} their sets need, and are always in those sets: {', '.join(names)}."
    overall, by_class = least_coverages(calibration, bounds)
    parts = [(overall, "all classes", labels >= 0)]
    if calibration.options.sets != "marginal":
        worst_first = sorted(range(len(classes)), key=by_class.__getitem__)
        parts = [(by_class[k], f"'{classes[k]}'", labels == k) for k in worst_first]
    straying = [
        f"{least:.0%} for {name} (n={int(rows.sum()) if groups is None else len(groups[rows].unique()):,})"
        for least, name, rows in parts
        if least < coverage - _TOLERATED_STRAY
    ]
    if straying:
        others = len(straying) - _CLASSES_NAMED
        listed = ", ".join(straying[:_CLASSES_NAMED]) + (f" and {others} more" if others > 0 else "")
        yield f"With so few calibration {describe_units(groups)}, {coverage:.0%} sets may cover as little as {listed}."


def _of_operating_point(calibration: Calibration, classes: Sequence[str]) -> Iterator[str]:
    return of_point(calibration, choose_point(calibration.options, calibration.operating, classes))


def of_point(calibration: Calibration, point: OperatingPoint | None) -> Iterator[str]:
    options, groups = calibration.options, calibration.operating.groups
    level = options.sensitivity or options.specificity
    if point and level and point.level < level:
        moved = "" if groups is None else " The threshold was therefore moved further, at a cost to the other class."
        worth = math.floor(point.level / (1 - point.level) + 1e-6)
        unequal = f" These count as only {worth}, since some have more images than others." * (worth < point.patients)
        yield (
            f"The operating point rests on {point.patients} {describe_units(groups)}, which alone can promise "
            f"{min(round(100 * point.level), math.ceil(100 * level - 1e-9) - 1)}% and not {100 * level:g}%; "
            f"that needs {images_needed(level)}.{unequal}{moved}"
        )


def unsupported_risk(question: Question, advice: bool = True) -> str | None:
    """Why the risk that was asked for cannot be promised, if it cannot."""
    calibration, thresholds = question.calibration, question.thresholds
    risk, confidence = calibration.options.risk, calibration.options.risk_confidence
    if risk is None or thresholds.least_confidence != math.inf:
        return None
    guide, tested, groups = risk_answers(calibration, thresholds)
    text = (
        f"The {len(tested.is_wrong):,} familiar calibration images, of which {tested.is_wrong.sum():,} are "
        f"misclassified, cannot support an error rate of {100 * risk:g}% with {100 * confidence:g}% confidence: that "
        f"takes at least {error_free_images_needed(risk, confidence):,} accepted {describe_units(groups)} with no "
        "error."
    )
    larger = (other for other in _RISKS_TO_SUGGEST if other > risk)
    supported = next((other for other in larger if risk_threshold(guide, tested, other, confidence, groups) <= 1), None)
    more = "" if calibration.out_of_fold else f" {_MORE_IMAGES}"
    return f"{text}{f' They support uncertainty.risk={supported}.' * bool(supported)}{more}" if advice else text


def _of_question(question: Question) -> Iterator[str]:
    yield from of_sets(question.calibration, question.answers, question.thresholds.set_bounds)
    yield from _of_operating_point(question.calibration, question.answers)


def _of_findings(questions: Sequence[Question], options: CalibrationOptions) -> Iterator[str]:
    """One sentence for each kind, since each finding would have several."""
    needed = images_needed(options.coverage)
    if thin := [
        question.name
        for question in questions
        if question.calibration.conformal.labels.bincount(minlength=2).min() < needed
    ]:
        yield (
            f"These findings have fewer than {needed} calibration cases, so their prediction sets and referrals are "
            f"rough: {', '.join(thin)}."
        )
    asked = [question for question in questions if options.has_point and options.positive in (None, question.name)]
    if lacking := [question.name for question in asked if not question.calibration.options.has_point]:
        yield f"No held-out case gives an operating point to {', '.join(lacking)}. The prevalence is the threshold."
    if moved := [
        question.name for question in asked if any(_of_operating_point(question.calibration, question.answers))
    ]:
        yield f"Few cases lie behind the operating points of {', '.join(moved)}, so their thresholds were widened."


def unsupported_risks(questions: Sequence[Question], advice: bool = True) -> str | None:
    """Of the first question that has one."""
    for question in questions:
        if reason := unsupported_risk(question, advice):
            return f"For {question.name}: {reason}" if question.name else reason
    return None


def of_sets_and_points(questions: Sequence[Question], options: CalibrationOptions) -> list[str]:
    return list(_of_findings(questions, options) if questions[0].name else _of_question(questions[0]))


def cautions(
    questions: Sequence[Question], options: CalibrationOptions, of_answers: Callable[[], list[str]], advice: bool
) -> list[str]:
    """Returns those that `of_answers` gives, and those that hold for any target."""
    first = questions[0]
    if not first.calibration.is_fitted:
        return []
    if options.awaits_folds:
        return ["This fold's sets and referrals are provisional. The study's own report has the calibrated ones."]
    found = of_answers()
    if (known := len(first.calibration.novelty.ood_scores["density"])) < images_needed(options.ood_keep):
        found.append(f"The threshold for unfamiliar images rests on only {known}, so it flags more than was asked.")
    if found and advice and not first.calibration.out_of_fold:
        found[-1] += f" {_MORE_IMAGES}"
    if reason := unsupported_risks(questions, advice):
        found.append(f"Every {first.unit} is referred. {reason}")
    return found


def one(unit: str) -> str:
    return f"{'An' if unit[0] in 'aeiou' else 'A'} {unit}"


def usual_rule(classes: Sequence[str], thresholds: Thresholds, unit: str) -> str:
    if thresholds.factors is None:
        return f"Each {unit} is given its most probable class{' (a threshold of 0.5)' * (len(classes) == 2)}."
    if point := thresholds.operating_point:
        return (
            f"{one(unit)} is called {classes[point[0]]} from a probability of {point[1]:.3g}, since that class is rare."
        )
    pairs = zip(classes, thresholds.factors.tolist(), strict=True)
    factors = ", ".join(f"{name} by {factor:.3g}" for name, factor in pairs if factor > 1)
    return (
        f"Each {unit} is given its most probable class, after multiplying the probability of rare classes: {factors}."
    )


def decision_rule(questions: Sequence[Question]) -> str:
    if questions[0].name:
        return _rule_of_findings(questions)
    _, classes, calibration, thresholds, unit, _ = questions[0]
    options = calibration.options
    point = choose_point(options, calibration.operating, classes)
    if point is None or thresholds.operating_point is None:
        return usual_rule(classes, thresholds, unit)
    behind = describe_units(calibration.operating.groups) if unit == "image" else "patients or groups"
    return (
        f"{one(unit)} is called {options.positive} from a probability of {thresholds.operating_point[1]:.3g}. That "
        f"threshold was chosen for {wanted(options)}, on {point.patients:,} {behind}."
    )


def wanted(options: CalibrationOptions) -> str:
    kind = "sensitivity" if options.sensitivity else "specificity"
    return f"a {kind} of {getattr(options, kind):.1%}"


def _rule_of_findings(questions: Sequence[Question]) -> str:
    chosen = [question for question in questions if question.calibration.options.has_point]
    by_default = (
        "is called when its probability reaches its prevalence, so that it is likelier than in an average case."
    )
    if not chosen:
        return f"Each finding {by_default}"
    level = wanted(chosen[0].calibration.options)
    if len(chosen) == len(questions):
        return f"Each finding is called from a threshold of its own, chosen for {level} on held-out patients."
    names = ", ".join(question.name for question in chosen)
    return f"The threshold of {names} was chosen for {level} on held-out patients. Each other finding {by_default}"


def referral_rule(questions: Sequence[Question]) -> str:
    name, _, calibration, thresholds, unit, _ = questions[0]
    options, least = calibration.options, thresholds.least_confidence
    if not calibration.is_fitted:
        return f"The model has no calibration, so every {unit} is referred."
    start = f"{one(unit)} is referred{' for a finding' * bool(name)} if it is unfamiliar, or if"
    if least is None or options.risk is None:
        doubt = f"holds {'the other answer' if name else 'another class than the predicted one'}"
        if not options.is_earlier:
            doubt += f", or is empty at a confidence below {options.coverage:.0%}"
            doubt += ", or if the predicted answer is not the most probable" * (thresholds.rule is not None)
        return (
            f"{start} its {options.coverage:.0%} prediction set {doubt}. To bound the error rate among the others, set "
            "uncertainty.risk."
        )
    if any(question.thresholds.least_confidence == math.inf for question in questions):
        return f"Every {unit} is referred, since an error rate of {100 * options.risk:g}% cannot be promised."
    basis = " That rests on a study's folds, whose models stand in for this one." if calibration.out_of_fold else ""
    bound = "that finding's own bound" if name else f"{least:.2%}"
    return (
        f"{start} its confidence is below {bound}. With {100 * options.risk_confidence:g}% confidence, at most "
        f"{100 * options.risk:g}% of the others are misclassified, among patients like those of the calibration.{basis}"
    )
