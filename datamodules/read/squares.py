"""A picture as the square that a model takes, with no more detail than its training pictures had."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

_MOST = 0.9  # of a set's pictures
_ALIKE = 1.25  # A picture that is larger than most by more than this is an exception.
_SHARP = 1.5  # Pictures so many times as large as the square look the same in it, whatever their size.
_BLACK, _MOSTLY = 16, 0.7
_FEWEST = 20  # Fewer pictures may all be square by chance.
_ROUNDING = 0.5  # grey levels


def content_box(width: int, height: int, size: int, mode: str) -> tuple[slice, slice]:
    """The rows and columns of the square that a picture fills: all of them, or its own shape in the centre."""
    sides = (size if mode == "stretch" else max(1, round(size * side / max(width, height))) for side in (height, width))
    rows, columns = (slice((size - side) // 2, (size + side) // 2) for side in sides)
    return rows, columns


def resize(picture: Image.Image, size: int, mode: str, shape: tuple[int, int] | None = None) -> np.ndarray:
    """uint8 [1 or 3, size, size], antialiased. The whole picture is kept, and any margin is black.

    `shape` is the width and the height whose proportions it gets, if not its own.
    """
    rows, columns = content_box(*shape or picture.size, size, mode)
    content = picture.resize((columns.stop - columns.start, rows.stop - rows.start), Image.Resampling.BILINEAR)
    square = np.zeros((len(picture.getbands()), size, size), np.uint8)
    square[:, rows, columns] = np.atleast_3d(np.asarray(content)).transpose(2, 0, 1)
    return square


def largest_usual(sizes: Sequence[float] | np.ndarray) -> float:
    """Returns the largest of the sizes, apart from a few that are far above the rest."""
    values = np.asarray(sizes)
    return float(values[values <= _ALIKE * np.quantile(values, _MOST, method="higher")].max())


def choose_detail(shapes: Sequence[tuple[int, int]], size: int, mode: str) -> list[int]:
    """Returns the width and the height that a set's pictures have at most, or nothing if they are sharp anyway."""
    if not shapes:
        return []
    sides = np.array(shapes).T if mode == "stretch" else [np.max(shapes, 1)] * 2
    detail = [int(largest_usual(along)) for along in sides]
    return detail if min(detail) < _SHARP * size else []


def has_margins(square: np.ndarray) -> bool:
    """Whether two opposite edges of uint8 [channels, size, size] are mostly black."""
    edges = square[:, [0, -1]], square[:, :, [0, -1]]
    return any((lines.max(0) < _BLACK).mean() > _MOSTLY for lines in edges)


def are_squashed(margins: Sequence[bool | None]) -> bool:
    """Whether a set was made square without padding, so that black margins would be new to its model.

    Args:
        margins: Whether each scan has margins, or None if it is not a square picture.
    """
    return len(margins) >= _FEWEST and None not in margins and 2 * sum(map(bool, margins)) < len(margins)


def reduction(shape: tuple[int, int], detail: Sequence[int], mode: str) -> np.ndarray:
    """Returns the factors, of at most 1, for the width and the height of a picture of this shape."""
    factors = np.minimum(1, np.divide(detail, shape)) if detail else np.ones(2)
    return factors if mode == "stretch" else np.full(2, factors.min())


def _is_enlarged(picture: Image.Image, shape: tuple[int, int]) -> bool:
    """Whether `resize` could have made it from a picture of this shape, as it did what a data loader gives."""
    pixels = np.asarray(picture.getchannel(0), np.float32)
    for lines, side in zip((pixels.T, pixels), shape, strict=True):
        if side < len(lines):
            identity = Image.fromarray(np.eye(side, dtype=np.float32))
            basis = np.linalg.qr(np.asarray(identity.resize((side, len(lines)), Image.Resampling.BILINEAR)))[0]
            if (lines - basis @ (basis.T @ lines)).std() < _ROUNDING:
                return True
    return False


def square_of(picture: Image.Image, size: int, mode: str, factors: np.ndarray) -> np.ndarray:
    """Reduces a picture by these factors, and then resizes it as if it had been stored so."""
    width, height = np.rint(factors * picture.size).clip(1).astype(int).tolist()
    if (width, height) == picture.size or (picture.size == (size, size) and _is_enlarged(picture, (width, height))):
        return resize(picture, size, mode)
    return resize(picture.resize((width, height), Image.Resampling.LANCZOS), size, mode, picture.size)
