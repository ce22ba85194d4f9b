"""A cross-validation's results, from the predictions of its folds."""

import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import pandas as pd

from capsnets.evaluation.comparison import compare_models
from capsnets.evaluation.result import rare_findings_note, score_with_subgroups, summary
from capsnets.evaluation.scores import score, score_groups
from capsnets.models import covariates
from capsnets.predictions import Predictions
from capsnets.questions.scorer import Metrics
from capsnets.showing import ShowsItself
from capsnets.targets.classes import Classes
from capsnets.training.spec import FitSpec
from capsnets.uncertainty.calibration import HeldOut
from capsnets.uncertainty.cautions import one, wanted
from capsnets.uncertainty.groups import answer_groups, has_group_answers
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.predictor import Predictor
from capsnets.uncertainty.questions import options_of_question
from capsnets.uncertainty.thresholds import choose_point
from datamodules.columns import FITTED
from datamodules.split.folds import FoldPlan

Tables = Mapping[tuple[str, int], Predictions]  # by model, and by place among the folds
_WHERE = ["model", "repeat", "fold"]


class FoldResult(NamedTuple):
    predictor: Predictor
    predictions: Predictions | None = None  # The last fit of a study has no test images.
    metrics: Mapping[str, Any] = MappingProxyType({})
    frames: pd.DataFrame | None = None


def _decided_by_others(fold: Predictions, others: Predictions, options: CalibrationOptions) -> Predictions:
    """Returns one fold's predictions at the operating point that the other folds' give."""
    decided = []
    for (name, answers), theirs in zip(fold.answers.items(), others.questions.values(), strict=True):
        classes = list(answers.classes)
        held_out = (
            HeldOut(**Predictions(Classes(classes), theirs.table).anonymous()) if len(theirs.table) else HeldOut()
        )
        asked = options_of_question(options, name, classes, held_out) if name else options
        point = choose_point(asked, held_out, classes)
        decided.append(
            answers.decided_at((classes.index(str(asked.positive)), point.threshold)) if point else answers.table
        )
    return fold.with_table(fold.target.join_tables(decided))


def _stacked(parts: Sequence[Predictions]) -> Predictions:
    return parts[0].with_table(pd.concat([part.table for part in parts], ignore_index=True))


class Pooled(NamedTuple):
    """These are one model's results over all its folds."""

    predictions: Predictions
    metrics: Metrics
    subgroups: pd.DataFrame | None
    groups: Predictions | None


