"""A cross-validation's results, from the predictions of its folds."""

import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from capsnets.evaluation.comparison import COMPARED, compare_models
from capsnets.evaluation.result import ShowsItself, score_with_subgroups, summary
from capsnets.evaluation.scores import Metrics, score
from capsnets.provenance import FITTED

if TYPE_CHECKING:
    from capsnets.fitting import Procedure
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.folds import FoldPlan


class FoldResult(NamedTuple):
    predictor: "Predictor"
    predictions: pd.DataFrame = pd.DataFrame()
    metrics: Mapping[str, Any] = MappingProxyType({})


def first_models_folds(results: Mapping[tuple[str, int], FoldResult], plan: "FoldPlan") -> list["Predictor"]:
    """Of the first repeat, as the members of the final ensemble."""
    first = next(iter(results))[0]
    return [results[first, place].predictor for place, fold in enumerate(plan.folds) if fold.repeat == 1]


class Pooled(NamedTuple):
    """One model, over all its folds."""

    predictions: pd.DataFrame
    metrics: Metrics
    subgroups: pd.DataFrame | None


class Study(ShowsItself):
    """What `cross_validate` returns. `experiments.report` writes it up.

    Attributes:
        metrics: `test/...` for the first model, `models/<model>/...` for each, and `difference/<a>/<b>/<score>`.
        predictions: A row for each model, repeat and image, with `model`, `repeat` and `fold`.
        comparisons: The paired differences between the models; None if there is one model.
        subgroups: Each model's scores in each subgroup; None without `by`.
        folds: A row of scores for each model and fold.
        predictor: The final model, for new images. It is calibrated on the out-of-fold predictions.
    """

    def __init__(
        self,
        plan: "FoldPlan",
        procedures: Mapping[str, "Procedure"],
        results: Mapping[tuple[str, int], FoldResult],  # by model, and by place in `plan.folds`
        final: FoldResult,  # the first model's ensemble, or its fit with no test images
        by: Sequence[str] = (),
        order: Sequence[object] | None = None,
    ) -> None:
        self.plan, self.procedures, self.results = plan, procedures, results
        self.predictor = predictor = final.predictor
        self.final_counts = {
            part: final.metrics.get(f"{part}/images", int((plan.final == part).sum())) for part in FITTED
        }
        first, options = next(iter(procedures)), next(iter(procedures.values())).calibration
        point = {name: getattr(options, name) for name in ("positive", "sensitivity", "specificity")}
        predictor.calibrate_out_of_fold(
            pd.concat([own.predictions for key, own in results.items() if key[0] == first]), **point
        )
        tables, rows = [], []
        for model, (place, fold) in itertools.product(procedures, enumerate(plan.folds)):
            where = {"model": model, "repeat": fold.repeat, "fold": fold.name}
            table, metrics = results[model, place][1:]
            if options.positive is not None:
                others = [at for at, own in enumerate(plan.folds) if own.repeat == fold.repeat and at != place]
                table = predictor.decided_out_of_fold(
                    table, pd.concat([results[model, at].predictions for at in others])
                )
                metrics = {
                    **metrics,
                    **score(table, order=order),
                    "operating_point/threshold": table["threshold"].iloc[0],
                }
            tables.append(table.assign(**where))
            rows.append({**where, **metrics})
        self.predictions, self.folds = pd.concat(tables, ignore_index=True), pd.DataFrame(rows)
        self.pooled = {
            str(model): Pooled(rows, *score_with_subgroups(rows, by, order))
            for model, rows in self.predictions.groupby("model", sort=False)
        }
        self.main = next(iter(self.pooled.values()))
        self.subgroups = self.comparisons = None
        if by:
            each = {model: own.subgroups for model, own in self.pooled.items()}
            self.subgroups = pd.concat(each, names=["model"]).reset_index(0).reset_index(drop=True)
        if len(self.pooled) > 1:
            scores = [*COMPARED, *["quadratic_kappa"] * ("test/quadratic_kappa" in self.main.metrics)]
            self.comparisons = compare_models(self.predictions, scores, order)
        self.metrics = self._metrics()
        predictor.keep_test(self.metrics, self.main.predictions)

    def _metrics(self) -> Metrics:
        metrics = self.main.metrics | {"excluded_as_leaks": self.leaks}
        if point := self.predictor.thresholds.operating_point:
            metrics["operating_point/threshold"] = point[1]
        for model, own in self.pooled.items():
            metrics |= {f"models/{model}/{key}": value for key, value in own.metrics.items()}
        for row in [] if self.comparisons is None else self.comparisons.to_dict("records"):
            key = f"difference/{row['first']}/{row['second']}/{row['score']}"
            metrics[key] = row["difference"]
            metrics |= {f"{key}_{end}": row[end] for end in ("low", "high", "p", "p_corrected")}
        return metrics

    @property
    def leaks(self) -> int:
        """The images that no fold scored, since the initial checkpoint had met them or their patients."""
        tested = sum(int((fold.split == "test").sum()) for fold in self.plan.folds if fold.repeat == 1)
        return tested - int((self.main.predictions["repeat"] == 1).sum())

    @property
    def decision_rule(self) -> str:
        options = self.predictor.calibration.options
        if options.positive is None:
            return self.predictor.decision_rule
        kind = "sensitivity" if options.sensitivity else "specificity"
        low, high = self.folds["operating_point/threshold"].agg(["min", "max"])
        return (
            f"An image is called {options.positive} from a threshold of its fold ({low:.3g} to {high:.3g}), chosen for "
            f"a {kind} of {getattr(options, kind):.1%} on the out-of-fold predictions of the other folds."
        )

    @property
    def fold_cautions(self) -> list[str]:
        """What qualifies the folds' prediction sets and referrals."""
        found = []
        if full := sum(bool(own.predictor.thresholds.set_bounds.isinf().all()) for own in self.results.values()):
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

    def predictor_for(self, row: Mapping[str, Any]) -> "Predictor":
        """The network that gave this row of the predictions, and so did not train on its image."""
        places = {(fold.repeat, fold.name): place for place, fold in enumerate(self.plan.folds)}
        return self.results[row["model"], places[row["repeat"], row["fold"]]].predictor

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        note = f"Out-of-fold scores of {self.metrics['test/images']:,} images, with 95% intervals."
        return summary({model: own.metrics for model, own in self.pooled.items()}), [
            note,
            self.decision_rule,
            *self.plan.data.warnings,
        ]
