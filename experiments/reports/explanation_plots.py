"""Figures of explanations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from capsnets.explain.deciding_parts import Part
from capsnets.explain.explanation import overlay
from capsnets.explain.relevance import Level
from capsnets.explain.volumes import Plane
from experiments.reports.canvas import BLUE, ORANGE, PALETTE, PINK, SKY, as_png, grid, legend_below, short, show_image

_PARTS_DRAWN = 5
_PART_COLOURS = ORANGE, SKY, PINK  # These stand out on a dark scan.
_SIDE = 2.9  # inches, of a picture that a person reads


def _overlay(axes: Any, picture: Tensor, heatmap: Tensor, title: str, **style: Any) -> None:
    overlay(axes, picture, heatmap, **style)
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)


def _outline(axes: Any, picture: Tensor, mask: Tensor | None) -> None:
    if mask is not None and mask.any() and not mask.all():
        extent = -0.5, picture.shape[2] - 0.5, -0.5, picture.shape[1] - 0.5
        fine = mask.float().contiguous().kron(torch.ones(3, 3))  # Its line then follows the edges of thick slices.
        axes.contour(fine.numpy(), [0.5], colors="cyan", linewidths=0.8, origin="lower", extent=extent)


@as_png
def heatmaps(
    picture: Tensor,
    maps: Mapping[str, Tensor],
    mask: Tensor | None = None,
    strengths: Sequence[float] | None = None,
    is_signed: bool = False,
) -> Figure:
    width = min(_SIDE, 10 / (1 + len(maps)))
    figure, (row,) = grid(1, 1 + len(maps), width, 0.35 + width * min(1.2, picture.shape[1] / picture.shape[2]))
    show_image(row[0], picture, "Image")
    for axes, (title, heatmap), strength in zip(row[1:], maps.items(), strengths or [1.0] * len(maps), strict=True):
        _overlay(axes, picture, heatmap, title, strength=strength, is_signed=is_signed)
        _outline(axes, picture, mask)
    return figure


@as_png
def planes(slices: Sequence[Plane], is_signed: bool) -> Figure:
    """Draws each slice above its heat map."""
    figure, (plain, marked) = grid(2, len(slices), _SIDE, 0.9 * _SIDE)
    for above, below, plane in zip(plain, marked, slices, strict=True):
        show_image(above, plane.picture[None], plane.name)
        _overlay(below, plane.picture[None], plane.heatmap, "", is_signed=is_signed)
        _outline(below, plane.picture[None], plane.mask)
        above.set_aspect(plane.aspect)
        below.set_aspect(plane.aspect)
    return figure


@as_png
def exhibit(picture: Tensor, heatmap: Tensor, is_signed: bool = False) -> Figure:
    figure, ((plain, marked),) = grid(1, 2, 1.6, 1.6)
    show_image(plain, picture)
    _overlay(marked, picture, heatmap, "", is_signed=is_signed)
    return figure


def _show_patches(axes: Any, patches: Sequence[tuple[str, Tensor]], columns: int, colour: str) -> None:
    """One pair of axes holds the whole row, since many would be slow to lay out."""
    for column, (title, patch) in enumerate(patches):
        left = column + 0.25 * (column > 0)
        axes.imshow(patch.expand(3, -1, -1).permute(1, 2, 0).numpy(), extent=(left, left + 0.92, 0, 0.92))
        style = {"fontsize": 8, "weight": "normal" if column else "bold", "parse_math": False}
        axes.text(left + 0.46, 0.98, short(title, 17), ha="center", va="bottom", **style)
    axes.add_patch(Rectangle((0, 0), 0.92, 0.92, fill=False, color=colour, linewidth=3))
    axes.set(xlim=(-0.1, columns + 0.25), ylim=(-0.04, 1.15))
    axes.axis("off")


@as_png
def deciding_parts(
    image: Tensor, parts: Sequence[Part], similar: Sequence[Sequence[tuple[str, Tensor]]] = ()
) -> Figure:
    """Marks each part on the image, and gives it a row with its patch and any `similar` ones under their titles."""
    columns = 1 + max(map(len, similar), default=0)
    figure = Figure((4.4 + 1.05 * columns, 3.8), layout="constrained")
    places = figure.add_gridspec(len(parts), 2, width_ratios=(3.8, 0.4 + 1.05 * columns))
    show_image(whole := figure.add_subplot(places[:, 0]), image)
    for row, (part, colour) in enumerate(zip(parts, _PART_COLOURS, strict=False)):
        top, left, side = part.box
        whole.add_patch(Rectangle((left - 0.5, top - 0.5), side, side, fill=False, color=colour, linewidth=2))
        patches = [(f"Part {part.number}: {part.effect:+.2f}", part.patch), *(similar[row] if similar else ())]
        _show_patches(figure.add_subplot(places[row, 1]), patches, columns, colour)
    return figure


def _flow_between(level: Level, parent: int, child: int) -> float:
    window, kind = divmod(parent, level.flow.shape[-1])
    return float(level.flow[0, window, level.children[window] == child, kind].sum())


@as_png
def part_whole(image: Tensor, levels: Mapping[str, Level], label: int, name: str) -> Figure:
    """Draws the most relevant capsules of each layer of one image, each with the pixels that it sees."""
    figure, ((axes,),) = grid(1, 1, 7.6, 0.5 + 1.15 * len(levels))
    axes.set(xlim=(-1.1, _PARTS_DRAWN - 0.3), ylim=(-len(levels) - 0.45, 0.1))
    axes.axis("off")
    above = {label: ((_PARTS_DRAWN - 1) / 2, -0.2)}
    axes.text(*above[label], short(name, 30), ha="center", va="bottom", weight="bold")
    for depth, (layer, level) in enumerate(levels.items(), 1):
        _, _, width, types = level.relevance.shape
        relevance, field = level.relevance.flatten(), level.field
        chosen = relevance.argsort(descending=True)[:_PARTS_DRAWN].sort().values.tolist()
        flows = {(p, c): _flow_between(level, p, c) for p in above for c in chosen}
        axes.text(-1.1, -depth, layer, va="center")
        for column, child in enumerate(chosen):
            for parent, (x, y) in above.items():
                thickness = 4 * flows[parent, child] / max(*flows.values(), 1e-20)
                axes.plot([x, column], [y, -depth + 0.3], color=BLUE, alpha=0.6, linewidth=thickness)
            inset = axes.inset_axes((column - 0.3, -depth - 0.3, 0.6, 0.6), transform=axes.transData)
            show_image(inset, image)
            top, left = (index * field.stride + field.core.start - 0.5 for index in divmod(child // types, width))
            side = len(field.core)
            inset.add_patch(Rectangle((left, top), side, side, fill=False, color=ORANGE, linewidth=1.5))
            axes.text(column + 0.27, -depth, f"type {child % types}\n{relevance[child]:.1%}", va="center", fontsize=7)
        above = {child: (column, -depth - 0.3) for column, child in enumerate(chosen)}
    return figure


@as_png
def feature_maps(layers: Mapping[str, Tensor]) -> Figure:
    """Draws each layer's maps, which are [height, width, maps], side by side. NaN is left blank."""
    figure, rows = grid(len(layers), 1, 7.2, 1.4)
    for (axes,), (name, maps) in zip(rows, layers.items(), strict=True):
        scaled = maps / maps.nan_to_num().abs().amax((0, 1)).clamp_min(1e-20)
        spaced = torch.nn.functional.pad(scaled.transpose(1, 2), (0, 1), value=torch.nan)
        axes.imshow(spaced.flatten(1), cmap="viridis", vmin=-1, vmax=1, interpolation="nearest")
        axes.set_title(name, loc="left", fontsize=8)
        axes.axis("off")
    return figure


