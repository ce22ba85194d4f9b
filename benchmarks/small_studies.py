"""Simulated studies, calibrated as real ones are. `python -m benchmarks.guarantees` prints their table."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from capsnets.questions.evidence import Evidence
from capsnets.targets import Classes, Findings, Target
from capsnets.uncertainty.calibrating import Labelled, fit_out_of_fold
from capsnets.uncertainty.calibration import Calibration, Novelty
from capsnets.uncertainty.density import Gaussian
from capsnets.uncertainty.prediction import Prediction, interpret
from capsnets.uncertainty.questions import questions_of

FOLDS = 5
_NEW_PATIENTS = 1000
_OWN_NOISE = 0.4  # This share of a network's noise, as a standard deviation, differs from fold to fold.


class Task(NamedTuple):
    """Each fold's network sees a patient's class through noise, and is too sure of it."""

    prevalences: tuple[float, ...]
    signal: float  # in standard deviations of the noise
    sureness: float = 3.0
    has_findings: bool = False

    @property
    def target(self) -> Target:
        return (Findings if self.has_findings else Classes)(list(map(str, range(len(self.prevalences)))))

    def labels(self, rng: np.random.Generator, count: int) -> torch.Tensor:
        """Returns as many patients of each class as expected, in an order that stratifies the folds."""
        if self.has_findings:
            return torch.from_numpy(rng.random((count, len(self.prevalences))) < self.prevalences).long()
        return torch.from_numpy(np.searchsorted(np.cumsum(self.prevalences), (np.arange(count) + 0.5) / count))

    def evidence(
        self, rng: np.random.Generator, labels: torch.Tensor, networks: int, weights: torch.Tensor
    ) -> Evidence:
        names = len(self.prevalences)
        marks = (labels if self.has_findings else torch.eye(names)[labels]).numpy()

        def noise(*shape: int) -> np.ndarray:
            return (1 - _OWN_NOISE**2) ** 0.5 * rng.normal(size=shape) + _OWN_NOISE * rng.normal(
                size=(networks, *shape)
            )

        prior = np.log(self.prevalences) + (-1.0 if self.has_findings else weights.log().numpy())
        logits = self.sureness * (self.signal * marks + noise(len(labels), names)) + 2 * prior
        parts = logits, np.zeros((1, len(labels))), noise(len(labels)), noise(len(labels)), np.zeros((0, len(labels)))
        return Evidence(*(torch.from_numpy(part).float() for part in parts))


TASKS = {
    "2 classes": Task((0.6, 0.4), 1.2),
    "3 classes, accurate": Task((0.5, 0.3, 0.2), 3.5),
    "5 classes": Task((0.2,) * 5, 1.5),
    "1 in 10, weak": Task((0.9, 0.1), 0.7),
    "1 in 10, no signal": Task((0.9, 0.1), 0.0),
    "3 findings, weak": Task((0.3, 0.15, 0.08), 0.8, has_findings=True),
}


def _covered(target: Target, answers: Prediction, labels: torch.Tensor) -> np.ndarray:
    """Returns [patients, questions]."""
    sets = answers.prediction_set.view(len(labels), len(target.questions), -1)
    return sets.gather(2, labels.view(len(labels), -1, 1))[..., 0].numpy()


def _nll(probabilities: torch.Tensor, labels: torch.Tensor) -> float:
    if labels.ndim > 1:
        return -float(torch.where(labels > 0, probabilities, 1 - probabilities).log().mean())
    return -float(probabilities.gather(1, labels[:, None]).log().mean())


def _one_study(task: Task, patients: int, rng: np.random.Generator) -> dict[str, float]:
    target, labels = task.target, task.labels(rng, patients)
    weights = target.class_weights(labels, 5.0, False)
    study = Labelled(task.evidence(rng, labels, 1, weights), labels, torch.arange(patients))

    def answers(known: Labelled, evidence: Evidence) -> Prediction:
        models: list[Gaussian] = [{}] * len(evidence.logits)  # The evidence has its distances already.
        blank = Calibration(novelty=Novelty(models, models), class_weights=weights)
        return interpret(evidence, target, questions_of(fit_out_of_fold(blank, target, known), target))

    tested = [study.groups % FOLDS == fold for fold in range(FOLDS)]
    folds = [answers(study.take(~rows), study.evidence.take(rows)) for rows in tested]
    labels = torch.cat([labels[rows] for rows in tested])
    covered = np.concatenate(
        [_covered(target, fold, study.labels[rows]) for fold, rows in zip(folds, tested, strict=True)]
    )
    new_labels = task.labels(rng, _NEW_PATIENTS)
    final = answers(study, task.evidence(rng, new_labels, FOLDS, weights))
    prevalences = torch.tensor(task.prevalences).expand(patients, -1)
    is_rarest = (labels[:, -1] > 0 if task.has_findings else labels == labels.max()).numpy()
    return {
        "referred in the study": float(torch.cat([fold.refer for fold in folds]).float().mean()),
        "referred by the final model": float(final.refer.float().mean()),
        "coverage in the study": covered.mean(),
        "coverage of the rarest class": covered[is_rarest, -1].mean() if is_rarest.any() else np.nan,
        "coverage by the final model": _covered(target, final, new_labels).mean(),
        "NLL above the prevalence's": _nll(torch.cat([fold.probabilities for fold in folds]), labels)
        - _nll(prevalences, labels),
    }


def study_trials(task: Task, patients: int, trials: int) -> dict[str, float]:
    """Returns the means over simulated studies that ask for 90% sets."""
    rng = np.random.default_rng(0)
    return dict(pd.DataFrame([_one_study(task, patients, rng) for _ in range(trials)]).mean())
