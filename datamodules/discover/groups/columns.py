"""The ids that a table's columns may hold, whatever their titles."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from datamodules.discover.groups.candidate import FEW, MANY, Candidate, Claim
from datamodules.discover.titles import group_rank, hints_at_label, names_circumstance, names_id
from datamodules.discover.words import first_spellings, is_missing, spelling, squeezed

_NO_ID = {"none", "unknown", "-"}
_MEASURE = re.compile(r"[-+<>]?\d*[.,]\d+(e[-+]?\d+)?\D{0,4}|\d{1,3} ?[^\W\d]{1,6}|\d+ ?[-x] ?\d{1,3}|\[.*\]")
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([ t].*)?|(19|20)\d\d")


def keys_in(cells: Sequence[object]) -> list[str]:
    """A column's values, each in one spelling. A missing one is empty."""
    texts = ["" if cell is None else str(cell).partition("|")[0] for cell in cells]
    spellings = first_spellings(text for text in texts if not is_missing(text) and spelling(text) not in _NO_ID)
    return [spellings.get(text, "") for text in texts]


def _claim_by_content(title: str, keys: list[str], classes: int) -> tuple[Claim, bool] | None:
    """For a title that says nothing. Also whether the values are plainly codes."""
    filled = [spelling(key) for key in keys if key]
    sizes = Counter(filled)

    def most(pattern: re.Pattern[str] | str) -> bool:
        return sum(bool(re.fullmatch(pattern, value)) for value in sizes) >= 0.8 * len(sizes)

    if not max(FEW, 2 * classes) <= len(sizes) < len(filled):
        return None
    is_many = len(sizes) >= MANY
    is_even = max(sizes.values()) <= max(0.15, 2 / len(sizes)) * len(filled)
    is_code = most(r"0\d+|\d{5,}|(?=.*\d\d)(?=.*\D).+|[^\W\d]+[ _-]?\d+") and not (most(_MEASURE) or most(_DATE))
    if names_id(title) or (is_code and (is_even or len(sizes) >= 5 * MANY)):
        return Claim.FORM if is_many else Claim.DOUBT, True
    if not is_even:
        return None
    if most(r"\d+") and not most(_DATE):
        # Ids are handed out in turn, and a table lists an id's rows together. Ages and sizes are neither.
        numbers = [int(value) for value in sizes if value.isdecimal()]
        is_counted = min(numbers) <= 1 and max(numbers) <= 1.2 * len(numbers)
        is_in_runs = sum(1 for _ in itertools.groupby(filled)) <= 1.1 * len(sizes) < len(filled) / 1.2
        if is_counted and is_in_runs:
            return Claim.FORM if is_many else Claim.DOUBT, True
        return (Claim.EVIDENCE, is_counted) if is_many else None
    if most(_MEASURE) or most(_DATE):
        return (Claim.PICTURES, False) if is_many else None
    return (Claim.EVIDENCE, False) if len(sizes) >= max(MANY, 5 * classes) else None


def column_candidates(columns: Mapping[str, Sequence[str]], classes: int) -> Iterator[Candidate]:
    """Those whose titles name a group come first, and the widest of them first of all."""
    ranks = {title: rank for title in columns if (rank := group_rank(title)) is not None}
    for title in sorted(columns, key=lambda title: ranks.get(title, len(ranks) + 99)):
        keys = keys_in(columns[title])
        # A bare `study` or `group` may be a cohort or the arm of a trial.
        is_cohort = squeezed(title) == "study" or (squeezed(title) == "group" and len(ranks) > 1)
        is_named = title in ranks and not (is_cohort and len(set(keys)) < MANY)
        found = None
        if is_named and any(keys):
            found = Claim.PATIENT if ranks[title] <= 1 else Claim.NAMED, not is_cohort
        elif not (names_circumstance(title) or hints_at_label(title) or title in ranks):
            found = _claim_by_content(title, keys, classes)
        if found:
            yield Candidate(keys, f"the column {title!r}", found[0], title, may_widen=found[1])
