"""What all figures share."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from torch import Tensor

from datamodules.progress import printable

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#e69f00", "#009e73", "#8a93a3"
PINK, SKY = "#cc79a7", "#56b4e9"
PALETTE = [BLUE, ORANGE, GREEN, PINK, "#d55e00", SKY, "#333333", "#999933", "#882255", GREY]
_STYLE: Any = {
    "text.parse_math": False,  # a class may be called $5
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}
Arguments = ParamSpec("Arguments")


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs
        yield


class Drawing(NamedTuple):
    """This figure is for a paper, so it can be rendered in several formats."""

    figure: Figure

    def render(self, format: str = "png") -> bytes:
        buffer = io.BytesIO()
        with _styled():
            self.figure.savefig(buffer, format=format, dpi=100)
        return buffer.getvalue()


def as_drawing(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Drawing]:
    @wraps(draw)
    def styled(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Drawing:
        with _styled():
            return Drawing(draw(*args, **kwargs))

    return styled


def as_png(draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    @wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> bytes:
        return as_drawing(draw)(*args, **kwargs).render()

    return render


def legend_below(figure: Figure, axes: Any, columns: int = 4) -> None:
    """Puts the legend outside the panels, where it can cover no curve."""
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns)


def grid(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, Any]:
    """Returns a figure, and its axes [rows, columns] of `width` x `height` inches each."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def short(name: str, most: int = 18) -> str:
    name = printable(name).replace("_", "\N{ZERO WIDTH SPACE}_", int(name.startswith("_")))  # a legend hides such names
    return name if len(name) <= most else f"{name[: most - 1]}…"


def show_image(axes: Any, image: Tensor, title: str = "") -> None:
    """Draws floats [channels, height, width] in [0, 1]."""
    axes.imshow(image.permute(1, 2, 0).squeeze(-1).clamp(0, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)
