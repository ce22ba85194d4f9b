"""The columns that tell the files of one id apart, such as a visit, a study or a date."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from datamodules.discover.table import Table
from datamodules.discover.titles import label_rank, names_visit
from datamodules.discover.words import is_missing, spelling, words_of

Words = tuple[str, ...]
Slot = tuple[int, int]  # It counts a path's parts from the end, and then that part's words from either end.
_IDS_TRIED, _ROWS_TRIED = 20, 12


@lru_cache(maxsize=2**16)
def _words(text: str) -> Words:
    return tuple(word.lstrip("0") or "0" for word in words_of(text))


def slots_of(parts: Sequence[str], cell: str) -> set[Slot]:
    """Returns where a path has the cell's value. A date may stand there without its hyphens."""
    slots = set()
    for wanted in {_words(spelling(cell)), _words(re.sub(r"(?<=\d)[-/.](?=\d\d)", "", cell))} - {()}:
        for depth, words in enumerate(map(_words, reversed(parts))):
            for start in range(len(words)) if wanted[0] in words else ():
                if words[start : start + len(wanted)] == wanted:
                    slots |= {(depth, start), (depth, start + len(wanted) - len(words) - 1)}
    return slots


class _Key(NamedTuple):
    """A column whose values stand in the paths. The greatest is the likeliest."""

    is_evident: bool  # Short numbers may fit the numbers of slices by chance, and these values do not.
    coverage: float  # the share of the files that get a row
    is_called_so: bool
    slot: Slot


class Keys:
    """`ids` are the values of the column `title` that fit several files, and `paths_of` gives those in parts."""

    def __init__(
        self, table: Table, title: str, ids: Collection[str], paths_of: Callable[[str], list[list[str]]]
    ) -> None:
        self.table, self.ids = table, table.columns[title]
        rows_of_id = defaultdict(list)
        for row, cell in enumerate(self.ids):
            if cell in ids:
                rows_of_id[cell].append(row)
        repeated = [cell for cell, rows in rows_of_id.items() if len(rows) > 1][:_IDS_TRIED]
        single = [cell for cell, rows in rows_of_id.items() if len(rows) == 1][:_IDS_TRIED]
        self._tried = [(rows_of_id[cell][:_ROWS_TRIED], paths_of(cell)) for cell in [*repeated, *single]]

    def _key(self, title: str, is_label: bool) -> _Key | None:
        cells, initials = self.table.columns[title], {form for word in _words(title) for form in (word, word[0])}
        values = [cells[row] for rows, _ in self._tried for row in rows if not is_missing(cells[row])]
        is_needed = any(len({cells[row] for row in rows}) > 1 for rows, _ in self._tried)
        are_short = all(re.fullmatch(r"\d{1,3}", spelling(value)) for value in values)
        if is_label and (are_short or not is_needed):
            return None
        matched: Counter[Slot] = Counter()
        covered: Counter[Slot] = Counter()
        narrowing, announced = set(), set()
        for rows, paths in self._tried:
            slots = {cell: [slots_of(parts, cell) for parts in paths] for cell in {cells[row] for row in rows}}
            for row in rows:
                counts = Counter(slot for of_file in slots[cells[row]] for slot in of_file)
                matched.update(counts.keys())
                narrowing |= {slot for slot, count in counts.items() if count < len(paths)}
            for parts, *of_cells in zip(paths, *slots.values(), strict=True):
                covered.update(of_file := set().union(*of_cells))
                # The title may stand before the value, as in `visit2` or `v2`.
                announced |= {
                    (d, start) for d, start in of_file if start > 0 and _words(parts[-1 - d])[start - 1] in initials
                }
        is_long = all(re.search(r"\d{4}", value) for value in values)
        likely = [
            slot
            for slot in narrowing
            if matched[slot] >= 0.8 * len(values) and (is_needed or is_long or slot in announced)
        ]
        if not likely:
            return None
        # Of two places that fit alike, the earlier is the visit and the later the slice.
        slot = max(likely, key=lambda at: (at in announced, covered[at], matched[at], at[0], at[1] >= 0, -at[1]))
        coverage = covered[slot] / sum(len(paths) for _, paths in self._tried)
        return _Key(slot in announced or not are_short, coverage, names_visit(title), slot)

    def _rows_told_apart(self, titles: Sequence[str]) -> int:
        return len(set(zip(self.ids, *(self.table.columns[title] for title in titles), strict=True)))

    def among(self, titles: Sequence[str], side: str | None, label: str | None) -> dict[str, Slot]:
        """Returns the keys among these columns, each with the place in the paths where its values stand."""
        found = {
            title: self._key(title, title == label or label_rank(title) is not None) for title in titles if self._tried
        }
        keys = {title: key for title, key in found.items() if key}
        unsure = Counter(key.coverage for key in keys.values() if not key.is_evident)
        kept: dict[str, Slot] = {}
        for title, key in sorted(keys.items(), key=lambda item: item[1], reverse=True):
            known = [*kept, *filter(None, [side])]
            is_needed = self._rows_told_apart([*known, title]) > self._rows_told_apart(known)
            is_likely = key.is_called_so or (key.coverage >= 0.95 and unsure[key.coverage] == 1)
            if key.slot not in kept.values() and (key.is_evident or (is_needed and is_likely)):
                kept[title] = key.slot
        return kept
