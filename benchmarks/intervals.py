"""How often intervals hold the truth and tests reject it: python -m benchmarks.intervals [scores|differences|speed]"""

import argparse
import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from capsnets import evaluation
from capsnets.evaluation.bootstrap import scorer_for
from capsnets.evaluation.intervals import ALPHA, intervals
from capsnets.predictions import Predictions
from capsnets.questions.answers import format_sets

_OF_RARE_CLASS = "sensitivity", "specificity", "ppv", "npv"
_SCORES = "accuracy", "balanced_accuracy", "macro_auroc", *(f"{name}/b" for name in _OF_RARE_CLASS), "macro_f1"
_SCORES += "nll", "brier", "ece", "quadratic_kappa", "coverage"
_COMPARED = "accuracy", "balanced_accuracy", "macro_auroc", "sensitivity/b", "macro_f1", "nll", "ece", "quadratic_kappa"
_POPULATION = 600_000  # images, whose scores are the truth


class Study(NamedTuple):
    """A patient's images share a class and most of their noise. `shares` are those of the classes a, b, ..."""

    patients: int
    shares: tuple[float, ...] = (2, 1)
    skill: float = 1.5
    views: int = 1
    spread: float = 0  # of the logarithm of a patient's number of images
    hidden: float = 0  # the share of the patients of class b who look like class a
    sharpness: float = 1  # of the logits; above `skill`, the model is overconfident

    def tables(self, rng: np.random.Generator, skills: tuple[float, ...], own_noise: float = 0) -> list[pd.DataFrame]:
        """The predictions of a model of each skill. The models share their noise, except `own_noise` of it."""
        count = len(self.shares)
        labels = np.zeros(1, int)
        while len(np.unique(labels)) < count:
            labels = rng.choice(count, self.patients, p=np.divide(self.shares, sum(self.shares)))
        sizes = self.views * (rng.lognormal(0, self.spread, self.patients) if self.spread else np.ones(self.patients))
        group = np.arange(self.patients).repeat(np.ceil(sizes).astype(int))

        def noise() -> np.ndarray:
            return rng.normal(size=(self.patients, count))[group] + 0.3 * rng.normal(size=(len(group), count))

        names = np.array(list("abcdefgh"[:count]))
        looks = (
            np.where((labels == 1) & (rng.random(self.patients) < self.hidden), 0, labels) if self.hidden else labels
        )
        shared, tables = noise(), []
        for skill in skills:
            mixed = np.sqrt(1 - own_noise**2) * shared + own_noise * noise() if own_noise else shared
            p = special.softmax(self.sharpness * (skill * np.eye(count)[looks[group]] + mixed), 1)
            columns: dict[str, object] = {
                "label": names[labels[group]],
                "path": np.arange(len(group)).astype(str),
                "group": group,
            }
            columns["prediction_set"] = format_sets(p > 0.25, list(names))
            tables.append(pd.DataFrame(dict(zip("p_" + names, p.T, strict=True)) | columns))
        return tables

    def truths(self, images: int, skills: tuple[float, ...], own_noise: float = 0) -> list[pd.Series]:
        population = self._replace(patients=images // self.views)
        tables = population.tables(np.random.default_rng(1), skills, own_noise)
        return [pd.Series(scorer_for(Predictions.of(table), range(len(self.shares))).scores()) for table in tables]


STUDIES = {
    "8 of 156": Study(156, (148, 8)),
    "8 of 156, accurate": Study(156, (148, 8), skill=3, sharpness=3),
    "8 of 156, some hidden": Study(156, (148, 8), skill=3, hidden=0.15, sharpness=2),
    "3 classes": Study(156, (110, 8, 38), skill=2.2, sharpness=2),
    "8 classes": Study(48, (1,) * 8, skill=2.2, sharpness=2),
    "30 patients": Study(30, views=4),
    "15 patients": Study(15, views=4, skill=2, sharpness=4),
    "30 unequal": Study(30, views=4, spread=1, sharpness=1.5),
    "200 patients": Study(200, views=4),
}


def simulated(
    rng: np.random.Generator, patients: int, views: int = 1, classes: int = 2, skill: float = 1.5
) -> pd.DataFrame:
    """One model's predictions, for classes a, b, ... of falling frequency."""
    (table,) = Study(patients, tuple(range(classes, 0, -1)), views=views).tables(rng, (skill,))
    return table.drop(columns="prediction_set")


def _summary(ends: np.ndarray, truth: pd.Series) -> pd.DataFrame:
    """From ends [trials, scores, 2]. A trial in which a score does not exist is left out for that score."""
    low, high = (pd.DataFrame(ends[..., side], columns=truth.index) for side in (0, 1))
    covered = ((low <= truth) & (truth <= high)).sum() / low.notna().sum()
    return pd.DataFrame({"coverage": covered, "width": (high - low).mean()})


def score_trials(study: Study, trials: int, seed: int = 0, population: int = _POPULATION) -> pd.DataFrame:
    """Each score's `coverage` and mean `width`."""
    rng = np.random.default_rng(seed)
    found = (
        intervals(Predictions.of(study.tables(rng, (study.skill,))[0]), range(len(study.shares))) for _ in range(trials)
    )
    ends = np.array([[own[name] for name in _SCORES] for own in found])
    return _summary(ends, study.truths(population, (study.skill,))[0][list(_SCORES)])


def difference_trials(study: Study, handicap: float, trials: int, seed: int = 0) -> pd.DataFrame:
    """The same for the difference from a model with `handicap` less of the skill, and how often it is `significant`."""
    rng = np.random.default_rng(seed)
    skills = study.skill, study.skill * (1 - handicap)
    found = []
    for _ in range(trials):
        both = pd.concat([table.assign(model=n) for n, table in enumerate(study.tables(rng, skills, 0.5))])
        found.append(evaluation.compare_models(both, _COMPARED, "abcdefgh"[: len(study.shares)])[["low", "high", "p"]])
    truth = (
        np.subtract(*study.truths(_POPULATION, skills, 0.5))[list(_COMPARED)] if handicap else pd.Series(0.0, _COMPARED)
    )
    return _summary(np.array(found), truth).assign(significant=(np.array(found)[..., 2] < ALPHA).mean(0))


def _show(title: str, results: dict[str, pd.DataFrame]) -> None:
    for column in next(iter(results.values())):
        table = pd.DataFrame({name: own[column] for name, own in results.items()})
        print(f"\n{title}: {column}, times 100\n{(100 * table).round(1).to_csv(sep='|')}", flush=True)


def _speed() -> None:
    models = [simulated(np.random.default_rng(0), 25_000, 4, 4, skill).assign(model=str(skill)) for skill in (1.5, 1.4)]
    start = time.process_time()
    evaluation.score(models[0])
    print(f"All scores with intervals, 100,000 predictions: {time.process_time() - start:.1f} s")
    start = time.process_time()
    evaluation.compare_models(pd.concat(models))
    print(f"Two such models compared: {time.process_time() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scores", "differences", "speed"])
    parser.add_argument("--trials", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    runs = options.trials, options.seed
    if options.what == "scores":
        _show("Scores", {name: score_trials(study, *runs) for name, study in STUDIES.items()})
    elif options.what == "differences":
        for title, handicap in ("Equal models", 0.0), ("Unequal models", 0.25):
            _show(title, {name: difference_trials(study, handicap, *runs) for name, study in STUDIES.items()})
    else:
        _speed()


if __name__ == "__main__":
    main()
