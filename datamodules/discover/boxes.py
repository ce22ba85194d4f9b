"""The boxes that a table draws on its images."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from datamodules.discover.table import Table
from datamodules.discover.words import squeezed
from datamodules.read.label_maps import Box

_CORNERS = ("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("x0", "y0", "x1", "y1")
_CORNERS += (("left", "top", "right", "bottom"),)  # type: ignore[assignment]
_SIZES = ("x", "y", "width", "height"), ("x", "y", "w", "h"), ("left", "top", "width", "height")
_DEPTHS = ("zmin", "zmax"), ("z1", "z2"), ("z0", "z1"), ("startslice", "endslice")
_WRITTEN = "box "


def _titles(table: Table, forms: Iterable[Sequence[str]]) -> list[str]:
    known = {squeezed(title).removeprefix("bbox").removeprefix("box"): title for title in table.columns}
    return next(([known[name] for name in form] for form in forms if known.keys() >= set(form)), [])


def _numbers(table: Table, titles: Sequence[str], row: int) -> list[float]:
    """Returns nothing unless every cell is a number."""
    try:
        numbers = [float(table.columns[title][row]) for title in titles]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def boxes_in(table: Table) -> list[Box | None]:
    """Returns each row's box, in pixels. Fractions of the side are no boxes, since they would mark one pixel."""
    corners, depths = _titles(table, _CORNERS), _titles(table, _DEPTHS)
    titles = corners or _titles(table, _SIZES)
    numbers = [_numbers(table, titles, row) for row in range(len(table.lines))]
    if max((max(four) for four in numbers if four), default=0) <= 1:
        return [None] * len(numbers)
    boxes: list[Box | None] = []
    for row, (left, top, right, bottom) in enumerate(four or [0, 0, 0, 0] for four in numbers):
        right, bottom = (right, bottom) if corners else (left + right, top + bottom)
        sides = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
        boxes.append(Box(*sides, *map(round, _numbers(table, depths, row))) if right > left and bottom > top else None)
    return boxes


def masks_cell(masks: Iterable[Path], boxes: Iterable[Box]) -> str:
    """Returns the cell of splits.csv."""
    written = (_WRITTEN + " ".join(str(side) for side in box[:6] if side is not None) for box in boxes)
    return "|".join([*map(str, masks), *written])


def masks_in_cell(cell: str) -> tuple[list[Path], list[Box]]:
    masks, boxes = [], []
    for part in filter(None, cell.split("|")):
        sides = part.removeprefix(_WRITTEN).split()
        if part.startswith(_WRITTEN) and len(sides) in (4, 6) and all(side.lstrip("-").isdecimal() for side in sides):
            boxes.append(Box(*map(int, sides)))
        else:
            masks.append(Path(part))
    return masks, boxes
