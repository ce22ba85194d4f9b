"""Covariates that would mislead a fit, or that a trained model would misread."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.discover.covariate_cells import category_of, is_unknown
from datamodules.discover.covariates import holds_numbers, is_title_of, numbers_in
from datamodules.discover.measurements import is_measurement
from datamodules.discover.words import label_key
from datamodules.manifest import Manifest
from datamodules.remarks import some

log = logging.getLogger(__name__)

_FAR_VALUE = 8  # standard deviations
_FAR_LOGARITHM = 5  # standard deviations of the logarithm, which suits skewed laboratory values
_FAR_MEDIAN = 3  # standard deviations
_FEWEST_FOR_A_MEDIAN = 5  # patients
_FEWEST_FOR_DECILES = 20  # patients
_BLANK = "Empty a cell to make it count as missing."


class Learned(NamedTuple):
    """This is all that a model knows of one covariate's training values."""

    categories: Sequence[str] | None  # A number has none.
    centre: float
    scale: float


def _require_one_value(name: str, cells: Sequence[str], categories: Collection[str] = ()) -> None:
    for cell in cells:
        if "|" in cell and label_key(cell) not in categories:
            raise ValueError(
                f"The covariate {name!r} has several values for one image: {some(cell.split('|'), most=5)}. Keep one "
                "row for each image, or write the same single value in all its rows."
            )


def _per_patient(manifest: Manifest, leads: np.ndarray, cells: Sequence[str]) -> list[str]:
    """Returns the known values, each once for a patient."""
    pairs = dict.fromkeys(zip(manifest.units[leads].tolist(), cells, strict=True))
    return [cell for _, cell in pairs if not is_unknown(cell)]


def _require_no_stray_number(name: str, numbers: np.ndarray) -> None:
    """One code such as 999 would set the mean and the scale for everybody."""
    if len(numbers) < _FEWEST_FOR_DECILES:
        return
    low, median, high = np.quantile(numbers, [0.1, 0.5, 0.9])
    if low == high:
        return
    skewed = high * (high / median) ** 3 if median > 0 else math.inf if low >= 0 else high
    is_far = (numbers < low - 6 * (high - low)) | (numbers > max(high + 6 * (high - low), skewed))
    if is_far.any():
        raise ValueError(
            f"The covariate {name!r} is mostly between {low:g} and {high:g}, and also {numbers[is_far][0]:g}. Correct "
            f"that value, or cap it if it is right. {_BLANK}"
        )


