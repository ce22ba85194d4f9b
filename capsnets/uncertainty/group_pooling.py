"""A patient's probabilities, from those of their samples.

The samples' log-probabilities are averaged. Several samples know more than one, so the mean's distance from the prior
is stretched by a power of their number, which is fitted on held-out patients: 0 if they are as good as copies, and 1 if
they are independent. Sets, thresholds and a risk are then calibrated on those patients, as they are on samples.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut
from capsnets.uncertainty.questions import Question, known_with_flags

_POWERS = torch.linspace(0, 1, 21)
_POWER_DEVIATION = 0.5  # of its prior, which holds it back where no held-out patient is misclassified


def group_means(values: Tensor, places: Tensor) -> Tensor:
    totals = values.new_zeros(int(places.max()) + 1, *values.shape[1:]).index_add_(0, places, values)
    return totals / places.bincount().view(-1, *[1] * (values.ndim - 1))


class GroupPooling(NamedTuple):
    log_prior: Tensor
    power: float = 0.0

    def __call__(self, probabilities: Tensor, places: Tensor) -> Tensor:
        """`places` numbers each sample's group, from 0."""
        evidence = group_means(probabilities.double().clamp_min(1e-12).log(), places) - self.log_prior
        return (self.log_prior + evidence * places.bincount()[:, None] ** self.power).softmax(1).float()

    def of_held_out(self, answers: HeldOut) -> HeldOut:
        """The groups that have one label, in the order of their numbers."""
        if answers.groups is None or not len(answers.labels):
            return answers
        groups, places = answers.groups.unique(return_inverse=True)
        labels = group_means(answers.labels.double(), places)
        kept = group_means((answers.labels - labels[places]).abs(), places) < 1e-9
        ood = None if answers.ood is None else (group_means(answers.ood.double(), places) >= 0.5)[kept]
        return HeldOut(self(answers.probabilities, places)[kept], labels[kept].round().long(), groups[kept], ood)


def _fit_pooling(calibration: Calibration, classes: int) -> GroupPooling:
    """On the validation patients, or on a study's folds. The calibration patients are left for the sets."""
    answers = calibration.out_of_fold
    if answers is None:
        known, rows = calibration.known, slice(len(calibration.known.labels) - len(calibration.conformal.labels))
        answers = HeldOut(
            known.probabilities[rows], known.labels[rows], None if known.groups is None else known.groups[rows]
        )
    counts = answers.labels.bincount(minlength=classes) + 1.0
    poolings = [GroupPooling((counts / counts.sum()).log(), power) for power in _POWERS.tolist()]

    def cost(pooling: GroupPooling) -> float:
        nll = -(1 - ConformalScores.of(pooling.of_held_out(answers)).scores).clamp_min(1e-7).log().sum()
        return float(nll) + (pooling.power / _POWER_DEVIATION) ** 2 / 2

    return min(poolings, key=cost)


def for_groups(question: Question) -> tuple[GroupPooling, Question]:
    calibration, folds = question.calibration, question.calibration.out_of_fold
    pooling = _fit_pooling(calibration, len(question.answers))
    conformal = calibration.conformal
    if conformal.groups is not None and conformal.probabilities is not None:
        conformal = ConformalScores.of(pooling.of_held_out(conformal.answers))
    known, operating = map(pooling.of_held_out, (known_with_flags(calibration), calibration.operating))
    if not len(known.labels) or len(operating.labels.unique()) < len(calibration.operating.labels.unique()):
        return pooling, question._replace(unit="patient")  # too few have one label, so the samples stand in
    parts = {"conformal": conformal, "known": known, "operating": operating}
    grouped = replace(calibration, **parts, out_of_fold=folds and pooling.of_held_out(folds))  # type: ignore[arg-type]
    return pooling, question.with_calibration(grouped)._replace(unit="patient")
