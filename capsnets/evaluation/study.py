"""A cross-validation's results, from the predictions of its folds."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import pandas as pd

from capsnets.evaluation import earlier_study, out_of_fold
from capsnets.evaluation.comparison import compare_models
from capsnets.evaluation.result import rare_findings_note, score_with_subgroups, summary
from capsnets.evaluation.scores import score, score_groups
from capsnets.models import covariates
from capsnets.predictions import Predictions
from capsnets.questions.scorer import Metrics
from capsnets.showing import ShowsItself
from capsnets.training.spec import FitSpec
from capsnets.uncertainty.cautions import one, wanted
from capsnets.uncertainty.groups import answer_groups, has_group_answers
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import FITTED
from datamodules.split.folds import FoldPlan

Tables = Mapping[tuple[str, int], Predictions]  # by model, and by place among the folds
_WHERE = ["model", "repeat", "fold"]
_OF_THE_ANSWERS = "group/", "conformal/", "operating_point/", "risk/", "test/too_rare/"


class FoldResult(NamedTuple):
    predictor: Predictor
    predictions: Predictions | None = None  # The last fit of a study has no test images.
    metrics: Mapping[str, Any] = MappingProxyType({})
    frames: pd.DataFrame | None = None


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
        first, self.options = next(iter(specs)), next(iter(specs.values())).calibration
        tested = {key: fit.predictions for key, fit in results.items() if fit.predictions is not None}
        of_first = [tested[first, place] for place, fold in enumerate(plan.folds) if fold.repeat == 1]
        (earlier_study if self.options.is_earlier else out_of_fold).calibrate_final(predictor, of_first, self.options)
        predictor.warn_of_thin_calibration()

        decided = self._by_other_folds(tested)
        self.predictions = self._joined({key: fold.table for key, fold in decided.items()})
        frames = {
            key: fit.frames for key, fit in results.items() if fit.frames is not None and key[0] != covariates.NAME
        }
        self.frames = self._joined(frames) if frames else None
        self.group_predictions = None
        groups: Tables = {}
        if has_group_answers(predictor, out_of_fold.stacked(of_first).table):
            groups = {key: answer_groups(results[key].predictor, fold) for key, fold in decided.items()}
            groups = self._by_other_folds(groups) if self.options.is_earlier else groups
            self.group_predictions = self._joined({key: fold.table for key, fold in groups.items()})

        self.pooled = {model: self._pooled(model, by, order) for model in specs}
        self.main = self.pooled[first]
        scores = {key: self._fold_scores(key, fold, groups.get(key), order) for key, fold in decided.items()}
        self.folds = self._joined(scores)
        self.folds = self.folds[[*_WHERE, *self.folds.columns.drop(_WHERE)]]
        self.subgroups = None
        if by:
            each = {model: pooled.subgroups for model, pooled in self.pooled.items()}
            self.subgroups = pd.concat(each, names=["model"]).reset_index(0).reset_index(drop=True)
        self.comparisons = self._compared(order) if len(self.pooled) > 1 else None
        self.metrics = self._metrics()
        predictor.keep_test(self.metrics, self.main.predictions)
        for key, fold in decided.items():
            member = results[key].predictor
            member.keep_test(scores[key].to_dict("records")[0], fold)
            # A threshold that suits one fold would not suit an ensemble that is made of the folds later.
            member.calibration = replace(member.calibration, options=member.calibration.options.without_point())

    def _by_other_folds(self, tables: Tables) -> Tables:
        """Returns each fold's answers under what the other folds of its model and repeat have fitted."""
        answered: dict[tuple[str, int], Predictions] = {}
        for model, repeat in itertools.product(self.specs, range(1, self.plan.repeats + 1)):
            keys = [(model, place) for place, fold in enumerate(self.plan.folds) if fold.repeat == repeat]
            folds, predictors = [tables[key] for key in keys], [self.results[key].predictor for key in keys]
            if self.options.is_earlier:
                folds = earlier_study.decided_by_others(folds, self.options)
            else:
                folds = out_of_fold.cross_calibrate(predictors, folds, self.options)
            answered |= zip(keys, folds, strict=True)
        return answered

    def _joined(self, tables: Mapping[tuple[str, int], pd.DataFrame]) -> pd.DataFrame:
        parts = [
            tables[model, place].copy().assign(model=model, repeat=fold.repeat, fold=fold.name)
            for model, (place, fold) in itertools.product(self.specs, enumerate(self.plan.folds))
            if (model, place) in tables
        ]
        return pd.concat(parts, ignore_index=True)

    def _fold_scores(
        self, key: tuple[str, int], fold: Predictions, groups: Predictions | None, order: Sequence[object] | None
    ) -> pd.DataFrame:
        """A fold's means are over the same findings as the study's."""
        result, pooled = self.results[key], self.pooled[key[0]]
        metrics = {name: value for name, value in result.metrics.items() if not name.startswith(_OF_THE_ANSWERS)}
        metrics |= result.predictor.facts()
        metrics |= score(Predictions(self.target.for_parts_of(pooled.predictions.questions), fold.table), order=order)
        if (
            groups is not None
            and pooled.groups is not None
            and any(len(answers.table) for answers in groups.questions.values())
        ):
            metrics |= score_groups(Predictions(self.target.for_parts_of(pooled.groups.questions), groups.table), order)
        for name, answers in fold.answers.items():
            if "threshold" in answers.table:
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
        kappa = ["quadratic_kappa"] * ("test/quadratic_kappa" in self.main.metrics)
        scores = list(dict.fromkeys([*self.target.compared_scores, *kappa]))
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
        called = self.target.positive_name(str(options.positive))
        return f"{one(unit)} is called {called} from a threshold of its fold ({low:.3g} to {high:.3g}), {how}"

    @property
    def decision_rule(self) -> str:
        if self.options.has_point:
            return self._rule(self.predictions, self.predictor.unit)
        return self._with_fold_factors(self.predictor.decision_rule)

    def _with_fold_factors(self, rule: str) -> str:
        fits = [self.predictor, *(fit.predictor for fit in self.results.values())]
        differs = any(predictor.thresholds.factors is not None for predictor in fits)
        return f"{rule} That is the final model's rule. For a rare class, each fold had its own." if differs else rule

    @property
    def group_decision_rule(self) -> str:
        if self.group_predictions is None or not self.predictor.calibration.options.has_point:
            return self._with_fold_factors(self.predictor.group_decision_rule)
        return self._rule(self.group_predictions, "patient")

    @property
    def fold_cautions(self) -> list[str]:
        """What qualifies the folds' prediction sets and referrals."""
        found, options = [], self.options
        if full := sum(bool(fit.predictor.thresholds.set_bounds.isinf().all()) for fit in self.results.values()):
            found.append(f"In {full} of {len(self.folds)} fits, every set holds every class, for lack of patients.")
        if options.risk is not None and (
            short := self.folds.reindex(columns=["risk/least_confidence"]).isna().sum().item()
        ):
            found.append(
                f"In {short} of {len(self.folds)} fits, the patients could not support the risk, "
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
