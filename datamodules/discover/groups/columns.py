"""The ids that a table's columns may hold, whatever their titles."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from datamodules.discover.groups.candidate import FEW, MANY, PLENTY, Candidate, Claim, in_one_spelling
from datamodules.discover.groups.fields import YEAR
from datamodules.discover.groups.hints import suggests_attribute, suggests_id
from datamodules.discover.titles import group_rank
from datamodules.discover.words import first_spellings, is_missing, spelling, squeezed

_NO_ID = {"none", "unknown", "-"}
_MEASURE = re.compile(r"[-+<>]?\d*[.,]\d+(e[-+]?\d+)?\D{0,4}|\d{1,3} ?[^\W\d]{1,6}|\d+ ?[-x] ?\d{1,3}|\[.*\]")
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?([-/.]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{{2,4}}|{YEAR}(0\d|1[0-2])[0-3]\d)([ t].*)?|{YEAR}"
)
_CODE = re.compile(r"0\d+|\d{5,}|(?=.*\d\d)(?=.*\D).+|[^\W\d]+[ _-]?\d+|(?=.*\d)[0-9a-f]{6,}")
_LONG_CODE = re.compile(r".*(\d{3}|0\d).*")
_FLAG = re.compile(r"[01yn]|yes|no|true|false|\D*(patient|control)\D*")
_SMALL_GROUP = 6  # A type, a site or a day has more images than this on average.


def keys_in(cells: Sequence[object]) -> list[str]:
    """Returns a column's values, each in one spelling. A missing one is empty."""
    texts = ["" if cell is None else str(cell).partition("|")[0] for cell in cells]
    spellings = first_spellings(text for text in texts if not is_missing(text) and spelling(text) not in _NO_ID)
    return in_one_spelling([spellings.get(text, "") for text in texts])


def _most(pattern: re.Pattern[str] | str, values: Collection[str]) -> bool:
    return sum(bool(re.fullmatch(pattern, value)) for value in values) >= 0.8 * len(values)


def _bears_out(title: str, rank: int, sizes: Counter[str]) -> bool:
    """Whether values may be what their title calls them. A `lesion` may be a type, and a `group` a trial's arm."""
    if len(sizes) <= 3 and sizes.total() > MANY * len(sizes) and _most(_FLAG, sizes):
        return False
    if rank <= 1 or len(sizes) >= PLENTY or 2 * len(sizes) >= sizes.total():
        return True
    is_small = sizes.total() <= _SMALL_GROUP * len(sizes)
    if not _most(r".*\d.*", sizes):
        return is_small and len(sizes) >= FEW and squeezed(title) != "lesion"
    is_cohort = squeezed(title).startswith(("study", "group"))
    return (
        len(sizes) >= MANY or (is_small and squeezed(title) != "study") or (_most(_LONG_CODE, sizes) and not is_cohort)
    )


def _are_handed_out(numbers: Collection[int], sizes: Counter[str]) -> bool:
    """Measurements leave gaps in their range, and they repeat only where that range is crowded."""
    span = (max(numbers) - min(numbers)) // (math.gcd(*numbers) or 1) + 1
    repeated = sum(size for size in sizes.values() if size > 1)
    return repeated >= 0.75 * sizes.total() and (span == len(numbers) or span >= 2 * sizes.total())


def _claim_by_content(title: str, filled: list[str], classes: int) -> tuple[Claim, bool] | None:
    """Also returns whether the values are plainly codes."""
    sizes = Counter(filled)
    if not max(FEW, 2 * classes) <= len(sizes) < len(filled):
        return None
    is_many, is_small = len(sizes) >= MANY, len(filled) <= _SMALL_GROUP * len(sizes)
    is_even = max(sizes.values()) <= max(0.15, 2 / len(sizes)) * len(filled)
    is_attribute, is_titled_id = suggests_attribute(title), suggests_id(title)
    if _most(_DATE, sizes) and (is_attribute or not is_titled_id):
        return (Claim.EVIDENCE if is_small and not is_attribute else Claim.PICTURES, False) if is_many else None
    is_code = is_titled_id or (
        _most(_CODE, sizes) and not _most(_MEASURE, sizes) and (is_even or len(sizes) >= 5 * MANY)
    )
    if is_number := _most(r"\d+", sizes):
        # Ids are handed out in turn, and a table lists an id's rows together. Ages and sizes are neither.
        numbers = [int(value) for value in sizes if value.isdecimal()]
        is_counted = min(numbers) <= 1 and max(numbers) <= 1.2 * len(numbers)
        is_in_runs = sum(1 for _ in itertools.groupby(filled)) <= 1.1 * len(sizes) < len(filled) / 1.2
        is_code |= is_even and is_counted and is_in_runs
    if is_code:
        # Twenty readers are written as twenty patients are, so there the labels and the pictures must decide.
        if is_attribute and len(sizes) < PLENTY and not (is_many and _most(r".*\d{4}.*", sizes)):
            return (Claim.FORM if is_titled_id and is_small else Claim.EVIDENCE, is_small) if is_many else None
        return (Claim.FORM, True) if is_many else (Claim.DOUBT, False)
    if not (is_even and is_many) or (is_attribute and not is_small):
        return None
    if is_number:
        is_in_doubt = is_small and not is_attribute and _are_handed_out(numbers, sizes)
        return Claim.DOUBT if is_in_doubt else Claim.EVIDENCE, is_counted and not is_attribute
    if _most(_MEASURE, sizes):
        return None if is_attribute else (Claim.PICTURES, False)
    if len(sizes) < 5 * classes:
        return None
    is_type = is_attribute or squeezed(title) == "lesion" or not is_small
    return Claim.PICTURES if is_type and len(sizes) < PLENTY else Claim.EVIDENCE, False


def _has_several_values(cells: Sequence[str]) -> bool:
    """An image has one patient, but a row for each of its readers or boxes."""
    return 2 * sum("|" in cell for cell in cells) > sum(map(bool, cells))


def column_candidates(columns: Mapping[str, Sequence[str]], classes: int) -> Iterator[Candidate]:
    """Those whose titles name a group come first, and the widest of them first of all."""
    ranks = {title: rank for title in columns if (rank := group_rank(title)) is not None}
    for title in sorted(columns, key=lambda title: ranks.get(title, len(ranks) + 99)):
        keys = keys_in(columns[title])
        filled = [spelling(key) for key in keys if key]
        found = None
        if title in ranks and filled and _bears_out(title, ranks[title], Counter(filled)):
            is_cohort = squeezed(title) == "study" or (squeezed(title) == "group" and len(ranks) > 1)
            found = Claim.PATIENT if ranks[title] <= 1 else Claim.NAMED, not is_cohort
        elif not _has_several_values(columns[title]):
            found = _claim_by_content(title, filled, classes)
        if found:
            candidate = Candidate(keys, f"the column {title!r}", found[0], title, may_widen=found[1])
            candidate.is_measure = found[0] == Claim.EVIDENCE and suggests_attribute(title) and not suggests_id(title)
            yield candidate
