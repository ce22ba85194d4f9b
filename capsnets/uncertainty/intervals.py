"""The answer for a number: a value, and a conformal interval whose width is proportional to the value's spread."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.questions.answers import Questions
from capsnets.questions.estimates import BASELINE, DEVIATION, HIGH, LOW, SPREAD
from capsnets.questions.number_scaling import Known, pooled, scaled
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut
from capsnets.uncertainty.cautions import describe_units, one
from capsnets.uncertainty.columns import UNCALIBRATED, UNFAMILIAR, doubt_columns
from capsnets.uncertainty.conformal import effective_count, images_needed, least_coverage, tight_quantile
from capsnets.uncertainty.flattening import Ramp, fit_ramp
from capsnets.uncertainty.group_pooling import group_means
from capsnets.uncertainty.judge import Judge
from capsnets.uncertainty.measures import Uncertainty
from capsnets.uncertainty.prediction import Prediction
from capsnets.uncertainty.questions import Question
from capsnets.uncertainty.thresholds import Thresholds, ood_threshold

_TOLERATED_STRAY = 0.1
_THIRD = 0.43  # standard deviations from the mean


def _reach(conformal: ConformalScores, coverage: float) -> float:
    """Returns half an interval's width, in spreads. With too few patients, it rests on the distribution's shape."""
    reach = tight_quantile(conformal.scores, coverage, conformal.groups)
    if reach < math.inf:
        return reach
    return max([math.log((1 + coverage) / (1 - coverage)), *conformal.scores.tolist()])


def _widened(spread: Tensor, familiarity: Tensor, known: Known) -> Tensor:
    """Of an image that is wholly unfamiliar, nothing is known but the labels' own spread."""
    if math.isnan(known.deviation):
        return spread
    blind = spread.clamp_min(known.deviation / DEVIATION)
    return (spread.square() + (1 - familiarity) * (blind.square() - spread.square())).sqrt()


def _interval(value: Tensor, spread: Tensor, reach: float, known: Known) -> Tensor:
    return torch.stack([(value - reach * spread).clamp_min(known.least), value + reach * spread], 1)


