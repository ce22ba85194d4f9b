"""Clinical columns as numbers for a model."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules.discover.covariate_cells import (
    agreed_value,
    category_of,
    meaning_of,
    number_in,
    without_separators,
)
from datamodules.discover.words import PATIENT_WORDS, is_missing, label_key, spelling, words_of
from datamodules.manifest import Cells, Manifest
from datamodules.remarks import some

Schema = Mapping[str, Sequence[str] | None]  # a covariate's categories, or None for a number
_MOST_CATEGORIES = 50
_FILLERS = {*PATIENT_WORDS, "s", "of", "the"}
_YEARS = {"in", "y", "yr", "yrs", "year", "years"}  # An age is in years unless its title says otherwise.


def _essence(title: str) -> str:
    words = words_of(title)
    fillers = _FILLERS | _YEARS if "age" in words else _FILLERS
    signs = sorted(set(title) & set("%+<>#"))
    return "".join([*([word for word in words if word not in fillers] or words), *signs]) or title


def is_title_of(name: str, title: str) -> bool:
    """`Patient Age` is a title of `age`. `age_at_menarche` and `age (months)` are not."""
    return spelling(name) == spelling(title) or _essence(name) == _essence(title)


def find_covariates(names: Sequence[str], titles: Iterable[str]) -> dict[str, str]:
    """Returns the column of each name. A title that only contains the name comes last: stored models need it."""
    titles = list(titles)
    found = {}
    for name in names:
        fitting = (
            [title for title in titles if spelling(title) == spelling(name)][:1]
            or [title for title in titles if is_title_of(name, title)]
            or [title for title in titles if name.casefold() in words_of(title)]
        )
        if len(fitting) != 1:
            known = f"The columns are {some(titles, most=40)}." if titles else "Give a table that has it."
            raise ValueError(f"The covariate {name!r} is the title of no single column. {known}")
        found[name] = fitting[0]
    if len(set(found.values())) < len(names):
        raise ValueError("data.covariates names a column twice. Name each once.")
    return found


def with_covariates(manifest: Manifest, names: Sequence[str]) -> Manifest:
    """Finds their columns. What depends on a whole column is settled here, so that a batch needs only its cells."""
    titles, columns = find_covariates(names, manifest.columns), dict(manifest.columns)
    for title in titles.values():
        cells = without_separators(title, columns[title])
        agreed = {cell: value for cell in set(cells) if "|" in cell and (value := agreed_value(cell)) is not None}
        columns[title] = [agreed.get(cell, cell) for cell in cells]
    return replace(manifest, covariate_titles=titles, columns=columns)


def numbers_in(name: str, cells: Sequence[str]) -> np.ndarray:
    numbers = list(map(number_in, cells))
    if None in numbers:
        text = cells[numbers.index(None)]
        raise ValueError(f"The covariate {name!r} holds numbers, and also {text!r}. Write a number there, or nothing.")
    return np.array(numbers, float)


def holds_numbers(cells: Iterable[str]) -> bool:
    values = {label_key(cell) for cell in cells if not is_missing(cell)}
    texts = sum(number_in(value) is None for value in values)
    return not texts or (len(values) > 10 and 2 * texts < len(values))


def _categories(cells: Sequence[str], patients: Sequence[int], is_stored: bool) -> list[str]:
    """A value that only one patient has teaches nothing, and could name them in a shared checkpoint."""
    spellings = Counter(label_key(cell) for cell in cells if not is_missing(cell))
    if is_stored:  # The weights of formats 4 and 5 are for each spelling that two samples have.
        return sorted(value for value, count in spellings.items() if count > 1)
    holders = defaultdict(set)
    for cell, patient in zip(cells, patients, strict=True):
        holders[meaning_of(cell)].add(patient)
    commonest = {meaning_of(value): value for value in sorted(spellings, key=lambda value: (spellings[value], value))}
    return sorted(value for meaning, value in commonest.items() if len(holders[meaning]) > 1)


def describe_covariates(manifest: Manifest, training: np.ndarray, is_stored: bool) -> dict[str, list[str] | None]:
    """The categories are those of the `training` leads. The others are only checked, so that no fit is lost."""
    schema: dict[str, list[str] | None] = {}
    whole, patients = manifest.covariates(manifest.leads), manifest.units[training]
    for name, cells in manifest.covariates(training).items():
        is_number = holds_numbers(cells)
        is_known = ~np.isnan(numbers_in(name, cells)) if is_number else [not is_missing(cell) for cell in cells]
        if not is_stored and len(set(patients[is_known])) < 2:  # A mean of one value would be in the checkpoint.
            raise ValueError(f"The covariate {name!r} is known for fewer than two training patients. Leave it out.")
        if is_number:
            numbers_in(name, whole[name])
        elif (count := len({label_key(cell) for cell in cells if not is_missing(cell)})) > _MOST_CATEGORIES:
            raise ValueError(
                f"The covariate {name!r} has {count:,} different values, and the limit is {_MOST_CATEGORIES} "
                "categories. Write plain numbers, or merge categories."
            )
        schema[name] = None if is_number else _categories(cells, patients.tolist(), is_stored)
    return schema


def encode_covariates(schema: Schema, cells: Cells) -> Tensor:
    """Returns [samples, covariates]: numbers, or places of categories. NaN is a missing value or an unseen category."""
    columns = []
    for name, categories in schema.items():
        if categories is None:
            columns.append(numbers_in(name, cells[name]).tolist())
        else:
            found = (category_of(cell, categories) for cell in cells[name])
            columns.append([math.nan if category is None else float(categories.index(category)) for category in found])
    return torch.tensor(columns).T
