"""The keys of a score's interval in metrics.json."""

from collections.abc import Container, Mapping
from typing import Any

_ENDS = "_low", "_high"
_ENDS_APART = "/ci_low", "/ci_high"  # of a name such as `A`, where `A_low` or `A_high` has scores too


def with_ends(scores: Mapping[str, float], intervals: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    """Returns the scores and the ends of their intervals. No end takes the key of a score."""
    metrics = dict(scores)
    for key, interval in intervals.items():
        ends = _ENDS_APART if any(key + end in scores for end in _ENDS) else _ENDS
        metrics |= {key + end: float(value) for end, value in zip(ends, interval, strict=True)}
    return metrics


def interval_keys(metrics: Container[Any], key: str) -> list[str]:
    """Returns the keys of the lower and the upper end."""
    return [key + end for end in (_ENDS_APART if key + _ENDS_APART[0] in metrics else _ENDS)]
