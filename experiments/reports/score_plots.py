"""Figures of predictions tables, fit for a paper. Each takes a table for each model, or for each stage of one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from capsnets.evaluation import curves
from capsnets.evaluation.table import classes_of, labels_of
from experiments.reports.canvas import GREY, as_drawing, grid, legend_below, short

Tables = Mapping[str, pd.DataFrame]
ROC_DOT = "A dot marks the decisions in use."
_MOST_PANELS = 8
_PANELS_IN_A_ROW = 4


def curve_classes(table: pd.DataFrame) -> list[str]:
    """Those that have a curve, which needs images of the class and of others; at most the commonest few."""
    counts = np.bincount(labels_of(table), minlength=len(classes_of(table)))
    drawn = [k for k in np.argsort(-counts, kind="stable")[:_MOST_PANELS] if 0 < counts[k] < len(table)]
    return [classes_of(table)[k] for k in sorted(drawn)]


def curves_caption(table: pd.DataFrame) -> str:
    is_cut = len(set(labels_of(table))) > _MOST_PANELS
    classes = f"Each of the {_MOST_PANELS} commonest classes" if is_cut else "Each class"
    return f"{classes} against the rest. The dotted line is chance."


def _panels(table: pd.DataFrame) -> tuple[Figure, dict[str, Any]]:
    classes = curve_classes(table)
    columns = min(len(classes), _PANELS_IN_A_ROW)
    rows = -(-len(classes) // columns)
    side = min(3.2, 10 / columns)
    figure, axes = grid(rows, columns, side, side + 0.4 / rows, sharex=True, sharey=True)
    for panel in axes.flat[len(classes) :]:
        panel.remove()
    for panel, name in zip(axes.flat, classes, strict=False):
        panel.set(title=short(name, 28), xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return figure, dict(zip(classes, axes.flat, strict=False))


def _threshold(tables: Tables) -> str:
    if "threshold" not in next(iter(tables.values())):
        return "most probable class"
    ends = pd.concat([table["threshold"] for table in tables.values()]).agg(["min", "max"])
    return "threshold " + " to ".join(dict.fromkeys(f"{end:.3g}" for end in ends))


@as_drawing
def roc(tables: Tables) -> Figure:
    figure, panels = _panels(next(iter(tables.values())))
    for positive, axes in panels.items():
        axes.plot([0, 1], [0, 1], ":", color=GREY)
        for name, table in tables.items():
            curve = curves.roc_curve(table, positive)
            (line,) = axes.plot(1 - curve["specificity"], curve["sensitivity"], label=short(name, 30), linewidth=1.3)
            is_true, is_called = (
                labels_of(table, own) == classes_of(table).index(positive) for own in ("label", "prediction")
            )
            axes.plot(is_called[~is_true].mean(), is_called[is_true].mean(), "o", color=line.get_color(), markersize=5)
        axes.text(1, 0, f"dot: {_threshold(tables)}", ha="right", va="bottom", fontsize=8)
        axes.set(xlabel="1 - specificity", ylabel="sensitivity")
        axes.label_outer()
    legend_below(figure, axes)
    return figure


@as_drawing
def precision_recall(tables: Tables) -> Figure:
    first = next(iter(tables.values()))
    figure, panels = _panels(first)
    for positive, axes in panels.items():
        axes.axhline((first["label"] == positive).mean(), linestyle=":", color=GREY)
        for name, table in tables.items():
            curve = curves.precision_recall_curve(table, positive)
            axes.step(curve["recall"], curve["precision"], where="post", label=short(name, 30), linewidth=1.3)
        axes.set(xlabel="recall (sensitivity)", ylabel="precision (PPV)")
        axes.label_outer()
    legend_below(figure, axes)
    return figure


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
        xlabel="share of images answered, most confident first", ylabel="error rate", title="Risk and coverage"
    )
    legend_below(figure, diagram)
    return figure


@as_drawing
def confusion(table: pd.DataFrame) -> Figure:
    classes = classes_of(table)
    counts = curves.confusion(table)
    side = min(10, 2.6 + 0.36 * len(classes))
    figure, ((axes,),) = grid(1, 1, side + 0.4, side)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.pcolormesh(range(len(classes)), range(len(classes)), shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true", aspect="equal", ylim=(len(classes) - 0.5, -0.5))
    if len(classes) <= 25:
        axes.set_xticks(range(len(classes)), map(short, classes), rotation=45, ha="right")
        axes.set_yticks(range(len(classes)), map(short, classes))
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
    return figure
