"""What all figures share."""

import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from torch import Tensor

from experiments.console import printable

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#e69f00", "#009e73", "#8a93a3"
PALETTE = [BLUE, ORANGE, GREEN, "#cc79a7", "#d55e00", "#56b4e9", "#333333", "#999933", "#882255", GREY]
_STYLE: Any = {
    "text.parse_math": False,  # a class may be called $5
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "legend.frameon": False,
}
Arguments = ParamSpec("Arguments")


def as_png(draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    @wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> bytes:
        buffer = io.BytesIO()
        with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs
            draw(*args, **kwargs).savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()

    return render


def grid(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, Any]:
    """A figure, and its axes [rows, columns] of `width` x `height` inches each."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def short(name: str, most: int = 18) -> str:
    name = printable(name)
    return name if len(name) <= most else f"{name[: most - 1]}…"


def show_image(axes: Any, image: Tensor, title: str = "") -> None:
    """Floats [channels, height, width] in [0, 1]."""
    axes.imshow(image.permute(1, 2, 0).squeeze(-1).clamp(0, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)
