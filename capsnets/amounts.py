"""Numbers of any size as text."""

import math


def decimals_of(size: float) -> int:
    """Returns how many decimals give a number of this size three digits."""
    return max(0, 2 - math.floor(math.log10(abs(size)))) if 0 < abs(size) < math.inf else 0


def amount(value: float, error: float | None = None) -> str:
    """Returns a value with three digits, or with as many decimals as give its error two."""
    return f"{value:.{decimals_of(10 * error if error and error < math.inf else value)}f}"
