"""How a number's estimates agree with its labels: the table of errors, and the two figures of a paper."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from capsnets.predictions import Predictions
from capsnets.questions.estimates import Estimates
from capsnets.uncertainty.predictor import Predictor
from experiments.reports.canvas import BLUE, GREY, ORANGE, as_drawing, grid, legend_below, short
from experiments.reports.page import Picture, Table, number, percent, quantity, with_interval

_PANELS_IN_A_ROW = 3
_MOST_POINTS_AS_VECTORS = 5000


def _estimates(predictions: Predictions) -> Estimates:
    return Estimates(predictions.target.names, predictions.scorable.table, predictions.scorable.units)


def error_table(predictions: Predictions, metrics: Mapping[str, Any], unit: str, note: str) -> Table:
    def cell(score: str) -> str:
        return with_interval(metrics, f"test/{score}", quantity)

    limits = " to ".join(quantity(metrics[f"test/agreement_{end}"]) for end in ("lower", "upper"))
    # The scores of patients' answers have their sets' keys under their own prefix.
    coverage = "test/conformal/coverage" if "test/conformal/coverage" in metrics else "conformal/coverage"
    rows = [
        ["MAE", cell("mae"), cell("baseline_mae")],
        ["RMSE", cell("rmse"), cell("baseline_rmse")],
        ["MAE saved against the mean", cell("mae_gain"), ""],
        ["R²", with_interval(metrics, "test/r2", number), ""],
        ["Mean error (predicted minus true)", cell("bias"), ""],
        ["95% limits of agreement", limits, ""],
        ["Coverage of intervals", with_interval(metrics, coverage, percent), ""],
        ["Mean width of intervals", cell("interval_width"), ""],
    ]
    header = ["Score", "The model", "Always predicting the mean"]
    return Table("patient_errors" if unit == "patient" else "errors", header, rows, notes=[note])


def referral_table(predictions: Predictions, predictor: Predictor) -> Table:
    estimates = _estimates(predictions)
    answers = pd.DataFrame({"error": np.abs(estimates.errors), "is_covered": estimates.is_covered})
    reasons = estimates.table["reason"].fillna("").replace("", "not referred").to_numpy()
    rows = [
        [str(reason), f"{len(part):,}", quantity(part["error"].mean()), percent(part["is_covered"].mean())]
        for reason, part in answers.groupby(reasons)
    ]
    return Table(
        "referral", ["Reason", f"{predictor.unit.capitalize()}s", "MAE", "Coverage"], rows, predictor.referral_rule
    )


def _panels(models: Mapping[str, Estimates], x: str, y: str) -> tuple[Figure, list[Any]]:
    columns = min(len(models), _PANELS_IN_A_ROW)
    side = min(4.8, 10 / columns)
    figure, axes = grid(-(-len(models) // columns), columns, side, 0.9 * side, sharex=True, sharey=True)
    for panel in axes.flat[len(models) :]:
        panel.remove()
    panels = list(axes.flat[: len(models)])
    for place, (panel, name) in enumerate(zip(panels, models, strict=True)):
        panel.set(title=short(name, 36), xlabel=x, ylabel=y * (not place % columns))
        panel.tick_params(labelbottom=True)
    return figure, panels


def _scatter(axes: Any, x: np.ndarray, y: np.ndarray, is_covered: np.ndarray) -> None:
    style = {"s": 9, "alpha": 0.6, "linewidths": 0, "rasterized": len(x) > _MOST_POINTS_AS_VECTORS}
    axes.scatter(x[is_covered], y[is_covered], color=BLUE, label="inside its interval", **style)
    axes.scatter(x[~is_covered], y[~is_covered], color=ORANGE, label="outside", **style | {"alpha": 0.9})


@as_drawing
def predicted_against_true(models: Mapping[str, Estimates], title: str) -> Figure:
    figure, panels = _panels(models, f"true {short(title, 36)}", "predicted")
    for axes, estimates in zip(panels, models.values(), strict=True):
        ends = estimates.labels.min(), estimates.labels.max()
        axes.plot(ends, ends, ":", color=GREY)
        _scatter(axes, estimates.labels, estimates.predicted, estimates.is_covered)
    legend_below(figure, panels[0], 2)
    return figure


@as_drawing
def bland_altman(models: Mapping[str, Estimates]) -> Figure:
    figure, panels = _panels(models, "mean of predicted and true", "predicted minus true")
    for axes, estimates in zip(panels, models.values(), strict=True):
        errors = pd.Series(estimates.errors)
        _scatter(axes, (estimates.labels + estimates.predicted) / 2, estimates.errors, estimates.is_covered)
        for deviations, style in (0, "-"), (-1.96, "--"), (1.96, "--"):
            axes.axhline(
                errors.mean() + deviations * np.nan_to_num(errors.std()), linestyle=style, color=GREY, linewidth=1
            )
    legend_below(figure, panels[0], 2)
    return figure


def pictures(tables: Mapping[str, Predictions], title: str) -> list[Picture]:
    """Each point is one patient's outcome, so these are private as users' images are."""
    models = {name: _estimates(predictions.once) for name, predictions in tables.items()}
    drawn = {
        "agreement": (
            predicted_against_true(models, title),
            "Predicted against true values. Points on the dotted line are right.",
        ),
        "bland_altman": (
            bland_altman(models),
            "Bland-Altman plot. The solid line is the mean error, and the dashed ones are the 95% limits of agreement.",
        ),
    }
    return [Picture(key, drawing.render(), caption, True, drawing) for key, (drawing, caption) in drawn.items()]
