"""Heat maps beside their images, for a notebook or a file."""

import io
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import Tensor

from datamodules.load.stream import describe_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN = 12
_IN_A_ROW = 3


def overlay(axes: Any, picture: Tensor, heatmap: Tensor) -> None:
    """The positive part of a map, stretched over a darkened picture."""
    axes.imshow(0.7 * picture.mean(0).numpy(), cmap="gray", vmin=0, vmax=1)
    heat = heatmap.relu()
    heat = (heat / heat.flatten().quantile(0.995).clamp_min(1e-20)).clamp(max=1)
    extent = -0.5, picture.shape[2] - 0.5, picture.shape[1] - 0.5, -0.5
    alpha = 0.85 * heat.sqrt().numpy()
    axes.imshow(
        heat.numpy(), cmap="inferno", vmin=-0.2, vmax=1.05, alpha=alpha, extent=extent, interpolation="bilinear"
    )


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `Predictor.explain` returns. It shows itself in a notebook."""

    pictures: list[Tensor]  # each [channels, height, width] in [0, 1], in the file's own shape
    heatmaps: list[Tensor]  # each in that shape, at the model's resolution; positive values speak for the target
    targets: list[str]  # the class that each map explains
    predictions: pd.DataFrame
    method: str
    describe_answer: Callable[[Mapping[str, Any]], str]

    def __len__(self) -> int:
        return len(self.heatmaps)

    def __repr__(self) -> str:
        return f"Heat maps by {self.method}:\n{self.predictions[['path', 'prediction', 'confidence']]}"

    def figure(self) -> "Figure":
        """The first twelve images, each beside its heat map."""
        from matplotlib.figure import Figure

        count = min(len(self), _MOST_DRAWN)
        columns, rows = min(count, _IN_A_ROW), -(-count // _IN_A_ROW)
        figure = Figure((5.2 * columns, 3 * rows), layout="constrained")
        for index, answer in enumerate(self.predictions.head(count).to_dict("records")):
            plain, marked = (figure.add_subplot(rows, 2 * columns, 2 * index + place) for place in (1, 2))
            plain.imshow(self.pictures[index].expand(3, -1, -1).permute(1, 2, 0).numpy())
            overlay(marked, self.pictures[index], self.heatmaps[index])
            lines = (line for say in (self.describe_answer, describe_frame) for line in textwrap.wrap(say(answer), 32))
            said = "\n".join([Path(answer["path"]).name, *lines])
            for axes, title in (plain, said), (marked, f"What speaks for\n{self.targets[index]}"):
                axes.set_title(title, fontsize=10, parse_math=False)
                axes.axis("off")
        return figure

    def save(self, path: str | Path) -> None:
        """Write the figure, in the format that the suffix names."""
        self.figure().savefig(path)

    def _repr_png_(self) -> bytes:
        self.figure().savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()
