"""Figures of predictions tables, fit for a paper. Each takes a table for each model, or for each stage of one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from capsnets.evaluation import curves
from capsnets.predictions import Predictions
from capsnets.questions.answers import Answers
from experiments.reports.canvas import GREY, as_drawing, grid, legend_below, short

Tables = Mapping[str, pd.DataFrame]
Contrasts = Mapping[str, Tables]  # by model, the tables of `against_rest` that are drawn
MOST_PANELS = 8
_PANELS_IN_A_ROW = 4


def curve_classes(contrasts: Tables, wanted: Sequence[str]) -> list[str]:
    """Returns the commonest few of the classes that have a curve, which needs cases and others."""
    cases = {name: contrasts[name]["is_true"].sum() for name in wanted if contrasts[name]["is_true"].nunique() == 2}
    drawn = sorted(cases, key=lambda name: -cases[name])[:MOST_PANELS]
    return [name for name in wanted if name in drawn]


def threshold_in_use(models: Mapping[str, Predictions]) -> str:
    first = next(iter(models.values()))
    if "threshold" not in first.table:
        return "threshold in use" if len(first.answers) > 1 else "most probable class"
    ends = pd.concat([predictions.table["threshold"] for predictions in models.values()]).agg(["min", "max"])
    return "threshold " + " to ".join(dict.fromkeys(f"{end:.3g}" for end in ends))


def _panels(models: Contrasts, draw: Callable[[Any, Tables], None], x: str, y: str, shares_y: bool = True) -> Figure:
    """Draws a panel for each class. `draw` gets its axes, and each model's rows."""
    classes = list(next(iter(models.values())))
    columns = min(len(classes), _PANELS_IN_A_ROW)
    rows = -(-len(classes) // columns)
    side = min(3.6, 10 / columns)
    figure, axes = grid(rows, columns, side, side + 0.4 / rows, sharex=shares_y, sharey=shares_y)
    for panel in axes.flat[len(classes) :]:
        panel.remove()
    for place, (panel, name) in enumerate(zip(axes.flat, classes, strict=False)):
        is_lowest = place + columns >= len(classes)
        panel.set(
            title=short(name, 28),
            xlim=(-0.02, 1.02),
            ylim=(-0.02, 1.02),
            xlabel=x * is_lowest,
            ylabel=y * (not place % columns),
        )
        panel.tick_params(labelbottom=is_lowest or not shares_y)
        draw(panel, {short(model, 30): contrasts[name] for model, contrasts in models.items()})
    legend_below(figure, axes[0, 0], 2 * columns)
    return figure


@as_drawing
def roc(models: Contrasts, threshold: str) -> Figure:
    def draw(axes: Any, tables: Tables) -> None:
        axes.plot([0, 1], [0, 1], ":", color=GREY)
        for name, rows in tables.items():
            curve = curves.roc_of(rows)
            (line,) = axes.plot(1 - curve["specificity"], curve["sensitivity"], label=name, linewidth=1.3)
            axes.plot(*rows["is_called"].groupby(rows["is_true"]).mean(), "o", color=line.get_color(), markersize=5)
        axes.text(1, 0, f"dot: {threshold}", ha="right", va="bottom", fontsize=8)

    return _panels(models, draw, "1 - specificity", "sensitivity")


@as_drawing
def precision_recall(models: Contrasts) -> Figure:
    def draw(axes: Any, tables: Tables) -> None:
        axes.axhline(next(iter(tables.values()))["is_true"].mean(), linestyle=":", color=GREY)
        for name, rows in tables.items():
            curve = curves.precision_recall_of(rows)
            axes.step(curve["recall"], curve["precision"], where="post", label=name, linewidth=1.3)

    return _panels(models, draw, "recall (sensitivity)", "precision (PPV)")


@as_drawing
def calibration_curves(models: Contrasts) -> Figure:
    def draw(axes: Any, tables: Tables) -> None:
        bins = {name: curves.calibration_curve(rows) for name, rows in tables.items()}
        top = 1.04 * max(curve.max(axis=None) for curve in bins.values())
        axes.plot([0, 1], [0, 1], ":", color=GREY)
        for name, curve in bins.items():
            axes.plot(curve["p"], curve["is_true"], ".-", label=name, linewidth=1)
        axes.set(xlim=(-0.02 * top, top), ylim=(-0.02 * top, top))

    return _panels(models, draw, "predicted probability", "observed share", shares_y=False)


@as_drawing
def decision_curves(models: Contrasts) -> Figure:
    def draw(axes: Any, tables: Tables) -> None:
        for name, rows in tables.items():
            curve = curves.net_benefit_of(rows)
            axes.plot(curve["threshold"], curve["net_benefit"], label=name, linewidth=1.3)
        axes.plot(curve["threshold"], curve["treat_all"], "--", color=GREY)
        axes.axhline(0, linestyle=":", color=GREY)
        axes.set(ylim=(-0.2 * rows["is_true"].mean(), 1.05 * rows["is_true"].mean()))

    return _panels(models, draw, "threshold probability", "net benefit", shares_y=False)


@as_drawing
def calibration(reliabilities: Tables, risks: Mapping[str, np.ndarray]) -> Figure:
    figure, ((diagram, selective),) = grid(1, 2, 5, 3.8)
    diagram.plot([0, 1], [0, 1], ":", color=GREY)
    colours = {}
    for name, bins in reliabilities.items():
        (line,) = diagram.plot(bins["confidence"], bins["accuracy"], label=short(name, 30), linewidth=1)
        colours[name] = line.get_color()
        diagram.scatter(bins["confidence"], bins["accuracy"], 4 + 150 * np.sqrt(bins["share"]), color=colours[name])
    diagram.set(xlabel="confidence", ylabel="accuracy", title="Reliability")
    for name, risk in risks.items():
        selective.plot(np.arange(1, len(risk) + 1) / len(risk), risk, color=colours[name], linewidth=1.3)
    selective.set(
        xlabel="share of cases answered, most confident first", ylabel="error rate", title="Risk and coverage"
    )
    legend_below(figure, diagram)
    return figure


@as_drawing
def confusion(answers: Answers, classes: Sequence[str]) -> Figure:
    """Draws the confusion matrix, with the classes in the given order."""
    order = list(map(list(answers.classes).index, classes))
    counts = curves.confusion(answers)[np.ix_(order, order)]
    side = min(10, 2.6 + 0.36 * len(classes))
    figure, ((axes,),) = grid(1, 1, side + 0.4, side)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.pcolormesh(range(len(classes)), range(len(classes)), shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true", aspect="equal", ylim=(len(classes) - 0.5, -0.5))
    if len(classes) <= 25:
        slanted = {"rotation": 45, "ha": "right"} if max(map(len, classes)) > 3 else {}
        axes.set_xticks(range(len(classes)), map(short, classes), **slanted)
        axes.set_yticks(range(len(classes)), map(short, classes))
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
    return figure
