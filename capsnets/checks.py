"""Checks on arguments that come from users, with messages that name the cure."""

import difflib
import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        close = difflib.get_close_matches(str(value), list(choices), n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.{hint}")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_counts(name: str, values: object, meaning: Sequence[str]) -> None:
    if not isinstance(values, Sequence) or len(values) != len(meaning):
        raise ValueError(f"{name} must be {len(meaning)} numbers ({', '.join(meaning)}), not {values!r}.")
    for value in values:
        require_count(f"each of {name}", value)


def require_number(
    name: str, value: object, *, above: float = -math.inf, least: float = -math.inf, below: float = math.inf
) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (above < float(value) < below and float(value) >= least)
    ):
        limits = {"above": above, "of at least": least, "below": below}
        wanted = " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if math.isfinite(limit))
        raise ValueError(f"{name} must be a {f'number {wanted}' if wanted else 'finite number'}, not {value!r}.")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}.")
