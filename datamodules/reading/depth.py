"""From stored values to 8 bits, and the limits that every decoder shares."""

import numpy as np

MOST_PIXELS = 250_000_000
USUAL_DEPTHS = (8, 10, 12, 14, 16)


class UnreadableImage(ValueError):
    """The message says why, and never quotes the file's content."""


def check_size(width: int, height: int, frames: int = 1) -> None:
    if width * height > MOST_PIXELS:
        raise UnreadableImage(f"{width}x{height} is over the limit of {MOST_PIXELS:,} pixels; scale it down")
    if frames > 1:
        raise UnreadableImage(f"it holds {frames} frames; save the one to classify as a file of its own")


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / ((white - black) or 1))
    return np.rint(scaled.clip(0, 255, out=scaled)).astype(np.uint8)


def scale_by_depth(values: np.ndarray, stated: int | None, override: int | None) -> np.ndarray:
    """Scale by the override, else by the depth that metadata states, else by the least usual one that fits."""
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise UnreadableImage("it has NaN or infinite pixels; replace them")
    if override:
        if high >= 2**override:
            raise UnreadableImage(f"its values do not fit in {override} bits; raise or remove data.bit_depth")
        return to_bytes(values, 0, 2**override - 1)
    if values.dtype.kind == "f" and low > -0.05 and high < 1.05:  # resampling overshoots [0, 1] a little
        return to_bytes(values, 0, 1)
    if low < 0 or (values.dtype.kind == "f" and high < 16):  # no depth says what black and white are
        return to_bytes(values, low, high)
    depths = [stated] if stated else []
    depth = next((bits for bits in (*depths, *USUAL_DEPTHS) if high < 2**bits), int(high).bit_length())
    return to_bytes(values, 0, 2**depth - 1)
