"""A calibration divided among a target's questions, each of which is then treated as classes are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from capsnets.questions.scaling import Scales
from capsnets.targets import Target
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.thresholds import Thresholds, find_thresholds, unfamiliar_known

FindThresholds = Callable[[Calibration, Sequence[str]], Thresholds]


class Question(NamedTuple):
    name: str  # the finding; empty for classes
    answers: Sequence[str]
    calibration: Calibration
    thresholds: Thresholds
    unit: str = "image"  # what gets an answer
    find: FindThresholds = find_thresholds

    def with_calibration(self, calibration: Calibration) -> "Question":
        return self._replace(calibration=calibration, thresholds=self.find(calibration, self.answers))


def known_with_flags(calibration: Calibration) -> HeldOut:
    """A part of these answers can no longer be matched with the scores for unfamiliar images."""
    known = calibration.known
    return replace(known, ood=unfamiliar_known(calibration)) if known.ood is None and len(known.labels) else known


def _of_one(answers: HeldOut, at: int) -> HeldOut:
    if not len(answers.labels):
        return HeldOut()
    rows = answers.labels[:, at] >= 0
    p = answers.probabilities[rows, at]
    groups, ood = (None if part is None else part[rows] for part in (answers.groups, answers.ood))
    return HeldOut(torch.stack([1 - p, p], 1), answers.labels[rows, at], groups, ood)


def options_of_question(
    options: CalibrationOptions, name: str, answers: Sequence[str], operating: HeldOut
) -> CalibrationOptions:
    """A finding that no held-out sample has, or that all have, cannot be given an operating point."""
    has_point = options.has_point and options.positive in (None, name) and len(operating.labels.unique()) == 2
    return replace(options, positive=answers[1]) if has_point else options.without_point()


def _question(calibration: Calibration, name: str, answers: Sequence[str], at: int) -> Calibration:
    operating, folds = _of_one(calibration.operating, at), calibration.out_of_fold
    single = replace(
        calibration,
        options=options_of_question(calibration.options, name, answers, operating),
        conformal=ConformalScores.of(_of_one(calibration.conformal.answers, at)),
        known=_of_one(known_with_flags(calibration), at),
        operating=operating,
        out_of_fold=folds and _of_one(folds, at),
        scales=None,
    )
    if calibration.scales is None:
        return replace(single, prevalence=0.5)
    temperature, offset, prevalence = (float(part[at]) for part in vars(calibration.scales).values())
    scales = Scales(*map(torch.tensor, ([temperature], [0, offset], [1 - prevalence, prevalence])))
    return replace(single, temperature=temperature, scales=scales, prevalence=prevalence)


def questions_of(
    calibration: Calibration, target: Target, unit: str = "image", find: FindThresholds = find_thresholds
) -> list[Question]:
    questions = []
    for at, (name, answers) in enumerate(target.questions.items()):
        single = _question(calibration, name, answers, at) if name else calibration
        questions.append(Question(name, answers, single, find(single, answers), unit, find))
    return questions
