"""The boxes that a table draws on its images."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from datamodules.discover.table import Table
from datamodules.discover.words import squeezed
from datamodules.read.label_maps import Box

_CORNERS = list(map(str.split, ["xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom"]))
_SIDES = ("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("width", "height")
_SIZES = ("x", "y", "width", "height"), ("x", "y", "w", "h"), ("left", "top", "width", "height")
_DEPTHS = ("zmin", "zmax"), ("z1", "z2"), ("z0", "z1"), ("startslice", "endslice")
_WRITTEN = re.compile(r"box((?: -?\d+){4}|(?: -?\d+){6})(?: of (\d+)x(\d+))?")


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


def _with_image_size(box: Box, sides: Sequence[float]) -> Box:
    """Images are often reduced after their boxes were drawn. Sides that are the box's own say nothing of that."""
    is_of_box = all(
        abs(side - span) <= 2 for side, span in zip(sides, (box.right - box.left, box.bottom - box.top), strict=False)
    )
    holds_box = all(side + 1 >= end for side, end in zip(sides, (box.right, box.bottom), strict=False))
    return box._replace(drawn_on=tuple(map(round, sides))) if holds_box and not is_of_box and min(sides) >= 1 else box


def boxes_in(table: Table) -> list[Box | None]:
    """Returns each row's box, in pixels. Fractions of the side are no boxes, since they would mark one pixel."""
    corners, depths = _titles(table, _CORNERS), _titles(table, _DEPTHS)
    titles = corners or _titles(table, _SIZES)
    numbers = [_numbers(table, titles, row) for row in range(len(table.lines))]
    if max((max(four) for four in numbers if four), default=0) <= 1:
        return [None] * len(numbers)
    boxes: list[Box | None] = []
    of_image = _titles(table, _SIDES if corners else _SIDES[:-1])
    for row, (left, top, right, bottom) in enumerate(four or [0, 0, 0, 0] for four in numbers):
        right, bottom = (right, bottom) if corners else (left + right, top + bottom)
        sides = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
        first, last = map(round, ends) if (ends := _numbers(table, depths, row)) else (None, None)
        box = Box(*sides, first, last)
        boxes.append(_with_image_size(box, _numbers(table, of_image, row)) if right > left and bottom > top else None)
    return boxes


def _written(box: Box) -> str:
    size = " of {}x{}".format(*box.drawn_on) if box.drawn_on else ""
    return f"box {' '.join(str(side) for side in box[:6] if side is not None)}{size}"


def masks_cell(masks: Iterable[Path], boxes: Iterable[Box]) -> str:
    """Returns the cell of splits.csv."""
    return "|".join([*map(str, masks), *map(_written, boxes)])


def masks_in_cell(cell: str) -> tuple[list[Path], list[Box]]:
    masks, boxes = [], []
    for part in filter(None, cell.split("|")):
        if found := _WRITTEN.fullmatch(part):
            sides, *size = filter(None, found.groups())
            numbers = [*map(int, sides.split()), None, None][:6]
            boxes.append(Box._make([*numbers, 1, tuple(map(int, size))]))
        else:
            masks.append(Path(part))
    return masks, boxes
