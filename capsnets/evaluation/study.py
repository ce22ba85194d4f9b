"""A cross-validation's results, from the predictions of its folds."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from capsnets.evaluation.comparison import COMPARED, compare_models
from capsnets.evaluation.result import ShowsItself, score_with_subgroups, summary
from capsnets.evaluation.scores import Metrics

if TYPE_CHECKING:
    from capsnets.fitting import Procedure
    from capsnets.uncertainty.predictor import Predictor
    from datamodules.folds import FoldPlan


class FoldResult(NamedTuple):
    predictor: "Predictor"
    predictions: pd.DataFrame
    metrics: Mapping[str, Any]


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
        predictor: The first model, retrained on the whole data set and calibrated on the out-of-fold predictions.
    """

    def __init__(
        self,
        plan: "FoldPlan",
        procedures: Mapping[str, "Procedure"],
        results: Mapping[tuple[str, int], FoldResult],  # by model, and by place in `plan.folds`
        predictor: "Predictor",
        by: Sequence[str] = (),
        order: Sequence[object] | None = None,
    ) -> None:
        self.plan, self.procedures, self.results, self.predictor = plan, procedures, results, predictor
        places = [
            ({"model": model, "repeat": fold.repeat, "fold": fold.name}, results[model, place])
            for model in procedures
            for place, fold in enumerate(plan.folds)
        ]
        self.predictions = pd.concat([own.predictions.assign(**where) for where, own in places], ignore_index=True)
        self.folds = pd.DataFrame([{**where, **own.metrics} for where, own in places])
        self.pooled = {
            str(model): Pooled(rows, *score_with_subgroups(rows, by, order))
            for model, rows in self.predictions.groupby("model", sort=False)
        }
        self.main = next(iter(self.pooled.values()))
        self.subgroups = self.comparisons = None
        if by:
            tables = {model: own.subgroups for model, own in self.pooled.items()}
            self.subgroups = pd.concat(tables, names=["model"]).reset_index(0).reset_index(drop=True)
        if len(self.pooled) > 1:
            scores = [*COMPARED, *["quadratic_kappa"] * ("test/quadratic_kappa" in self.main.metrics)]
            self.comparisons = compare_models(self.predictions, scores, order)
        self.metrics = self._metrics()
        predictor.calibrate_out_of_fold(self.main.predictions)
        predictor.keep_scores(self.metrics)

    def _metrics(self) -> Metrics:
        metrics = dict(self.main.metrics)
        for model, own in self.pooled.items():
            metrics |= {f"models/{model}/{key}": value for key, value in own.metrics.items()}
        for row in [] if self.comparisons is None else self.comparisons.to_dict("records"):
            key = f"difference/{row['first']}/{row['second']}/{row['score']}"
            metrics[key] = row["difference"]
            metrics |= {f"{key}_{end}": row[end] for end in ("low", "high", "p", "p_corrected")}
        return metrics

    def predictor_for(self, row: Mapping[str, Any]) -> "Predictor":
        """The network that gave this row of the predictions, and so did not train on its image."""
        places = {(fold.repeat, fold.name): place for place, fold in enumerate(self.plan.folds)}
        return self.results[row["model"], places[row["repeat"], row["fold"]]].predictor

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        note = f"Out-of-fold scores of {self.metrics['test/images']:,} images, with 95% intervals."
        return summary({model: own.metrics for model, own in self.pooled.items()}), [note, *self.plan.data.warnings]
