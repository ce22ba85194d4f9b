"""The one loop of a study. The caller says how its fits are run: in memory, or as runs that can be resumed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from capsnets.evaluation.result import TestSet, require_scorable, score_test_set
from capsnets.evaluation.study import FoldResult, Study
from capsnets.training.fitting import Training
from capsnets.training.spec import Choices, FitSpec
from capsnets.uncertainty.ensemble import combine
from datamodules.split.folds import FoldPlan

REFIT = "all-images"


class FoldJob(NamedTuple):
    model: str
    name: str  # of the fold, or `REFIT`
    split: np.ndarray
    choices: Choices


def finish_and_test(training: Training) -> FoldResult:
    predictor = training.finish()
    if not (test := TestSet.of(training.manifest)).images.size:
        return FoldResult(predictor, None, training.metrics)
    tested = score_test_set(predictor, test)
    predictor.keep_test(tested.metrics, tested.by_sample)
    return FoldResult(predictor, tested.by_sample, training.metrics | tested.metrics, tested.frames)


def without_calibration_parts(plan: FoldPlan) -> FoldPlan:
    """Each fold is calibrated on the other folds, so the images that a split sets aside for that are trained on."""

    def merged(split: np.ndarray) -> np.ndarray:
        return np.where(split == "calibration", "train", split)

    return replace(
        plan, folds=[fold._replace(split=merged(fold.split)) for fold in plan.folds], final=merged(plan.final)
    )


def run_study(
    plan: FoldPlan,
    models: Mapping[str, Choices],
    run_jobs: Callable[[Sequence[FoldJob]], Sequence[FoldResult]],
    final: str = "ensemble",
    by: Sequence[str] = (),
    order: Sequence[object] | None = None,
) -> Study:
    """Checks all settings, and then has `run_jobs` train and test every model on every fold."""
    specs = {name: FitSpec.resolve(choices, plan.manifest) for name, choices in models.items()}
    first = next(iter(models))
    require_scorable(specs[first].target, plan.manifest, by, order)
    awaits = not specs[first].calibration.is_earlier  # The study calibrates each fit itself, from all its folds.
    plan = without_calibration_parts(plan) if awaits else plan
    plain = {
        name: replace(choices, calibration=replace(choices.calibration.without_point(), awaits_folds=awaits))
        for name, choices in models.items()
    }
    names = plan.file_names
    jobs = {
        (model, place): FoldJob(model, names[place], fold.split, plain[model])
        for place, fold in enumerate(plan.folds)
        for model in models
    }
    refit = [FoldJob(first, REFIT, plan.final, plain[first])] if final == "refit" else []
    done = run_jobs([*jobs.values(), *refit])
    results = dict(zip(jobs, done, strict=False))
    members = [results[first, place].predictor for place, fold in enumerate(plan.folds) if fold.repeat == 1]
    return Study(plan, specs, results, done[-1] if refit else FoldResult(combine(members)), by, order)
