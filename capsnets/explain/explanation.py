"""Heat maps beside their images, for a notebook or a file."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from capsnets.explain.deciding_parts import Part
from capsnets.explain.volumes import SliceMaps, file_names
from capsnets.targets.base import Target
from datamodules.load.stream import describe_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN = 12
_IN_A_ROW = 3


def overlay(axes: Any, picture: Tensor, heatmap: Tensor, strength: float = 1.0, is_signed: bool = False) -> None:
    """Stretches a map over a darkened picture. Its peak has this `strength`, and only a signed map shows both signs."""
    axes.imshow(0.75 * picture.mean(0).numpy(), cmap="gray", vmin=0, vmax=1)
    heat = heatmap if is_signed else heatmap.relu()
    # A few stray pixels must not set the scale, and a lesion in one of many slices must not be saturated.
    peak = max(heat.abs().flatten().quantile(0.999), heat.abs().max() / 3, torch.tensor(1e-20))
    heat = strength * (heat / peak).clamp(-1, 1)
    extent = -0.5, picture.shape[2] - 0.5, picture.shape[1] - 0.5, -0.5
    colours = (
        {"cmap": "bwr", "vmin": -0.5, "vmax": 0.5} if is_signed else {"cmap": "inferno", "vmin": -0.3, "vmax": 1.1}
    )
    alpha = 0.7 * (1.5 * heat.abs()).clamp(max=1).numpy()
    axes.imshow(heat.numpy(), alpha=alpha, extent=extent, interpolation="bilinear", **colours)


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `Predictor.explain` returns. It shows itself in a notebook."""

    pictures: list[Tensor]  # each [channels, height, width] in [0, 1], in the file's own shape
    heatmaps: list[Tensor]  # each in that shape, at the model's resolution; positive values speak for the target
    targets: list[str]  # the class that each map explains
    predictions: pd.DataFrame
    method: str
    target: Target
    slices: Sequence[SliceMaps | None]  # the maps of all slices, for each sample that has a volume
    parts: Sequence[Sequence[Part]]  # the learned parts that decided each sample, if the model has such parts

    def __len__(self) -> int:
        return len(self.heatmaps)

    def __repr__(self) -> str:
        return f"Heat maps by {self.method}:\n{self.predictions.filter(['path', 'prediction', 'confidence'])}"

    def figure(self) -> "Figure":
        """The first twelve images, each beside its heat map."""
        from matplotlib.figure import Figure

        count = min(len(self), _MOST_DRAWN)
        columns, rows = min(count, _IN_A_ROW), -(-count // _IN_A_ROW)
        figure = Figure((5.2 * columns, 3 * rows), layout="constrained")
        for index, answer in enumerate(self.predictions.head(count).to_dict("records")):
            plain, marked = (figure.add_subplot(rows, 2 * columns, 2 * index + place) for place in (1, 2))
            plain.imshow(self.pictures[index].expand(3, -1, -1).permute(1, 2, 0).numpy())
            overlay(marked, self.pictures[index], self.heatmaps[index], is_signed=self.target.is_signed)
            lines = (
                line for say in (self.target.describe_answer, describe_frame) for line in textwrap.wrap(say(answer), 32)
            )
            said = "\n".join([Path(answer["path"]).name, *lines])
            shows = textwrap.fill(self.target.describe_heatmap(self.targets[index]), 32)
            for axes, title in (plain, said), (marked, shows[0].upper() + shows[1:]):
                axes.set_title(title, fontsize=10, parse_math=False)
                axes.axis("off")
        return figure

    def save(self, path: str | Path) -> None:
        """Write the figure, in the format that the suffix names."""
        self.figure().savefig(path)

    def volumes(self) -> Iterator[tuple[str, Any]]:
        """Yield a file's name and a nibabel image for each volume: its heat map on the scan's own grid."""
        names_in = cache(file_names)
        for slices in filter(None, self.slices):
            yield from ((names_in(slices.manifest)[row], image) for row, image in slices.images())

    def save_volumes(self, folder: str | Path) -> list[Path]:
        """Write each of the `volumes` as a NIfTI file, and return the files."""
        if not any(self.slices):
            raise ValueError("None of these scans is a volume. Use save for a figure, or take the heatmaps.")
        names_in, folder = cache(file_names), Path(folder).expanduser()
        saved = (slices.save(folder, names_in(slices.manifest)) for slices in filter(None, self.slices))
        return [file for files in saved for file in files.values()]

    def _repr_png_(self) -> bytes:
        self.figure().savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()
