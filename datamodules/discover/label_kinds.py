"""Whether labels that are written as numbers are classes, grades or a number."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from datamodules.discover.cells import SMALLEST_CLASS
from datamodules.discover.covariate_cells import number_in
from datamodules.labels import GradeLabels, Labels, NumberLabels
from datamodules.options import DataOptions
from datamodules.remarks import Remarks, some

CLASSES, GRADES, NUMBER = Labels.kind, GradeLabels.kind, NumberLabels.kind
_GRADES = range(3, 8)  # More numbered classes are as often names, as digits are.
_FEW = 10
_MANY = 20


def kind_of_numbers(counts: Mapping[float, int]) -> str | None:
    """Returns the kind that values with these counts show, or None where they may be codes, grades or a number."""
    values, sizes = np.array(sorted(counts)), np.array(list(counts.values()))
    steps = np.diff(values)
    are_whole = not (values % 1).any()
    if len(values) <= _FEW:
        is_scale = len(values) in _GRADES and np.allclose(steps, 1 if are_whole else steps[0])
        is_sparse = len(values) > 2 and 2 * len(values) > sizes.sum() and not (are_whole and steps.max() == 1)
        return NUMBER if is_sparse and not are_whole else GRADES if is_scale else CLASSES
    if not are_whole or np.median(sizes) < SMALLEST_CLASS:
        return NUMBER
    # Codes leave wide gaps, and numbered classes count up from 0 or 1 with none that is too rare to learn.
    is_dense = np.median(steps) <= 2 * np.gcd.reduce(steps.astype(np.int64)) and np.ptp(
        values
    ) < 3 * steps.size * np.median(steps)
    could_be_classes = values[0] in (0, 1) and steps.min() == 1 and sizes.min() >= SMALLEST_CLASS
    return NUMBER if len(values) > _MANY and is_dense and not could_be_classes else None


def count_numbers(counts: Mapping[str, int]) -> Counter[float] | None:
    """Returns the counts by value, or None unless each name is one number."""
    numbers: Counter[float] = Counter()
    for name, count in counts.items():
        if "|" in name or (number := number_in(name)) is None or np.isnan(number):
            return None
        numbers[number] += count
    return numbers


def _require_order(order: Sequence[str], names: Collection[str], options: DataOptions) -> None:
    wanted = [name for name in names if name not in options.exclude_classes]
    if len(set(order)) < len(order) or not set(wanted) <= set(order) <= set(names):
        raise ValueError(f"The order of the grades must name each class once: {some(wanted, most=_MANY)}.")


def _in_numeric_order(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: number_in(name) or 0)


def typed_labels(
    labels: Labels, options: DataOptions, remarks: Remarks, quantity: str | None = None, may_be_number: bool = False
) -> Labels:
    """Returns classes as grades or as a number, where the options or their names say so.

    `quantity` is the title of a table's column that was read as a number. Otherwise the values decide that only if
    they `may_be_number`, which the names of folders may not.
    """
    if options.order and labels.form != Labels.form:
        raise ValueError("Findings are not grades, so they have no order. Leave eval.order out.")
    if labels.form != Labels.form or options.only_classes or remarks.is_quiet or not len(labels.values):
        return labels
    sizes = dict(zip(labels.names, np.bincount(labels.values, minlength=len(labels.names)).tolist(), strict=True))
    used = {name: size for name, size in sizes.items() if name not in options.exclude_classes}
    numbers = count_numbers(used)
    shown = kind_of_numbers(numbers) if numbers else CLASSES
    if shown == NUMBER and (options.exclude_classes or not may_be_number):
        shown = CLASSES
    kind = options.target or (NUMBER if quantity else GRADES if options.order else shown)
    if kind == NUMBER:
        if options.order:
            raise ValueError("A number has no grades, so it takes no order. Leave eval.order or data.target out.")
        if texts := [repr(name) for name in sizes if count_numbers({name: 1}) is None]:
            raise ValueError(f"data.target=number needs labels that are numbers, and {some(texts, most=3)} is none.")
        values = np.array([number_in(name) for name in labels.names], float)[labels.values]
        remarks.note(f"The label is a number, with {len(np.unique(values)):,} different values.")
        return NumberLabels([], values, quantity or NumberLabels.title)
    if options.order:
        _require_order(options.order, labels.names, options)
    if kind != GRADES or (len(used) < _GRADES.start and not options.target):
        if numbers and len(used) in range(_GRADES.start, _MANY) and not options.target:
            remarks.note(
                "The numbered labels are taken for unrelated classes. If they have an order, pass data.target=grades."
            )
        return labels
    if not (options.order or numbers):
        raise ValueError(
            f"Grades need an order. Give it from the lowest, as in 'eval.order=[{','.join(list(used)[:_MANY])}]'."
        )
    if len(used) < _GRADES.start:
        raise ValueError("Two grades are two classes. Leave data.target out.")
    order = list(options.order or _in_numeric_order(list(used)))
    unless = "" if options.order or options.target else " If they are mere codes, pass data.target=classes."
    remarks.note(f"The labels are grades, in the order {some(order, most=_MANY)}.{unless}")
    return labels.in_order(order)
