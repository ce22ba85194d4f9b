"""The answer for grades: one grade, and a conformal range of neighbouring grades."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from capsnets.questions.answers import WIDE_RANGE, Rule, decide
from capsnets.questions.order import (
    CLEAR_ORDER,
    Line,
    filled_between,
    line_for,
    or_worse,
    order_evidence,
    range_scores,
    rounded_grades,
)
from capsnets.targets.classes import Classes
from capsnets.uncertainty import cautions
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut, require_operating_point
from capsnets.uncertainty.conformal import OperatingPoint
from capsnets.uncertainty.judge import Judge
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.questions import Question
from capsnets.uncertainty.thresholds import (
    Thresholds,
    bounds_of_sets,
    choose_point,
    confidence_in,
    decision_factors,
    least_coverages,
    ood_threshold,
    threshold_of,
    with_risk,
)

_WIDEST_ACCEPTED = 2  # grades


def _on_all_held_out(calibration: Calibration) -> Calibration:
    """Each grade needs patients of its own, so the validation patients count too, as for an operating point."""
    known = calibration.known
    return replace(calibration, conformal=ConformalScores.of(known)) if len(known.labels) else calibration


def _bounds(calibration: Calibration, grades: int, kind: str | None = None) -> Tensor:
    """The bounds of classes serve, with one minus a grade's score in the place of its probability.

    A grade with too few patients for a bound would stretch every range to itself. Under `both` it gets the bound of
    all grades together, or its own largest score if that is more.
    """
    held = calibration.known
    if not len(held.labels):
        return bounds_of_sets(calibration, grades, kind)
    conformity = 1 - range_scores(held.probabilities, calibration.options.coverage)
    conformal = ConformalScores.of(replace(held, probabilities=conformity))
    calibration = replace(calibration, conformal=conformal)
    if (kind := kind or calibration.options.sets) != "both":
        return bounds_of_sets(calibration, grades, kind)
    marginal, by_grade = (bounds_of_sets(calibration, grades, kind) for kind in ("marginal", "per_class"))
    return by_grade.where(by_grade.isfinite(), marginal.scatter_reduce(0, conformal.labels, conformal.scores, "amax"))


@dataclass(frozen=True)
class RangeThresholds(Thresholds):
    line: Line | None = None  # if the expected grade decides

    @property
    def rule(self) -> Rule:
        return self.decide

    def decide(self, probabilities: Tensor) -> Tensor:
        grades = decide(probabilities, self.factors) if self.line is None else rounded_grades(probabilities, self.line)
        if self.operating_point is None:
            return grades
        cut, threshold = self.operating_point
        return torch.where(
            or_worse(probabilities)[:, cut] >= threshold, grades.clamp_min(cut), grades.clamp_max(cut - 1)
        )

    def sets(self, probabilities: Tensor, flattened: Tensor, predicted: Tensor, options: CalibrationOptions) -> Tensor:
        # The scores take the same way round as in `_bounds`, so that they are rounded alike.
        scores = (1 - (1 - range_scores(p, options.coverage)) for p in (probabilities, flattened))
        is_predicted = torch.arange(probabilities.shape[1]) == predicted[:, None]
        return filled_between((torch.minimum(*scores) <= self.set_bounds) | is_predicted)

    def for_sets(self, calibration: Calibration, kind: str) -> Self:
        return replace(self, set_bounds=_bounds(calibration, len(self.set_bounds), kind))

    def reasons(self, members: Tensor) -> np.ndarray:
        return np.full(len(members), WIDE_RANGE, object)

    def judge(
        self, probabilities: Tensor, options: CalibrationOptions, flattened: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grades = self.decide(probabilities)
        members = self.sets(probabilities, flattened, grades, options)
        if self.least_confidence is not None:
            return grades, members, confidence_in(grades, probabilities, flattened) < self.least_confidence
        return grades, members, members.sum(1) > _WIDEST_ACCEPTED


def _line(known: HeldOut) -> Line | None:
    shows_order = len(known.labels) and order_evidence(known.probabilities, known.labels) > CLEAR_ORDER
    return line_for(known.probabilities) if shows_order else None


def _point_at_cut(calibration: Calibration, grades: Sequence[str]) -> OperatingPoint | None:
    options, held = calibration.options, calibration.operating
    require_operating_point(options, Classes(grades))
    if options.positive is None:
        return None
    cut = list(grades).index(options.positive)
    if len(held.labels):
        p = or_worse(held.probabilities)[:, cut]
        held = HeldOut(torch.stack([1 - p, p], 1), (held.labels >= cut).long(), held.groups)
    return choose_point(options, held, [grades[0], options.positive])


class RangeJudge(Judge):
    @staticmethod
    def find_thresholds(calibration: Calibration, answers: Sequence[str]) -> Thresholds:
        line, point = _line(calibration.known), None
        if chosen := _point_at_cut(calibration, answers):
            point = list(answers).index(str(calibration.options.positive)), threshold_of(chosen, calibration)
        factors = None if line else decision_factors(calibration)
        bounds, ood = _bounds(calibration, len(answers)), ood_threshold(calibration)
        return with_risk(RangeThresholds(bounds, ood, point, factors=factors, line=line), calibration)

    def coverage_facts(self) -> dict[str, float]:
        overall, by_grade = least_coverages(_on_all_held_out(self.calibration), self.questions[0].thresholds.set_bounds)
        return {"conformal/least_coverage": overall, "conformal/least_class_coverage": min(by_grade)}

    @property
    def basis(self) -> str:
        if self.calibration.out_of_fold:
            return super().basis
        return f"{len(self.calibration.known.labels):,} validation and calibration images"

    def own_cautions(self) -> list[str]:
        (question,) = self.questions
        of_sets = cautions.of_sets(_on_all_held_out(self.calibration), question.answers, question.thresholds.set_bounds)
        return [*of_sets, *cautions.of_point(self.calibration, _point_at_cut(self.calibration, question.answers))]

    def describe_decisions(self, questions: Sequence[Question]) -> str:
        ((_, grades, calibration, thresholds, unit, _),) = questions
        assert isinstance(thresholds, RangeThresholds)
        if thresholds.line is None:
            rule = cautions.usual_rule(grades, replace(thresholds, operating_point=None), unit)
        else:
            rule = (
                f"Each {unit} is given its expected grade, rounded after stretching by {thresholds.line[1]:.2f} about "
                "the mean grade."
            )
        if (point := _point_at_cut(calibration, grades)) is None or thresholds.operating_point is None:
            return rule
        cut, threshold = thresholds.operating_point
        return (
            f"{rule} It is called {self.target.positive_name(grades[cut])} exactly when that has a probability of "
            f"{threshold:.3g} or more. That threshold was chosen for {cautions.wanted(calibration.options)}, on "
            f"{point.patients:,} {cautions.describe_units(calibration.operating.groups)}."
        )

    @property
    def referral_rule(self) -> str:
        options = self.calibration.options
        if options.risk is not None or not self.calibration.is_fitted:
            return super().referral_rule
        return (
            f"{cautions.one(self.unit)} is referred if it is unfamiliar, or if its {options.coverage:.0%} range has "
            "more than two grades."
        )
