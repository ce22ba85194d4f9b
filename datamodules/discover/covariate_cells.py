"""What one cell of a covariate says: a number, a category or nothing."""

import math
import re
import statistics
from collections.abc import Collection, Sequence

from datamodules.discover.words import is_missing, label_key, spelling

_UNKNOWN = "unknown", "-"
_SYNONYMS = (
    ("m", "male", "man", "men"),
    ("f", "female", "woman", "women"),
    ("y", "yes", "true", "1"),
    ("n", "no", "false", "0"),
    ("l", "left"),
    ("r", "right"),
    ("pos", "positive", "+"),
    ("neg", "negative"),
)
_MEANINGS = {word: words[0] for words in _SYNONYMS for word in words}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[,.'\u2019 ])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # Its mark may set off thousands or decimals.


def is_unknown(cell: str) -> bool:
    return is_missing(cell) or spelling(cell) in _UNKNOWN


def number_in(cell: str) -> float | None:
    """Returns NaN if it is missing, and None for other text. A sample whose files differ has their mean."""
    if is_unknown(cell) or spelling(cell) == "none":
        return math.nan
    parts = [spelling(part) for part in cell.split("|") if not is_unknown(part)]
    try:
        numbers = [float(part if _EITHER_WAY.fullmatch(part) else part.replace(",", ".")) for part in parts]
    except ValueError:
        return None
    if not numbers:
        return math.nan
    return statistics.fmean(numbers) if all(map(math.isfinite, numbers)) else None


def meaning_of(cell: str) -> str:
    """Returns one key for `M` and `Male`, or for `ex-smoker` and `Ex smoker`. Signs and digits stay apart."""
    key = re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)", "", label_key(cell))
    return _MEANINGS.get(key, key)


def category_of(cell: str, categories: Sequence[str]) -> str | None:
    """Returns the category that is spelled so, or else the only one that means the same."""
    if (key := label_key(cell)) in categories:
        return key
    alike = [category for category in categories if meaning_of(category) == meaning_of(cell)]
    return alike[0] if len(alike) == 1 else None


def _marks_thousands(mark: str, texts: Collection[str], title: str) -> bool:
    """Says what the mark is in `1,234` or `1.234`, from the column's other numbers."""
    clear = [text for text in texts if not _EITHER_WAY.fullmatch(text)]
    thousands = {match["mark"] for match in map(_GROUPED.fullmatch, clear) if match}
    decimals = {
        match[1]
        for text in clear
        if (match := re.fullmatch(r"[-+\d,.'\u2019 ]*([.,])\d+", text)) and text.count(match[1]) == 1
    }
    if (mark in thousands) != (mark in decimals):
        return mark in thousands
    if decimals and mark not in decimals:
        return True
    unclear = sorted(text for text in texts if _EITHER_WAY.fullmatch(text) and mark in text)
    whole = [abs(int(text)) for text in clear if re.fullmatch(r"[-+]?[1-9]\d*", text)]
    if not whole and not decimals:  # Either reading has the same standard scores.
        return mark == ","
    as_decimal = statistics.median(abs(float(text.replace(",", "."))) for text in unclear)
    ratio = statistics.median(whole or [0]) / as_decimal
    if not decimals and ratio < (10 if mark == "," else 30):
        return False
    if not decimals and mark == "," and ratio > 50:
        return True
    raise ValueError(
        f"In the column {title!r}, it is not clear whether the mark in {unclear[0]!r} sets off thousands or decimals. "
        "Write the numbers with no thousands separator, and all with the same number of decimals."
    )


def without_separators(title: str, cells: Sequence[str]) -> Sequence[str]:
    """Returns a column of numbers without its thousands separators, and any other column as it is."""
    texts = {part: " ".join(part.split()) for cell in set(cells) for part in cell.split("|") if not is_unknown(part)}
    grouped = {part: match for part, text in texts.items() if (match := _GROUPED.fullmatch(text))}
    if not grouped or 2 * sum(part in grouped or number_in(part) is not None for part in texts) <= len(texts):
        return cells
    unclear_marks = {match["mark"] for match in grouped.values() if _EITHER_WAY.fullmatch(match[0])}
    decimal_marks = {mark for mark in unclear_marks if not _marks_thousands(mark, set(texts.values()), title)}
    plain = {}
    for part, match in grouped.items():
        is_decimal = match["mark"] in decimal_marks and _EITHER_WAY.fullmatch(match[0])
        plain[part] = (match[0] if is_decimal else match[0].replace(match["mark"], "")).replace(",", ".")
    return ["|".join(plain.get(part, part) for part in cell.split("|")) for cell in cells]


def agreed_value(cell: str) -> str | None:
    """Returns the one value that several rows give for an image, or None if they differ."""
    parts = [part for part in cell.split("|") if not is_unknown(part)]
    values = {
        meaning_of(part) if (number := number_in(part)) is None else meaning_of(f"{number:.12g}") for part in parts
    }
    return None if len(values) > 1 else next(iter(parts), "")
