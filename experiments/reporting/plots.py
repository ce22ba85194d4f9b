"""Figures of training and evaluation."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from capsnets.metrics import CALIBRATION_BINS
from experiments.reporting.canvas import BLUE, GREY, ORANGE, PALETTE, as_png, grid, short, show_image

History = Sequence[Mapping[str, float]]
_MOST_CLASSES_DRAWN = 12


@as_png
def curves(histories: Mapping[str, Sequence[History]]) -> Figure:
    """One colour for each label and one line for each of its seeds."""
    figure, ((accuracy, loss),) = grid(1, 2, 5, 3.3)
    for index, (label, seeds) in enumerate(histories.items()):
        for seed, history in enumerate(seeds):
            epochs, colour = [row["epoch"] for row in history], PALETTE[index % len(PALETTE)]
            for axes, train, val in (accuracy, "train/accuracy", "val/accuracy"), (loss, "train/loss", "val/nll"):
                name = None if seed else short(label, 44)
                axes.plot(epochs, [row[val] for row in history], ".-", color=colour, label=name)
                axes.plot(epochs, [row[train] for row in history], "--", marker="x", ms=3, color=colour, alpha=0.5)
    accuracy.set(xlabel="epoch", title="Accuracy: validation (solid), training (dashed)")
    loss.set(xlabel="epoch", title="Validation NLL (solid), training loss (dashed)")
    accuracy.legend(fontsize=8)
    return figure


@as_png
def confusion(counts: Tensor, classes: Sequence[str]) -> Figure:
    side = min(10, 2.6 + 0.36 * len(classes))
    figure, ((axes,),) = grid(1, 1, side + 0.4, side)
    shares = counts / counts.sum(1, keepdim=True).clamp_min(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(classes) <= 25:
        axes.set_xticks(range(len(classes)), map(short, classes), rotation=45, ha="right")
        axes.set_yticks(range(len(classes)), map(short, classes))
        for row, column in counts.nonzero().tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, int(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    axes.set(xlabel="predicted", ylabel="true")
    return figure


@as_png
def reliability(probabilities: Mapping[str, Tensor], labels: Tensor, risk: Tensor) -> Figure:
    figure, ((diagram, selective),) = grid(1, 2, 5, 3.6)
    diagram.plot([0, 1], [0, 1], ":", color=GREY)
    for (name, values), colour in zip(probabilities.items(), (ORANGE, BLUE), strict=True):
        confidence, predicted = values.max(1)
        bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
        counts = bins.bincount()
        x, y = (bins.bincount(v.float())[counts > 0] / counts[counts > 0] for v in (confidence, predicted == labels))
        diagram.plot(x, y, color=colour, label=name, linewidth=1)
        diagram.scatter(x, y, 4 + 150 * (counts[counts > 0] / len(labels)).sqrt(), color=colour)
    diagram.set(xlabel="confidence", ylabel="accuracy", title="Reliability")
    diagram.legend()
    selective.plot(torch.arange(1, len(risk) + 1) / len(risk), risk)
    selective.set(
        xlabel="share of images answered, most confident first", ylabel="error rate", title="Risk and coverage"
    )
    return figure


@as_png
def histograms(panels: Mapping[str, Mapping[str, Tensor]], threshold: float | None = None) -> Figure:
    """A panel for each quantity and an outline for each set of images; `threshold` is marked in the last panel."""
    figure, (row,) = grid(1, len(panels), 10 / len(panels), 2.8)
    for axes, (title, sets) in zip(row, panels.items(), strict=True):
        values = torch.cat(list(sets.values()))
        low, high = float(values.min()), float(values.quantile(0.995))
        for name, value in sets.items():
            shares = torch.full((len(value),), 1 / len(value))
            axes.hist(
                value.double().clamp(max=high).numpy(),
                bins=30,
                range=(low, max(high, low + 1e-3)),
                weights=shares.numpy(),
                histtype="step",
                label=short(name),
            )
        axes.set(title=title)
    if threshold is not None:
        row[-1].axvline(threshold, color="black", linestyle=":", label="threshold")
    row[0].set(ylabel="share of images")
    figure.legend(*row[-1].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


@as_png
def robustness(results: Mapping[str, Mapping[float, Mapping[str, float]]], units: Mapping[str, str]) -> Figure:
    figure, axes = grid(2, len(results), 2.55, 2.3, sharey="row", sharex="col")
    for (top, bottom), (kind, levels) in zip(axes.T, results.items(), strict=True):
        for panel, names in (top, ("accuracy", "flagged")), (bottom, ("aleatoric", "epistemic")):
            for name in names:
                panel.plot(list(levels), [values[name] for values in levels.values()], ".-", label=name)
        top.set(title=kind, ylim=(-0.02, 1.02))
        bottom.set(xlabel=units[kind])
    for panel, unit in zip(axes[:, 0], ("share of images", "nats"), strict=True):
        panel.set(ylabel=unit)
        panel.legend()
    return figure


@as_png
def spreads(images: Tensor, titles: Sequence[str], samples: Mapping[str, Tensor], classes: Sequence[str]) -> Figure:
    """A row for each image: for each model, a bar for the mean probability and a dot for each sample."""
    figure, axes = grid(len(images), 1 + len(samples), 3.3, 1.7, width_ratios=[1, *[2.4] * len(samples)])
    for index, (row, image, title) in enumerate(zip(axes, images, titles, strict=True)):
        show_image(row[0], image, short(title, 24))
        best = next(iter(samples.values()))[:, index].mean(0).argsort(descending=True)
        shown = best[:_MOST_CLASSES_DRAWN].sort().values
        for panel, (name, probabilities) in zip(row[1:], samples.items(), strict=True):
            drawn, places = probabilities[:, index, shown], torch.arange(len(shown))
            panel.bar(places, drawn.mean(0), color=BLUE, alpha=0.35)
            jitter = torch.linspace(-0.3, 0.3, len(drawn))[:, None] if len(drawn) > 1 else torch.zeros(1, 1)
            panel.scatter(places + jitter, drawn, 3, color=BLUE)
            panel.set_xticks(places, [short(classes[k], 10) for k in shown], rotation=35, ha="right", fontsize=7)
            panel.set(ylim=(0, 1.04), title="" if index else name)
    return figure
