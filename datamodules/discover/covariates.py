"""Clinical columns as numbers for a model."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from datamodules.discover.words import is_missing, label_key, spelling, words_of
from datamodules.remarks import some

Cells = Mapping[str, Sequence[str]]  # by the covariate's name, a value for each sample
Schema = Mapping[str, Sequence[str] | None]  # a covariate's categories, or None for a number
_MOST_CATEGORIES = 50
_UNKNOWN = "unknown", "none", "-"


def find_covariates(names: Sequence[str], titles: Iterable[str]) -> dict[str, str]:
    """The column of each name: the one with that title, or the only one with that word in its title."""
    titles = list(titles)
    found = {}
    for name in names:
        same = [title for title in titles if spelling(title) == spelling(name)]
        fitting = same[:1] or [title for title in titles if name.casefold() in words_of(title)]
        if len(fitting) != 1:
            known = f"The columns are {some(titles, most=40)}." if titles else "Give a table that has it."
            raise ValueError(f"The covariate {name!r} is the title of no single column. {known}")
        found[name] = fitting[0]
    if len(set(found.values())) < len(names):
        raise ValueError("data.covariates names a column twice. Name each once.")
    return found


def _number(cell: str) -> float | None:
    """NaN if it is missing, and None for other text. A sample whose files differ has their mean."""
    if is_missing(cell) or spelling(cell) in _UNKNOWN:
        return math.nan
    try:
        parts = [float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", spelling(part))) for part in cell.split("|")]
    except ValueError:
        return None
    return sum(parts) / len(parts) if all(map(math.isfinite, parts)) else None


def _not_a_number(name: str, cell: str) -> ValueError:
    return ValueError(f"The covariate {name!r} holds numbers, and also {cell!r}. Write a number there, or nothing.")


def describe_covariates(training: Cells, whole: Cells) -> dict[str, list[str] | None]:
    """The categories are the `training` samples'. The `whole` set is only checked, so that no fit is lost over it."""
    schema: dict[str, list[str] | None] = {}
    for name, cells in training.items():
        known = Counter(label_key(cell) for cell in cells if not is_missing(cell))
        if not known:
            raise ValueError(f"The covariate {name!r} is missing for every training sample. Leave it out.")
        texts = [value for value in known if _number(value) is None]
        is_number = not texts or (len(known) > 10 and 2 * len(texts) < len(known))
        for cell in whole[name] if is_number else ():
            if _number(cell) is None:
                raise _not_a_number(name, cell)
        if not is_number and len(known) > _MOST_CATEGORIES:
            raise ValueError(
                f"The covariate {name!r} has {len(known):,} different values, and the limit is {_MOST_CATEGORIES} "
                "categories. Write plain numbers, or merge categories."
            )
        # A value that only one patient has teaches nothing, and could name them in a shared checkpoint.
        schema[name] = None if is_number else sorted(value for value, count in known.items() if count > 1)
    return schema


def encode_covariates(schema: Schema, cells: Cells) -> Tensor:
    """[samples, covariates]: the number, or the category's place. NaN is a missing value or an unseen category."""
    columns = []
    for name, categories in schema.items():
        if categories is None:
            numbers = list(map(_number, cells[name]))
            if None in numbers:
                raise _not_a_number(name, cells[name][numbers.index(None)])
        else:
            places = {category: float(place) for place, category in enumerate(categories)}
            numbers = [places.get(label_key(cell), math.nan) for cell in cells[name]]
        columns.append(numbers)
    return torch.tensor(columns).T
