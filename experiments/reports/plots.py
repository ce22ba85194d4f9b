"""Figures of training and evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from experiments.reports.canvas import BLUE, PALETTE, as_png, grid, legend_below, short, show_image

History = Sequence[Mapping[str, float]]
_MOST_CLASSES_DRAWN = 12
_CURVES = {
    "accuracy": "Accuracy: validation (solid), training (dashed)",
    "auroc": "Validation AUROC",
    "mae": "Validation MAE",
}


@as_png
def curves(histories: Mapping[str, Sequence[History]]) -> Figure:
    """Draws a line for each seed, in one colour for each label."""
    figure, ((accuracy, loss),) = grid(1, 2, 5, 3.5 + 0.1 * len(histories))
    rows = (row for seeds in histories.values() for history in seeds for row in history)
    logged = {key for row in rows for key in row}
    score = next((score for score in _CURVES if f"val/{score}" in logged), "auroc")
    for index, (label, seeds) in enumerate(histories.items()):
        for seed, history in enumerate(seeds):
            epochs, colour = [row["epoch"] for row in history], PALETTE[index % len(PALETTE)]
            for axes, train, val in (accuracy, f"train/{score}", f"val/{score}"), (loss, "train/loss", "val/nll"):
                name = None if seed else short(label, 44)
                axes.plot(epochs, [row.get(val) for row in history], ".-", color=colour, label=name)
                axes.plot(epochs, [row.get(train) for row in history], "--", marker="x", ms=3, color=colour, alpha=0.5)
    accuracy.set(xlabel="epoch", title=_CURVES[score])
    loss.set(xlabel="epoch", title="Validation NLL (solid), training loss (dashed)")
    legend_below(figure, accuracy, 2)
    return figure


@as_png
def histograms(panels: Mapping[str, Mapping[str, np.ndarray]], threshold: float | None = None) -> Figure:
    """Draws a panel for each quantity, with an outline for each set of images. The last marks `threshold`."""
    figure, (row,) = grid(1, len(panels), 10 / len(panels), 2.8)
    for axes, (title, sets) in zip(row, panels.items(), strict=True):
        low, high = np.quantile(np.concatenate(list(sets.values())), [0, 0.995]).tolist()
        for name, values in sets.items():
            shares = np.full(len(values), 1 / len(values))
            span = low, max(high, low + 1e-3)
            axes.hist(
                values.astype(float).clip(max=high), 30, range=span, weights=shares, histtype="step", label=short(name)
            )
        axes.set(title=title)
    if threshold is not None:
        row[-1].axvline(threshold, color="black", linestyle=":", label="threshold")
    row[0].set(ylabel="share of images")
    figure.legend(*row[-1].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


@as_png
def robustness(results: Mapping[str, Mapping[float, Mapping[str, float]]], units: Mapping[str, str]) -> Figure:
    figure, axes = grid(2, len(results), min(2.55, 10.4 / len(results)), 2.4, sharey="row", sharex="col")
    for (top, bottom), (kind, levels) in zip(axes.T, results.items(), strict=True):
        for panel, name, colour in zip((top, top, bottom, bottom), levels[0], PALETTE, strict=False):
            panel.plot(list(levels), [values[name] for values in levels.values()], ".-", color=colour, label=name)
        top.set(title=kind, ylim=(-0.02, 1.02))
        bottom.set(xlabel=units[kind])
    for panel, unit in zip(axes[:, 0], ("share", "uncertainty"), strict=True):
        panel.set(ylabel=unit)
    figure.legend(handles=[*axes[0, 0].lines, *axes[1, 0].lines], loc="outside lower center", ncols=4)
    return figure


@as_png
def spreads(images: Tensor, titles: Sequence[str], samples: Mapping[str, Tensor], classes: Sequence[str]) -> Figure:
    """Draws a row for each image. Each model has a bar for the mean probability and a dot for each draw."""
    figure, axes = grid(len(images), 1 + len(samples), 3.3, 1.7, width_ratios=[1, *[2.4] * len(samples)])
    for index, (row, image, title) in enumerate(zip(axes, images, titles, strict=True)):
        show_image(row[0], image, short(title, 24))
        best = next(iter(samples.values()))[:, index].mean(0).argsort(descending=True)
        shown = best[:_MOST_CLASSES_DRAWN].sort().values
        for panel, (name, probabilities) in zip(row[1:], samples.items(), strict=True):
            drawn, positions = probabilities[:, index, shown], torch.arange(len(shown))
            panel.bar(positions, drawn.mean(0), color=BLUE, alpha=0.35)
            jitter = torch.linspace(-0.3, 0.3, len(drawn))[:, None] if len(drawn) > 1 else torch.zeros(1, 1)
            panel.scatter(positions + jitter, drawn, 3, color=BLUE)
            panel.set_xticks(positions, [short(classes[k], 10) for k in shown], rotation=35, ha="right", fontsize=7)
            panel.set(ylim=(0, 1.04), title="" if index else name)
    return figure
