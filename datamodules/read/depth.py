"""From stored values to 8 bits, and the limits that every decoder shares."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

MOST_PIXELS = 250_000_000
USUAL_DEPTHS = (8, 10, 12, 14, 16)
STRIP_PIXELS = 2**20  # a large picture is converted in strips, so that no step holds a wider copy of all of it
_FLOAT_WHITE = 1.05  # resampling overshoots [0, 1] a little
_NEARLY_BLACK = 4  # bits too few, which leave 16 grey levels
_FEW = 0.05  # of a picture's pixels, or of a set's files


class UnreadableImage(ValueError):
    """The message says why, and never quotes the file's content."""


class SeveralFrames(UnreadableImage):
    """The file is a stack or a clip, where one picture was expected."""


def check_size(width: int, height: int, frames: int = 1) -> None:
    if width * height > MOST_PIXELS:
        raise UnreadableImage(f"{width}x{height} is over the limit of {MOST_PIXELS:,} pixels; scale it down")
    if frames > 1:
        raise SeveralFrames(f"it holds {frames} frames, where one picture is needed; save that as a file of its own")


def in_strips(convert: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """`convert(values)`, for a function that turns each value into a byte by itself."""
    order = np.argsort(np.abs(values.strides))[::-1]  # Strips across the order in memory take many times as long.
    values = values.transpose(order)
    result = np.empty(values.shape, np.uint8)
    rows = max(1, STRIP_PIXELS * len(values) // max(1, values.size))
    for top in range(0, len(values), rows):
        result[top : top + rows] = convert(values[top : top + rows])
    return result.transpose(order.argsort())


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    gain = np.float32(255 / ((white - black) or 1))
    return in_strips(
        lambda strip: np.rint(((strip.astype(np.float32) - np.float32(black)) * gain).clip(0, 255)), values
    )


def finite_range(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if np.isfinite([low, high]).all():
        return low, high
    if not (is_finite := np.isfinite(values)).any():
        raise UnreadableImage("all its values are NaN or infinite; remove it or export it again")
    return float(values.min(where=is_finite, initial=np.inf)), float(values.max(where=is_finite, initial=-np.inf))


def least_depth(greatest: float) -> int:
    return next((bits for bits in USUAL_DEPTHS if greatest < 2**bits), int(greatest).bit_length())


def _white(values: np.ndarray, low: float, high: float) -> float:
    """The greatest value, apart from hot pixels and burnt-in marks that lie beyond the depth of all the rest.

    A bright part of the scan itself fades into the rest, and is seldom of one brightness. It counts.
    """
    white = high
    limits = [*([_FLOAT_WHITE] if values.dtype.kind == "f" else []), *(2**bits for bits in USUAL_DEPTHS)]
    for limit in sorted((limit for limit in limits if low < limit <= high), reverse=True):
        count = np.count_nonzero(values >= limit)
        if count > max(1, _FEW * values.size):
            break
        beyond = values[values >= limit]
        stand_apart = np.mean(beyond < 2 * limit) < 1 / 3
        are_hot = count <= max(1, values.size // (1_000 if stand_apart else 10_000))
        are_mark = (
            stand_apart and np.mean(beyond > 0.95 * high) >= 0.1 and count <= _FEW * np.count_nonzero(values > low)
        )
        if are_hot or are_mark:
            white = float(values.max(where=values < limit, initial=values.min()))
    return white


def _depths(needed: Iterable[int]) -> np.ndarray:
    return np.sort([int(bits) for bits in needed if bits])


def guess_depth(needed: Iterable[int]) -> int | None:
    """Returns the depth to read a set at. A few far deeper files do not count, and are read at their own depth.

    Args:
        needed: The least depth that holds each file, or zero where there is nothing to guess.
    """
    if not len(depths := _depths(needed)):
        return None
    usual = depths[-1 - int(_FEW * len(depths))]
    return int(depths[depths < usual + _NEARLY_BLACK].max())


def darkness_fault(needed: Iterable[int], guessed: int | None) -> str | None:
    """What to tell the user if the `guessed` depth leaves many files nearly black. Only they can know why."""
    depths, guessed = _depths(needed), guessed or 0
    few = max(1, int(_FEW * len(depths)))
    dark = np.count_nonzero(depths <= guessed - _NEARLY_BLACK)
    between = np.count_nonzero(depths < guessed) - dark  # as when the slices of a series fade towards its ends
    if dark <= (max(few, len(depths) // 2) if between > few else few):
        return None
    return (
        f"Of {len(depths):,} images that state no bit depth, {dark:,} are nearly black when read as {guessed}-bit "
        f"images. If they come from another device, pass data.guessed_depth={depths[few]}. If they really are that "
        f"dark, pass data.bit_depth={max(guessed, depths[-1])}."
    )


@dataclass
class Scaler:
    """Scales one file's values to bytes, and keeps what it learned of the file's depth."""

    override: int | None = None
    guessed: int | None = None  # the whole set's
    window: Sequence[float] = ()
    by_values: Callable[[np.ndarray], np.ndarray | None] | None = None  # the set's grey scale, if it has one
    in_suv: bool = False  # whether a slice of PET with no window is shown by its SUV
    bits: int = 8  # that the file's values were taken to have
    needed: int = 0  # the least that hold them, if the depth had to be guessed

    def white(self, values: np.ndarray, low: float, high: float) -> float:
        return _white(values, low, high)

    def __call__(self, values: np.ndarray, stated: int | None = None) -> np.ndarray:
        """Follows the window, the override, the set's grey scale, the stated depth or the guess, in that order."""
        self.bits = 8 * values.itemsize
        if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
            outside = ~np.isfinite(values)
            greys = self(np.where(outside, finite_range(values)[0], values), stated)
            greys[outside] = 0
            return greys
        if self.window and values.itemsize > 1:
            return to_bytes(values, *self.window)
        may_have_units = values.dtype.kind in "if" and values.itemsize > 1 and not self.override
        if may_have_units and self.by_values and (shown := self.by_values(values)) is not None:
            return shown
        low = float(values.min())
        high = self.white(values, low, float(values.max()))
        is_float = values.dtype.kind == "f"
        if self.override:
            if high >= 2**self.override:
                raise UnreadableImage(f"its values do not fit in {self.override} bits; raise or remove data.bit_depth")
            self.bits = self.override
        elif is_float and low > -0.05 and high < _FLOAT_WHITE:
            return to_bytes(values, 0, 1)
        elif low < 0 or (is_float and high < 16):  # no depth says what black and white are
            return to_bytes(values, low, high)
        elif stated and high < 2**stated:
            self.bits = stated
        else:
            self.needed = least_depth(high)
            self.bits = max(self.needed, self.guessed or 0)
        return to_bytes(values, 0, 2**self.bits - 1)
