"""What the values of a column show, whatever its title is."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum

from datamodules.discover.words import is_missing, side_in, spelling, split_in_cell, squeezed
from datamodules.read.files import has_image_suffix
from datamodules.remarks import some

_MOST_CLASSES = 50
SMALLEST_CLASS = 3  # A split needs one image each for training, validation and test.
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([ t].*)?|(19|20)\d\d")


class Mark(IntEnum):
    """Of one reader's several rows for an image, the highest counts."""

    MISSING = 0
    ABSENT = 1
    UNCERTAIN = 2
    PRESENT = 3


Marks = dict[str, Mark]  # A finding that it does not name is absent.

_MARKS = {
    **dict.fromkeys(["", "0", "false", "no", "n", "absent", "negative"], Mark.ABSENT),
    **dict.fromkeys(["1", "true", "yes", "y", "x", "present", "positive"], Mark.PRESENT),
    **dict.fromkeys(["-1", "u", "?", "uncertain"], Mark.UNCERTAIN),
}


def mark_in(cell: str) -> Mark | None:
    return _MARKS.get(spelling(cell).removesuffix("e+00"), Mark.MISSING if is_missing(cell) else None)


def holds_marks(cells: Sequence[str], stray_share: float = 0.02) -> bool:
    """Tells whether a column says yes or no. A few stray cells, such as typing mistakes, do not change that."""
    counts = Counter(filter(None, cells))
    strays = sum(count for cell, count in counts.items() if mark_in(cell) is None)
    marks = sum(count for cell, count in counts.items() if mark_in(cell))
    return marks > 3 * strays and strays <= max(1, stray_share * len(cells))


def means_no_finding(name: str) -> bool:
    return squeezed(name) in ("nofinding", "nofindings", "none") or name == "[]"


def value_counts(cells: Iterable[str]) -> Counter[str]:
    """Counts the values that are not missing, each in one spelling."""
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        if not is_missing(cell):
            counts[spelling(cell)] += count
    return counts


def pieces(cell: str, separator: str) -> list[str]:
    return [piece for piece in map(str.strip, cell.split(separator)) if piece]


def unlisted(cell: str) -> str:
    """Returns `a|b` for `['a', 'b']`, which is how pandas saves a list."""
    if not cell.startswith("[") or not re.fullmatch(r"""\[\s*((['"])[^'"]*\2,?\s*)*\]""", cell):
        return cell
    return "|".join(re.findall(r"""['"]([^'"]*)['"]""", cell)) or "[]"


def separator_in(cells: Iterable[str]) -> str | None:
    """Returns what joins findings. `carcinoma, ductal` is one class unless its parts also stand alone."""
    values = set(value_counts(map(unlisted, set(cells))))
    shared = Counter(piece for value in values for piece in pieces(value, "|"))
    if "[]" in values or any(count > 1 for count in shared.values()):
        return "|"
    return next((joint for joint in ";,+" if any(len(values & set(pieces(v, joint))) > 1 for v in values)), None)


def are_numbers(values: Iterable[str]) -> bool:
    return all(_NUMBER.fullmatch(spelling(value)) for value in values)


def holds_measurements(cells: Sequence[str]) -> bool:
    """Tells whether a column has many different numbers. Numbered classes count up from 0 or 1, and they repeat."""
    counts = value_counts(cells)
    numbers = [value for value in counts if _NUMBER.fullmatch(value)]
    if len(numbers) <= 10 or len(numbers) < 0.9 * len(counts):
        return False
    if 2 * len(numbers) > counts.total() or not all(value.lstrip("-").isdecimal() for value in numbers):
        return True
    return len(numbers) > 20 and not (min(map(int, numbers)) <= 1 and max(map(int, numbers)) <= 1.2 * len(numbers))


def holds_files(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells[:1000] if cell][:100]
    return 2 * sum(map(has_image_suffix, filled)) > len(filled)


def holds_attribute(cells: Sequence[str]) -> bool:
    """Tells whether the values are dates, sexes, splits, sides of the body or the arms of a trial."""
    values = set(value_counts(cells)) - {"unknown", "other"}
    are_sides = all(side_in(value) and len(value.split()) <= 2 for value in values)
    are_splits = all(split_in_cell(value) is not None for value in values)
    are_sexes, are_arms = values <= {"m", "f", "male", "female"}, "placebo" in values
    return bool(values) and (are_sides or are_splits or are_sexes or are_arms or all(map(_DATE.fullmatch, values)))


def could_be_labels(cells: Sequence[str]) -> bool:
    """Tells whether most rows have one of a few values that repeat, or a list of such values."""
    counts = value_counts(cells)
    if 2 * counts.total() < len(cells) or holds_measurements(cells) or holds_files(cells):
        return False
    if separator := separator_in(counts):
        counts = value_counts(piece for cell in cells for piece in pieces(unlisted(cell), separator))
    rare = sum(count < SMALLEST_CLASS for count in counts.values())
    is_few = 2 <= len(counts) <= min(_MOST_CLASSES, max(2, len(cells) // 2))
    return is_few and (len(counts) <= 10 or 2 * rare < len(counts))


def say_the_same(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tells whether two columns divide the rows alike, as a class's name and its number do."""
    pairs = {(spelling(a), spelling(b)) for a, b in set(zip(first, second, strict=True))}
    return len(pairs) == len(dict(pairs)) == len({b for _, b in pairs})


def summary(cells: Sequence[str]) -> str:
    """Returns a column's commonest values with their counts, for a message. Measurements get their range."""
    if holds_measurements(cells):
        numbers = [float(value.replace(",", ".")) for value in value_counts(cells) if _NUMBER.fullmatch(value)]
        return f"numbers from {min(numbers):g} to {max(numbers):g}"
    counts = Counter(cell if len(cell) <= 30 else f"{cell[:27]}..." for cell in cells if not is_missing(cell))
    return some((f"{value} ({count:,})" for value, count in counts.most_common()), most=5)
