"""A table's column as the number to predict."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from datamodules.discover.cells import holds_measurements, value_counts
from datamodules.discover.covariate_cells import is_unknown, number_in, without_separators
from datamodules.discover.label_kinds import CLASSES, GRADES, NUMBER, count_numbers, kind_of_numbers
from datamodules.discover.table import Table, override
from datamodules.discover.titles import label_rank
from datamodules.discover.words import spelling
from datamodules.labels import number_text
from datamodules.options import DataOptions

_WITH_UNIT = re.compile(r"([-+]?[\d.,]*\d) ?([^\d\s.,|]{1,8}[23]?)")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_THOUSANDS_MARK = re.compile(r"(?<=\d)[,.'\u2019 ](?=\d{3}(\D|$))")
_MISSING_CODE = re.compile(r"-1|-?9{2,}(\.9+)?|-9")
_MOST_TEXTS = 0.1  # of the different values. A column with more is no column of numbers with a few slips.
_NAMING_CLASSES = range((label_rank("findings") or 0) + 1)  # These titles go before `target`, `grade` and `outcome`.


class UnclearLabel(ValueError):
    """Several columns could be the label, or its column could be read in several ways."""


class BadNumber(ValueError):
    """A cell of the number to predict would be misread."""


def _plain(cells: Sequence[str]) -> list[str]:
    """Returns the cells without a unit that all numbers share, and with a true minus sign as a hyphen."""
    texts = {cell: spelling(cell).replace("\N{MINUS SIGN}", "-") for cell in set(cells)}
    matches = {cell: match for cell, text in texts.items() if (match := _WITH_UNIT.fullmatch(text))}
    if len({match[2] for match in matches.values()}) == 1 and 2 * len(matches) > len(texts):
        return [matches[cell][1] if cell in matches else cell for cell in cells]
    return [cell.replace("\N{MINUS SIGN}", "-") for cell in cells]


def looks_measured(cells: Sequence[str]) -> bool:
    """Is `holds_measurements` for a column that may also have thousands separators or a unit."""
    if holds_measurements(cells):
        return True
    if 2 * sum(cell[:1].isdecimal() for cell in cells[:100]) < len(cells[:100]):
        return False
    return holds_measurements([_THOUSANDS_MARK.sub("", cell) for cell in _plain(cells)])


def _kind_of(title: str, cells: Sequence[str]) -> str | None:
    counts = Counter(cell for cell in _plain(cells) if not is_unknown(cell))
    numeric = {
        cell: count
        for cell, count in counts.items()
        if re.fullmatch(r"[-+]?[\d.,'\u2019 ]*\d(e[-+]?\d+)?", spelling(cell))
    }
    if not numeric or len(numeric) < (1 - _MOST_TEXTS) * len(counts):
        return CLASSES
    written = without_separators(title, [cell for cell, count in numeric.items() for _ in range(count)])
    numbers = count_numbers(Counter(written))
    return kind_of_numbers(numbers) if numbers else CLASSES


def holds_number(table: Table, title: str, options: DataOptions) -> bool:
    """Tells whether the column of labels is a number. It stops where codes, grades and a number would look alike."""
    if options.only_classes or options.names_findings:
        return False
    if options.target or options.order or options.exclude_classes:
        return options.target == NUMBER
    if (kind := _kind_of(title, table.columns[title])) is not None:
        return kind == NUMBER
    if label_rank(title) in _NAMING_CLASSES or re.search("class|categor", title, re.IGNORECASE):
        return False
    meanings = {NUMBER: "a measurement or a score", GRADES: "steps of a scale", CLASSES: "codes with no order"}
    count = len(value_counts(table.columns[title]))
    problem = f"The column {title!r} of {table} has {count:,} different whole numbers that repeat. Pass one of:"
    raise UnclearLabel(
        "\n  ".join([problem, *(f"{override('target', kind)}  # {what}" for kind, what in meanings.items())])
    )


def _require_no_code(table: Table, title: str, numbers: np.ndarray) -> None:
    """A code such as 999 for a missing value would be learned, and scored, as a measurement."""
    is_code = np.array([bool(_MISSING_CODE.fullmatch(number_text(number))) for number in numbers])
    if not len(others := numbers[~is_code & ~np.isnan(numbers)]):
        return
    low, high, span = others.min(), others.max(), np.ptp(others)
    is_far = (
        (numbers < low - span) | (numbers > high + 2 * span) | ((numbers < 0) & (low > 0) & (numbers < low - span / 4))
    )
    for row in np.flatnonzero(is_code & is_far)[:1].tolist():
        raise BadNumber(
            f"{table.where(row)}: {title!r} is {numbers[row]:g}, and otherwise between {low:g} and {high:g}. If that "
            "stands for a missing value, empty such cells."
        )


def read_numbers(table: Table, title: str) -> list[str | None]:
    """Returns each row's number as plain text, or None where it is missing."""
    cells = _plain(table.columns[title])
    if (known := [cell for cell in cells if not is_unknown(cell)]) and all(
        map(_THOUSANDS_OR_DECIMALS.fullmatch, known)
    ):
        raise BadNumber(
            f"In the column {title!r} of {table}, it is not clear whether the comma in {known[0]!r} sets off thousands "
            "or decimals. Write the numbers with a decimal point, and with no thousands separator."
        )
    numbers = [None if "|" in cell else number_in(cell) for cell in without_separators(title, cells)]
    if None in numbers:
        row = numbers.index(None)
        raise BadNumber(
            f"{table.where(row)}: {title!r} is {table.columns[title][row]!r}, which is no number. Write a number "
            "there, or nothing."
        )
    _require_no_code(table, title, values := np.array(numbers, float))
    return [None if np.isnan(number) else number_text(number) for number in values]