@as_png
def faithfulness(curves: Mapping[str, tuple[Tensor, Tensor]], unit: str) -> Figure:
    figure, (row,) = grid(1, 2, 5, 3.8, sharey=True)
    for method, pair in curves.items():
        for axes, curve in zip(row, pair, strict=True):
            axes.plot(
                torch.linspace(0, 1, len(curve)), curve, label=method, lw=2.5 if method == "relevance_path" else 1
            )
    row[0].set(title="Deletion: lower is better", xlabel=f"share of {unit} removed", ylabel="probability of the class")
    row[1].set(title="Insertion: higher is better", xlabel=f"share of {unit} restored")
    legend_below(figure, row[0])
    return figure


@as_png
def image_grid(images: Tensor, rows: Sequence[str], titles: Sequence[Sequence[str]]) -> Figure:
    """Draws images [rows, columns, channels, height, width], with `titles` for the first rows."""
    figure, axes = grid(len(rows), images.shape[1], 0.85, 0.8 + 0.25 * len(titles) / len(rows))
    figure.set_figwidth(max(figure.get_figwidth(), 2))
    for index, (row, name) in enumerate(zip(axes, rows, strict=True)):
        for column, panel in enumerate(row):
            show_image(panel, images[index, column], short(titles[index][column], 10) if index < len(titles) else "")
        row[0].set_ylabel(name, fontsize=8)
    return figure


@as_png
def capsule_scatter(points: Tensor, labels: Tensor, classes: Sequence[str], axis: str) -> Figure:
    figure, ((axes,),) = grid(1, 1, 6.5, 5)
    for label in labels.unique().tolist():
        axes.scatter(*points[labels == label].T, 8, PALETTE[label % len(PALETTE)], label=short(classes[label]))
    axes.set(xlabel=f"{axis} 1", ylabel=f"{axis} 2")
    if len(classes) <= 20:
        figure.legend(loc="outside right upper")
    return figure
