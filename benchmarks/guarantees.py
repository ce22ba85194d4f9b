"""Whether risks, prediction sets and operating points keep their promises: python -m benchmarks.guarantees"""

import argparse
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import special

from benchmarks.small_studies import TASKS, study_trials
from capsnets.uncertainty.conformal import conformal_quantile, least_coverage, operating_point
from capsnets.uncertainty.risk import Answers, risk_threshold

RISK, CONFIDENCE, COVERAGE, SENSITIVITY = 0.05, 0.9, 0.9, 0.95
_POPULATION = 50_000  # patients
_NEGATIVE_PATIENTS = 40


class Cohort(NamedTuple):
    patients: int
    slices: int = 20
    shared: float = 0.8  # the correlation of a patient's slices
    spread: float = 0  # of the logarithm of a patient's number of slices. Patients with more are also harder
    hidden: float = 0  # the share of patients who look like the other class

    def margins(self, rng: np.random.Generator, patients: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each slice's logit for its true class, which is wrong below zero, and its patient."""
        count = patients or self.patients
        own, chance = rng.normal(size=(2, count))
        groups = np.arange(count).repeat(
            np.ceil(self.slices * np.exp(self.spread * (0.8 * chance - 0.6 * own))).astype(int)
        )
        noise = math.sqrt(self.shared) * own[groups] + math.sqrt(1 - self.shared) * rng.normal(size=len(groups))
        return 3 * (np.where(rng.random(count) < self.hidden, -1.5, 1.5)[groups] + noise), groups

    def population(self) -> np.ndarray:
        return np.sort(self.margins(np.random.default_rng(1), _POPULATION)[0])


def _answers(margins: np.ndarray) -> Answers:
    return Answers(special.expit(np.abs(margins)), margins < 0)


def _above(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    return 1 - np.searchsorted(ordered, values) / len(ordered)


def risk_trials(cohort: Cohort, trials: int, by_patient: bool = True) -> dict[str, float]:
    rng = np.random.default_rng(0)
    thresholds = []
    for _ in range(trials):
        guide, (margins, groups) = cohort.margins(rng)[0], cohort.margins(rng)
        own = groups if by_patient else None
        thresholds.append(risk_threshold(_answers(guide), _answers(margins), RISK, CONFIDENCE, own))
    least, population = special.logit(np.minimum(thresholds, 1)).clip(min=0), cohort.population()
    wrong = 1 - _above(population, -least)
    accepted = wrong + _above(population, least)
    return {"risk exceeded": float(np.mean(wrong > RISK * accepted)), "images accepted": float(accepted.mean())}


def coverage_trials(cohort: Cohort, trials: int, by_patient: bool = True) -> dict[str, float]:
    rng = np.random.default_rng(0)
    bounds, least = [], []
    for _ in range(trials):
        margins, groups = cohort.margins(rng)
        own = groups if by_patient else None
        bounds.append(conformal_quantile(torch.from_numpy(-margins), COVERAGE, own))
        least.append(least_coverage(len(margins), COVERAGE, own))
    covered = _above(cohort.population(), -np.array(bounds))
    return {"coverage": float(covered.mean()), "below least_coverage": float(np.mean(covered < least))}


def sensitivity_trials(cohort: Cohort, trials: int, by_patient: bool = True) -> dict[str, float]:
    """The cohort is the positive patients."""
    rng = np.random.default_rng(0)
    negatives = cohort._replace(patients=_NEGATIVE_PATIENTS, hidden=0)
    thresholds = []
    for _ in range(trials):
        (ill, ill_groups), (well, well_groups) = cohort.margins(rng), negatives.margins(rng)
        probabilities = torch.from_numpy(np.append(ill, -well)).sigmoid().float()
        groups = np.append(ill_groups, -1 - well_groups) if by_patient else None
        is_positive = torch.arange(len(probabilities)) < len(ill)
        thresholds.append(operating_point(probabilities, is_positive, "sensitivity", SENSITIVITY, groups).threshold)
    logits = special.logit(thresholds)
    return {
        "sensitivity": float(_above(cohort.population(), logits).mean()),
        "specificity": float(_above(negatives.population(), -logits).mean()),
    }


COHORTS = {
    "5 patients of 1 image": Cohort(5, slices=1),
    "5 patients": Cohort(5),
    "5 patients, a fifth hidden": Cohort(5, hidden=0.2),
    "20 patients": Cohort(20),
    "20 unequal patients": Cohort(20, spread=1),
    "100 patients": Cohort(100),
    "100 patients of equal slices": Cohort(100, shared=1),
    "100 unequal patients": Cohort(100, spread=1),
    "400 patients": Cohort(400),
    "400 unequal patients": Cohort(400, spread=1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="calibrations of each kind")
    parser.add_argument("--studies", type=int, default=100, help="studies of each kind")
    arguments = parser.parse_args()
    if arguments.studies:
        studies = {
            (name, patients): study_trials(task, patients, arguments.studies)
            for name, task in TASKS.items()
            for patients in (40, 100, 300)
        }
        print(f"Studies, times 100\n{(100 * pd.DataFrame(studies).T).round(1).to_string()}", flush=True)
    if not (trials := arguments.trials):
        return
    for title, by_patient in ("Counting patients", True), ("Counting images", False):
        kinds = risk_trials, coverage_trials, sensitivity_trials
        rows = {
            name: {key: value for kind in kinds for key, value in kind(cohort, trials, by_patient).items()}
            for name, cohort in COHORTS.items()
        }
        print(f"{title}, in %\n{(100 * pd.DataFrame(rows).T).round(1).to_string()}", flush=True)


if __name__ == "__main__":
    main()