class IntervalJudge(Judge):
    outputs = "prediction", LOW, HIGH, SPREAD, "ood", "ood_score", "refer", "epistemic"

    @staticmethod
    def find_thresholds(calibration: Calibration, answers: Sequence[str]) -> Thresholds:
        reach = _reach(calibration.conformal, calibration.options.coverage)
        return Thresholds(torch.tensor([reach]), ood_threshold(calibration), None)

    @staticmethod
    def conformal(answers: HeldOut) -> ConformalScores:
        value, spread = answers.probabilities.unbind(1)
        return ConformalScores(
            (answers.labels.float() - value).abs() / spread, answers.labels, answers.groups, answers.probabilities
        )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # These are plain numbers, which the ONNX export takes for constants.
        self.known, self.reach = Known.of(self.calibration.scales), float(self.questions[0].thresholds.set_bounds)

    def answer(self, logits: Tensor, question: Question, familiarity: Tensor, signature: Tensor) -> Prediction:
        known, draws = self.known, scaled(logits, self.calibration.scales)
        value, within, between = pooled(draws)
        value, spread = value.clamp_min(known.least), (within + between).sqrt() / DEVIATION
        widened = _widened(spread, familiarity, known)

        def measures(spread: Tensor, epistemic: Tensor) -> Uncertainty:
            entropy = spread.log() + 2
            return Uncertainty(torch.stack([value, spread], 1), entropy, entropy, within.sqrt(), epistemic, between)

        paper = measures(spread, between.sqrt())
        added = DEVIATION**2 * (widened.square() - spread.square()).clamp_min(0) * (familiarity < 1)
        uncertainty = measures(widened, (between + added).sqrt())
        scores = {"entropy": uncertainty.entropy, "mutual_information": uncertainty.epistemic, "variance": between}
        unsure = torch.full_like(value, float(not self.calibration.is_fitted)) > 0
        standard = (value - known.mean) / known.deviation
        return Prediction(
            classes=value,
            samples=torch.stack([draws[..., 0], draws[..., 1].exp()], -1),
            uncertainty=uncertainty,
            ood_scores=scores,
            ood=unsure,
            prediction_set=_interval(value, widened, self.reach, known),
            unsure=unsure,
            familiarity=familiarity,
            paper=paper,
            signature=signature,
            probabilities=paper.probabilities,
            confidence=familiarity,
            strata=(standard > -_THIRD).long() + (standard > _THIRD).long(),
        )

    def fit_ramp(self, prediction: Prediction) -> Ramp:
        return fit_ramp(prediction.ood_scores["density"], [])

    def _decisions(self, value: Tensor, spread: Tensor, ends: Tensor, ood: Tensor) -> dict[str, Any]:
        otherwise = None if self.calibration.is_fitted else UNCALIBRATED
        reasons = pd.Series([UNFAMILIAR if is_ood else otherwise for is_ood in ood.tolist()], dtype=object)
        columns = {"prediction": value, LOW: ends[:, 0], HIGH: ends[:, 1], SPREAD: spread, "ood": ood}
        baseline = np.full(len(value), self.known.mean, np.float32)
        arrays = {title: column.numpy() for title, column in columns.items()}
        return arrays | {"refer": reasons.notna(), "reason": reasons, BASELINE: baseline}

    def tabulate(self, logits: Tensor, prediction: Prediction) -> pd.DataFrame:
        value, spread = prediction.probabilities.unbind(1)
        decided = self._decisions(value, spread, prediction.prediction_set, prediction.ood)
        return pd.DataFrame(decided | doubt_columns(prediction, self.calibration, {}))

    def _reach_of_groups(self) -> float:
        """It is calibrated on the held-out patients who have one label. If there are none, their samples stand in."""
        held = self.calibration.conformal.answers
        if held.groups is None:
            return self.reach
        groups, places = held.groups.unique(return_inverse=True)
        labels = held.labels.new_zeros(len(groups)).scatter(0, places, held.labels)
        kept = group_means((held.labels != labels[places]).float(), places) == 0
        if not kept.any():
            return self.reach
        patients = HeldOut(group_means(held.probabilities, places)[kept], labels[kept], groups[kept])
        return _reach(self.conformal(patients), self.calibration.options.coverage)

    def decide_groups(self, samples: Questions, places: Tensor, familiarity: Tensor, ood: Tensor) -> pd.DataFrame:
        (estimates,) = samples.values()
        value, spread = group_means(torch.from_numpy(estimates.probabilities), places).unbind(1)
        ends = _interval(value, _widened(spread, familiarity, self.known), self._reach_of_groups(), self.known)
        epistemic = estimates.table["epistemic"].groupby(places.numpy()).mean()
        return pd.DataFrame(self._decisions(value, spread, ends, ood)).assign(epistemic=epistemic)

    def coverage_facts(self) -> dict[str, float]:
        conformal, coverage = self.calibration.conformal, self.calibration.options.coverage
        return {"conformal/least_coverage": least_coverage(len(conformal.scores), coverage, conformal.groups, False)}

    def own_cautions(self) -> list[str]:
        conformal, coverage = self.calibration.conformal, self.calibration.options.coverage
        units, needed = describe_units(conformal.groups), images_needed(coverage)
        if effective_count(len(conformal.scores), conformal.groups) < needed:
            return [
                f"There are fewer than the {needed} calibration {units} that intervals need, so they promise nothing."
            ]
        if (least := self.coverage_facts()["conformal/least_coverage"]) < coverage - _TOLERATED_STRAY:
            return [f"With so few calibration {units}, {coverage:.0%} intervals may cover as little as {least:.0%}."]
        return []

    @property
    def decision_rule(self) -> str:
        coverage = self.calibration.options.coverage
        return (
            f"Each {self.unit} gets an estimate, with an interval that holds the true value {coverage:.0%} of the time."
        )

    @property
    def group_decision_rule(self) -> str:
        return (
            "Each patient gets the mean of their samples' estimates, with an interval that is calibrated on patients."
        )

    @property
    def referral_rule(self) -> str:
        if not self.calibration.is_fitted:
            return super().referral_rule
        return (
            f"{one(self.unit)} is referred if it is unfamiliar. The interval says how unsure the model is of any other."
        )