class Study(ShowsItself):
    """What `cross_validate` returns. `experiments.report` writes it up.

    Attributes:
        metrics: `test/...` for the first model, `models/<model>/...` for each, and `difference/<a>/<b>/<score>`.
        predictions: A row for each model, repeat and sample, with `model`, `repeat` and `fold`.
        group_predictions: The same for each patient, where patients have several samples and one label.
        frames: The same for each frame, where samples have several.
        comparisons: The paired differences between the models; None if there is one model. A score that starts with
            `group/` is of the patients' answers.
        subgroups: Each model's scores in each subgroup; None without `by`.
        folds: A row of scores for each model and fold.
        predictor: The final model, for new images. It is calibrated on the out-of-fold predictions.
    """

    def __init__(
        self,
        plan: FoldPlan,
        specs: Mapping[str, FitSpec],
        results: Mapping[tuple[str, int], FoldResult],  # by model, and by place in `plan.folds`
        final: FoldResult,  # the first model's ensemble, or its fit with no test images
        by: Sequence[str] = (),
        order: Sequence[object] | None = None,
    ) -> None:
        self.plan, self.specs, self.results = plan, specs, results
        self.predictor = predictor = final.predictor
        self.final_counts = {part: final.metrics.get(f"{part}/images", plan.count(plan.final, part)) for part in FITTED}
        self.target = predictor.target
        first, options = next(iter(specs)), next(iter(specs.values())).calibration
        point = {name: getattr(options, name) for name in ("positive", "sensitivity", "specificity")}
        tested = {key: fit.predictions for key, fit in results.items() if fit.predictions is not None}
        of_first = _stacked([fold for (model, _), fold in tested.items() if model == first])
        predictor.calibrate_out_of_fold(of_first, **point)

        decided = self._decided(tested)
        self.predictions = self._joined({key: fold.table for key, fold in decided.items()})
        self.folds = self._joined({key: self._fold_scores(results[key], fold, order) for key, fold in decided.items()})
        self.folds = self.folds[[*_WHERE, *self.folds.columns.drop(_WHERE)]]
        frames = {
            key: fit.frames for key, fit in results.items() if fit.frames is not None and key[0] != covariates.NAME
        }
        self.frames = self._joined(frames) if frames else None
        self.group_predictions = None
        if has_group_answers(predictor, of_first.once.table):
            groups = self._decided({key: answer_groups(results[key].predictor, fold) for key, fold in tested.items()})
            self.group_predictions = self._joined({key: fold.table for key, fold in groups.items()})

        self.pooled = {model: self._pooled(model, by, order) for model in specs}
        self.main = self.pooled[first]
        self.subgroups = None
        if by:
            each = {model: pooled.subgroups for model, pooled in self.pooled.items()}
            self.subgroups = pd.concat(each, names=["model"]).reset_index(0).reset_index(drop=True)
        self.comparisons = self._compared(order) if len(self.pooled) > 1 else None
        self.metrics = self._metrics()
        predictor.keep_test(self.metrics, self.main.predictions)

    def _decided(self, tables: Tables) -> Tables:
        options, folds = self.predictor.calibration.options, self.plan.folds
        if not options.has_point:
            return tables

        def others(model: str, place: int) -> Predictions:
            places = [at for at, fold in enumerate(folds) if fold.repeat == folds[place].repeat and at != place]
            return _stacked([tables[model, at] for at in places])

        return {key: _decided_by_others(table, others(*key), options) for key, table in tables.items()}

    def _joined(self, tables: Mapping[tuple[str, int], pd.DataFrame]) -> pd.DataFrame:
        parts = [
            tables[model, place].copy().assign(model=model, repeat=fold.repeat, fold=fold.name)
            for model, (place, fold) in itertools.product(self.specs, enumerate(self.plan.folds))
            if (model, place) in tables
        ]
        return pd.concat(parts, ignore_index=True)

    def _fold_scores(self, result: FoldResult, fold: Predictions, order: Sequence[object] | None) -> pd.DataFrame:
        metrics = dict(result.metrics)
        if self.predictor.calibration.options.has_point:
            metrics = {key: value for key, value in metrics.items() if not key.startswith("group/")} | score(
                fold, order=order
            )
            for name, answers in fold.answers.items():
                metrics[f"operating_point/threshold/{name}".removesuffix("/")] = answers.table["threshold"].iloc[0]
        return pd.DataFrame([metrics])

    def _pooled(self, model: str, by: Sequence[str], order: Sequence[object] | None) -> Pooled:
        rows = Predictions(self.target, self.predictions[self.predictions["model"] == model])
        metrics, subgroups = score_with_subgroups(rows, by, order)
        if self.group_predictions is None:
            return Pooled(rows, metrics, subgroups, None)
        groups = Predictions(self.target, self.group_predictions[self.group_predictions["model"] == model])
        return Pooled(rows, metrics | score_groups(groups, order), subgroups, groups)

    def _compared(self, order: Sequence[object] | None) -> pd.DataFrame:
        scores = [*self.target.compared_scores, *["quadratic_kappa"] * ("test/quadratic_kappa" in self.main.metrics)]
        parts = [compare_models(Predictions(self.target, self.predictions), scores, order)]
        if self.group_predictions is not None:
            parts.append(compare_models(Predictions(self.target, self.group_predictions), scores, order))
            parts[1]["score"] = "group/" + parts[1]["score"]
        return pd.concat(parts, ignore_index=True)

    def _metrics(self) -> Metrics:
        metrics = self.main.metrics | {"excluded_as_leaks": self.leaks}
        metrics |= {key: value for key, value in self.predictor.facts().items() if key.startswith("operating_point/")}
        for model, pooled in self.pooled.items():
            metrics |= {f"models/{model}/{key}": value for key, value in pooled.metrics.items()}
        for row in [] if self.comparisons is None else self.comparisons.to_dict("records"):
            key = f"difference/{row['first']}/{row['second']}/{row['score']}"
            metrics[key] = row["difference"]
            metrics |= {f"{key}_{end}": row[end] for end in ("low", "high", "p", "p_corrected")}
        return metrics

    @property
    def leaks(self) -> int:
        """These are the images that no fold scored, since the initial checkpoint had met them or their patients."""
        tested = sum(self.plan.count(fold.split, "test") for fold in self.plan.folds if fold.repeat == 1)
        return tested - int((self.main.predictions.table["repeat"] == 1).sum())

    def _rule(self, table: pd.DataFrame, unit: str) -> str:
        options = self.predictor.calibration.options
        how = f"chosen for {wanted(options)} on the out-of-fold predictions of the other folds."
        if "threshold" not in table:  # Each question has one of its own.
            rest = " The others are called from their prevalence." if options.positive else ""
            which = options.positive or f"Each {self.target.wording.noun}"
            return f"{which} is called from a threshold of its fold, {how}{rest}"
        low, high = table["threshold"].agg(["min", "max"])
        return f"{one(unit)} is called {options.positive} from a threshold of its fold ({low:.3g} to {high:.3g}), {how}"

    @property
    def decision_rule(self) -> str:
        has_point = self.predictor.calibration.options.has_point
        return self._rule(self.predictions, self.predictor.unit) if has_point else self.predictor.decision_rule

    @property
    def group_decision_rule(self) -> str:
        if self.group_predictions is None or not self.predictor.calibration.options.has_point:
            return self.predictor.group_decision_rule
        return self._rule(self.group_predictions, "patient")

    @property
    def fold_cautions(self) -> list[str]:
        """What qualifies the folds' prediction sets and referrals."""
        found = []
        if full := sum(bool(fit.predictor.thresholds.set_bounds.isinf().all()) for fit in self.results.values()):
            found.append(
                f"In {full} of {len(self.folds)} fits, every set holds every class, for lack of calibration data."
            )
        least, target = self.folds["conformal/least_class_coverage"].min(), self.folds["conformal/target"].iloc[0]
        options = self.predictor.calibration.options
        if options.sets != "marginal" and least < target - 0.1:
            found.append(
                f"With so few calibration images in a fold, a class's coverage there may be as low as {least:.0%}."
            )
        if options.risk is not None and (
            short := self.folds.reindex(columns=["risk/least_confidence"]).isna().sum().item()
        ):
            found.append(
                f"In {short} of {len(self.folds)} fits, the calibration images could not support the risk, "
                "so all test images were referred."
            )
        return found

    def predictor_for(self, row: Mapping[str, Any]) -> Predictor:
        """The network that gave this row of the predictions, and so did not train on its image."""
        places = {(fold.repeat, fold.name): place for place, fold in enumerate(self.plan.folds)}
        return self.results[row["model"], places[row["repeat"], row["fold"]]].predictor

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        note = f"Out-of-fold scores of {self.metrics['test/images']:,} {self.plan.manifest.unit}, with 95% intervals."
        return summary(self.target, {model: pooled.metrics for model, pooled in self.pooled.items()}), [
            note,
            self.decision_rule,
            *rare_findings_note(self.metrics),
            *self.plan.manifest.remarks.warnings,
        ]
