"""How often the 95% intervals hold the truth, and how long they take: python -m tools.intervals"""

import time

import numpy as np
import pandas as pd
from scipy import special

from capsnets import evaluation
from capsnets.evaluation.bootstrap import scorer_of
from capsnets.evaluation.intervals import intervals

_SCORES = "accuracy", "balanced_accuracy", "macro_auroc", "sensitivity/b", "nll", "ece"
_TRIALS = 1000


def simulated(
    rng: np.random.Generator, patients: int, views: int = 1, classes: int = 2, skill: float = 1.5
) -> pd.DataFrame:
    """For classes a, b, ... of falling frequency. A patient's views share a class and most of their noise."""
    names = np.array(list("abcdefgh"[:classes]))
    frequencies = np.arange(classes, 0, -1)
    labels = rng.choice(classes, patients, p=frequencies / frequencies.sum())
    logits = (skill * np.eye(classes)[labels] + rng.normal(size=(patients, classes))).repeat(views, 0)
    table = pd.DataFrame(special.softmax(logits + 0.3 * rng.normal(size=logits.shape), 1), columns="p_" + names)
    paths = np.arange(len(table)).astype(str)
    return table.assign(label=names[labels].repeat(views), path=paths, group=np.arange(patients).repeat(views))


def coverage(patients: int, views: int, trials: int, by_patient: bool = True) -> dict[str, float]:
    rng = np.random.default_rng(0)
    truth = scorer_of(simulated(rng, 200_000)).scores()
    tables = (simulated(rng, patients, views) for _ in range(trials))
    found = [intervals(table if by_patient else table.drop(columns="group")) for table in tables]
    return {name: float(np.mean([own[name][0] <= truth[name] <= own[name][1] for own in found])) for name in _SCORES}


def main() -> None:
    for patients, views, by_patient in (30, 4, True), (200, 4, True), (200, 4, False):
        print(
            f"{patients} patients of {views} views, by patient: {by_patient}",
            coverage(patients, views, _TRIALS, by_patient),
        )
    models = [simulated(np.random.default_rng(0), 25_000, 4, 4, skill).assign(model=str(skill)) for skill in (1.5, 1.4)]
    start = time.perf_counter()
    evaluation.score(models[0])
    print(f"All scores with intervals, 100,000 predictions: {time.perf_counter() - start:.1f} s")
    start = time.perf_counter()
    evaluation.compare_models(pd.concat(models))
    print(f"Two such models compared: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