def _labels_given_away(manifest: Manifest, leads: np.ndarray, is_known: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a label with its counts of patients [without it, with it] by [missing, known]."""
    from scipy.stats import fisher_exact

    marks = manifest.numbered_labels[leads]
    for place, label in enumerate(manifest.classes):
        is_labelled = marks[:, place] >= 0 if marks.ndim > 1 else slice(None)
        facts = np.stack([manifest.units[leads], manifest.labels.members(label)[leads], is_known])
        _, has_label, has_value = np.unique(facts[:, is_labelled], axis=1)
        counts = np.bincount(2 * has_label + has_value, minlength=4).reshape(2, 2)
        if not (counts.sum(0).all() and counts.sum(1).all()):
            continue
        shares, p_value = counts / counts.sum(1, keepdims=True), fisher_exact(counts).pvalue
        separates = np.ptp(shares[:, 1]) >= 0.5 and p_value < 1e-3
        # A value that a few of one side have, and next to none of the other, gives those few away.
        if separates or ((10 * shares.min(0) <= shares.max(0)).any() and p_value < 1e-4):
            yield label, counts


def _require_no_telling_gaps(name: str, manifest: Manifest, leads: np.ndarray, is_known: np.ndarray) -> None:
    for label, (others, cases) in () if is_known.all() else _labels_given_away(manifest, leads, is_known):
        raise ValueError(
            f"The covariate {name!r} gives the label away by being filled in or not: it is known for {cases[1]:,} of "
            f"{cases.sum():,} cases of {label!r}, and for {others[1]:,} of the {others.sum():,} others. Leave it out, "
            "or record it for everybody."
        )


def require_learnable_covariates(manifest: Manifest) -> None:
    """Checks the whole set before a fit."""
    if not manifest.covariate_titles:
        return
    leads = manifest.leads_in_use
    for name, cells in manifest.covariates(leads).items():
        if not is_title_of(name, title := manifest.covariate_titles[name]):
            raise ValueError(
                f"No column is called {name!r}. If the covariate is {title!r}, name it by that whole title, so that "
                "the model asks for the same column later."
            )
        _require_one_value(name, [manifest.columns[title][row] for row in manifest.rows_of(leads)])
        is_known = np.array([not is_unknown(cell) for cell in cells])
        if holds_numbers(cells) and not is_measurement(name):  # A label that a mask lacks has a size far from the rest.
            is_known = ~np.isnan(numbers_in(name, cells))
            numbers = numbers_in(name, _per_patient(manifest, leads, cells))
            _require_no_stray_number(name, numbers[~np.isnan(numbers)])
        _require_no_telling_gaps(name, manifest, leads, is_known)


def _require_seen_categories(name: str, values: Sequence[str], categories: Sequence[str]) -> str | None:
    """Stops if new values prevail, or have replaced a known one. It returns a sentence on any that are merely rare."""
    found = {value: category_of(value, categories) for value in set(values)}
    if not (unseen := Counter(label_key(value) for value in values if found[value] is None)):
        return None
    is_respelled = any(category not in (None, label_key(value)) for value, category in found.items())
    is_common = max(unseen.values()) >= max(2, len(values) / 10)
    is_renamed = set(categories) - set(found.values()) and (is_respelled or is_common)
    problem = (
        f"The model knows the covariate {name!r} as {some(categories, most=10)}, but {unseen.total():,} of the "
        f"{len(values):,} values here are others: {some(unseen, most=5)}."
    )
    if is_renamed or 2 * unseen.total() > len(values):
        raise ValueError(f"{problem} Write them as the model knows them. {_BLANK}")
    return problem


def _two_codes(learned: Learned) -> set[float]:
    """Only two neighbouring whole numbers, such as 0 and 1, have a variance as small as their mean allows."""
    lower, share = divmod(learned.centre, 1)
    is_coded = math.isclose(learned.scale**2, share * (1 - share), rel_tol=1e-4)
    return {lower, lower + 1} if is_coded else set()


def _require_like_training(name: str, numbers: np.ndarray, learned: Learned, each_value: bool) -> None:
    """A skewed quantity is judged as a log-normal one with the training mean and standard deviation."""
    _, centre, scale = learned
    if codes := _two_codes(learned):
        if set(numbers) <= codes:
            return
        if codes - set(numbers):
            as_text = "{:g}".format
            _require_seen_categories(name, list(map(as_text, numbers)), list(map(as_text, sorted(codes))))
    least, most = centre - _FAR_VALUE * scale, centre + _FAR_VALUE * scale
    least_median, most_median = centre - _FAR_MEDIAN * scale, centre + _FAR_MEDIAN * scale
    if centre > 0:
        spread = math.sqrt(math.log1p((scale / centre) ** 2))
        typical = centre * math.exp(-(spread**2) / 2)
        most = max(most, typical * math.exp(_FAR_LOGARITHM * spread))
        if scale < 0.75 * centre:
            least_median = max(least_median, typical * math.exp(-_FAR_LOGARITHM * spread))
    trained = f"In training, the covariate {name!r} had a mean of {centre:.4g} and a standard deviation of {scale:.3g}."
    if len(numbers) >= _FEWEST_FOR_A_MEDIAN and not least_median <= (median := np.median(numbers)) <= most_median:
        raise ValueError(
            f"{trained} Here its median is {median:g}. Write it in the unit of the training table. If these patients "
            "really differ so much, train a model on such patients."
        )
    if each_value and len(far := numbers[(numbers < least) | (numbers > most)]):
        raise ValueError(
            f"{trained} Here it is {some((f'{number:g}' for number in far), most=3)}. Check the unit, and correct the "
            f"value. If it is right, write {centre + np.sign(far[0] - centre) * 6 * scale:.4g} in its place: the model "
            f"tells no farther values apart. {_BLANK}"
        )


def require_as_learned(
    name: str, learned: Learned, manifest: Manifest, leads: np.ndarray, is_training_set: bool, is_stored: bool
) -> None:
    """Checks a column for a trained model. Its training set may have rare values, but its table may have changed."""
    if not is_title_of(name, title := manifest.covariate_titles[name]):
        problem = f"The model takes the covariate {name!r}, and the nearest column is {title!r}."
        if not is_stored:
            raise ValueError(f"{problem} If that is the same quantity in the same unit, call the column {name!r}.")
        if not is_training_set:  # Formats 4 and 5 were trained on such titles, and do not record them.
            log.warning(f"{problem} It is used. Check that the model was trained on that column.")
    if not (is_stored and is_training_set):
        rows = manifest.rows_of(leads)
        _require_one_value(name, [manifest.columns[title][row] for row in rows], learned.categories or ())
    leads = manifest.leads_in("train") if is_training_set else leads
    values = _per_patient(manifest, leads, manifest.covariates(leads)[name])
    if not values:
        log.warning(f"The covariate {name!r} is missing for all of these {manifest.unit}.")
    if learned.categories is None:
        numbers = numbers_in(name, values)
        _require_like_training(
            name, numbers[~np.isnan(numbers)], learned, each_value=not (is_training_set or is_measurement(name))
        )
    elif learned.categories:
        counts = Counter(map(label_key, values))
        checked = [value for value in values if counts[label_key(value)] > 1 or not is_training_set]
        if rare := _require_seen_categories(name, checked, learned.categories):
            log.warning(f"{rare} They count as missing.")
