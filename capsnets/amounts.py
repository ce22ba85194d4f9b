"""Numbers of any size as text."""

import math


def amount(value: float, error: float | None = None) -> str:
    """Returns a value with three digits, or with as many decimals as its error has."""
    size = abs(value if error is None or not 0 < error < math.inf else 10 * error)
    decimals = 2 - math.floor(math.log10(size)) if 0 < size < math.inf else 0
    return f"{value:.{max(0, decimals)}f}"
