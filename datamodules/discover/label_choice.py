"""Which columns of a table could be its labels. Their values make them candidates, and a title may pick among those."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from datamodules.discover.cells import (
    SMALLEST_CLASS,
    Mark,
    are_numbers,
    could_be_labels,
    holds_attribute,
    holds_files,
    holds_marks,
    holds_measurements,
    mark_in,
    pieces,
    say_the_same,
    separator_in,
    unlisted,
    value_counts,
)
from datamodules.discover.covariates import is_title_of
from datamodules.discover.label_columns import FINDINGS, Form, Reading, is_one_hot, wants_classes, wants_findings
from datamodules.discover.label_kinds import NUMBER
from datamodules.discover.number_labels import looks_measured
from datamodules.discover.table import Table
from datamodules.discover.titles import (
    group_rank,
    label_rank,
    last_word_rank,
    names_id,
    names_reader,
    suggests_attribute,
)
from datamodules.discover.words import label_key, means_unlabelled, spelling, squeezed, words_of
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.settings import as_list

_ONLY_ONE = "no other column could be"
_CODE = re.compile(r"\d{3}|^\D+\d+$|^[\da-f]{8,}$")
_FEWEST_FINDINGS = 3  # Two columns of yes and no are as often a label and a risk factor.


class Certainty(IntEnum):
    NONE = 0  # The only candidates describe the patient or the scan.
    MEASURED = 1  # The only other candidates are numbers, which tables beside class folders have too.
    GUESSED = 2
    MARKED = 3
    TITLED = 4
    NAMED = 5


class Choice(NamedTuple):
    certainty: Certainty
    chosen: Reading | None
    candidates: Sequence[Reading] = ()  # The likeliest come first.


def _is_attribute(table: Table, title: str) -> bool:
    """Tells whether a column describes the patient or the scan. A `lesion` or a `code` of a few kinds does not."""
    if last_word_rank(title) is not None:
        return False
    values = value_counts(table.columns[title])
    are_ids = len(values) > 10 or (len(values) > 3 and all(re.search(r"\d", value) for value in values))
    is_id = are_ids and (names_id(title) or group_rank(title) is not None)
    # Classes are words or small numbers, and each has more than a patient's few rows.
    is_id |= 10 < len(values) >= values.total() / 6 and all(map(_CODE.search, values))
    return is_id or suggests_attribute(title) or holds_attribute(table.columns[title])


def _mark_columns(table: Table, free: Sequence[str]) -> list[str]:
    """A column such as `male` is left out, unless it stands among the findings."""
    titles = [title for title in free if title not in table.untitled and not means_unlabelled(title)]
    titles = [title for title in titles if holds_marks(table.columns[title])]
    plain = [position for position, title in enumerate(titles) if not suggests_attribute(title)]
    among = titles[plain[0] : plain[-1] + 1] if plain else []
    return [title for title in among if squeezed(title) not in ("sex", "gender", "male", "female")]


def _marks_in(table: Table, titles: Sequence[str]) -> set[Mark | None]:
    return {mark_in(cell) for title in titles for cell in set(table.columns[title]) if cell}


def _varies(cells: Sequence[str]) -> bool:
    """A column that says yes in every row but a blank one does not vary."""
    marks = {mark_in(cell) for cell in set(cells) if cell} - {Mark.MISSING, None}
    return len(marks) > 1 or (marks == {Mark.PRESENT} and cells.count("") >= SMALLEST_CLASS)


def _reading_of(table: Table, title: str, reason: str = "") -> Reading:
    """A column that marks only the positive rows, or that has uncertain marks, is one finding and not classes."""
    cells, marks = table.columns[title], _marks_in(table, [title]) - {Mark.MISSING}
    is_finding = (marks == {Mark.PRESENT} and "" in cells) or marks == {Mark.PRESENT, Mark.ABSENT, Mark.UNCERTAIN}
    return Reading(Form.MARKS if is_finding and title not in table.untitled else Form.COLUMN, [title], reason)


def _long_form(table: Table, path: str, free: Sequence[str], options: DataOptions) -> Reading | None:
    """Finds a column of findings and one of yes and no, where each image has a row for each finding."""
    images = table.columns[path]
    if 2 * len(set(images)) > len(images) + 1 and not any(squeezed(title) == "present" for title in free):
        return None
    marked = [title for title in free if holds_marks(table.columns[title])]
    for title in free:
        names = value_counts(table.columns[title])
        if title in marked or len(names) < 2 or are_numbers(names) or holds_attribute(table.columns[title]):
            continue
        is_complete = len(set(zip(images, table.columns[title], strict=True))) >= 0.9 * len(set(images)) * len(names)
        # Readers, visits and regions have such rows too, so something must say that these are findings.
        is_meant = last_word_rank(title) is not None or options.target == FINDINGS or _has_wanted(names, options)
        for mark_title in marked:
            says_presence = squeezed(mark_title) in ("present", "presence")
            if (is_complete and (is_meant or says_presence)) or (is_meant and says_presence):
                return Reading(Form.LONG, [title, mark_title], "each image has a row for each finding")
    return None


def _wanted(options: DataOptions) -> list[str]:
    return [str(name) for name in [*options.findings, *as_list(options.finding)]]


def _has_wanted(cells: Sequence[str] | dict[str, int], options: DataOptions) -> bool:
    if not options.names_findings:
        return False
    separator = separator_in(cells) or "|"
    names = {label_key(piece) for cell in set(cells) for piece in pieces(unlisted(cell), separator)}
    return all(label_key(name) in names for name in _wanted(options))


def _named(table: Table, free: Sequence[str], long: Reading | None, options: DataOptions) -> Reading | None:
    """Returns the reading that the user's settings name."""
    reason = "you named it"
    if options.columns.label is not None:
        if (title := table.title_for(options.columns.label)) is None:
            return None
        if long and title in long.titles and not wants_classes(options):
            return long
        is_finding = options.finding is not None and spelling(title) == spelling(str(options.finding))
        return Reading(Form.MARKS if is_finding else Form.COLUMN, [title], reason)
    titles = {spelling(title): title for title in reversed(free) if holds_marks(table.columns[title], stray_share=0.2)}
    if options.names_findings and all(spelling(name) in titles for name in _wanted(options)):
        return Reading(Form.MARKS, list(dict.fromkeys(titles[spelling(name)] for name in _wanted(options))), reason)
    return None


def _distinct(table: Table, titles: Sequence[str]) -> list[str]:
    """Of columns that say the same, the first is kept."""
    kept: list[str] = []
    for title in titles:
        if not any(say_the_same(table.columns[title], table.columns[other]) for other in kept):
            kept.append(title)
    return kept


def _likeliest_first(table: Table, titles: Sequence[str]) -> list[str]:
    def order(title: str) -> tuple[bool, bool, int, bool]:
        rank = last_word_rank(title)
        is_numbered = are_numbers(value_counts(table.columns[title]))
        return label_rank(title) is None, rank is None, rank or 0, is_numbered

    return sorted(titles, key=order)


def _by_title(table: Table, free: Sequence[str], fitting: Sequence[str]) -> tuple[str | None, bool]:
    """Returns the column that is called as labels are, and whether another such column disputes it."""
    filled = [title for title in free if value_counts(table.columns[title]) and not holds_files(table.columns[title])]
    titled = _likeliest_first(table, [title for title in filled if label_rank(title) is not None])
    if not titled:
        return None, False
    varied = [title for title in titled if len(value_counts(table.columns[title])) > 1] or titled[:1]
    if squeezed(varied[0]) in ("label", "labels"):
        return varied[0], False
    varied = [title for title in varied if not holds_measurements(table.columns[title])] or varied[:1]
    hinted = [title for title in fitting if last_word_rank(title) is not None and not holds_marks(table.columns[title])]
    best = next((title for title in varied if title in fitting), varied[0])
    counts = value_counts(table.columns[best])
    # A set may have hundreds of classes, but then they repeat.
    is_usable = best in fitting or (len(counts) > 1 and sorted(counts.values())[len(counts) // 2] >= SMALLEST_CLASS)
    rivals = _distinct(table, [best, *varied, *hinted])[1:] if is_usable else fitting
    return best, bool(rivals and fitting)


def _reader_columns(table: Table, titles: Sequence[str]) -> Reading | None:
    readers = [title for title in titles if names_reader(title)]
    values = [set(value_counts(table.columns[title])) for title in readers]
    if len(readers) < 2 or not set.intersection(*values):
        return None
    # `reader 1 grade` and `reader 1 quality` are two questions, not two readers.
    questions = {frozenset(word for word in words_of(title) if word.isalpha() and len(word) > 1) for title in readers}
    return Reading(Form.READERS, readers, "the majority of these readers decides") if len(questions) == 1 else None


def _guess(
    table: Table, path: str, free: Sequence[str], fitting: Sequence[str], worded: Sequence[str]
) -> Reading | None:
    """Returns the only likely column. `worded` are the `fitting` ones that do not just say yes or no."""
    if len(table.untitled) == len(table.columns):  # Lists put the class straight after the file, or before it.
        titles = list(table.columns)
        beside = titles[titles.index(path) + 1 :][:1] or titles[-2:-1]
        if beside and (beside[0] in fitting or list(free) == beside):
            return Reading(Form.COLUMN, beside, "it stands beside the files")
    if len(_distinct(table, fitting)) == 1:
        return _reading_of(table, fitting[0], _ONLY_ONE)
    if len(worded) == 1 and last_word_rank(worded[0]) is not None:
        return Reading(Form.COLUMN, list(worded), "its title suggests so, and the other candidates only say yes or no")
    return None


def _measurements(table: Table, free: Sequence[str], options: DataOptions) -> list[str]:
    """Returns the columns that could be a number to predict. Ids, dates and covariates could not."""

    def could_be(title: str) -> bool:
        values = value_counts(table.columns[title])
        if not (looks_measured(table.columns[title]) or (options.target == NUMBER and are_numbers(values))):
            return False
        is_whole = all(map(str.isdecimal, values))
        counts_rows = is_whole and len(values) == values.total() == max(map(int, values), default=0) + ("0" in values)
        is_id = counts_rows or (is_whole and (names_id(title) or group_rank(title) is not None))
        is_covariate = any(is_title_of(name, title) for name in options.covariates)
        return len(values) > 1 and not (is_id or is_covariate or holds_attribute(table.columns[title]))

    return (
        [] if options.only_classes or wants_findings(options) else _likeliest_first(table, list(filter(could_be, free)))
    )


def _among_numbers(titles: Sequence[str], certainty: Certainty, others: Sequence[Reading]) -> Choice:
    """An age or a size may be the outcome, but it is taken for that only if the table has no other measurement."""
    likely = [title for title in titles if not suggests_attribute(title)] or titles
    candidates = [*(Reading(Form.COLUMN, [title]) for title in dict.fromkeys([*likely, *titles])), *others]
    is_clear = len(titles) == 1 or (len(likely) == 1 and last_word_rank(likely[0]) is not None)
    return Choice(certainty, Reading(Form.COLUMN, [likely[0]], _ONLY_ONE) if is_clear else None, candidates)


def _unnamed(table: Table, path: str, free: Sequence[str], options: DataOptions) -> Choice:
    marked = _mark_columns(table, free)
    varied = [title for title in marked if _varies(table.columns[title])]
    possible = [title for title in free if title in varied or could_be_labels(table.columns[title])]
    fitting = _likeliest_first(
        table, [title for title in possible if title in marked or not _is_attribute(table, title)]
    )
    if containing := [title for title in fitting if _has_wanted(table.columns[title], options)]:
        free = fitting = containing
        marked = varied = []
    together = Reading(Form.MARKS, marked, "each says yes or no")
    are_classes = len(marked) > 1 and is_one_hot(table, marked)
    candidates = [_reading_of(table, title) for title in fitting or possible]
    candidates += [together] * (len(varied) > 1 and not wants_classes(options))

    numbers = _measurements(table, free, options)
    title, is_disputed = _by_title(table, free, fitting)
    if numbers and options.target == NUMBER and (title not in numbers or is_disputed):
        return _among_numbers(numbers, Certainty.TITLED, [])
    hinted = [Reading(Form.COLUMN, [number]) for number in numbers if last_word_rank(number) is not None]
    candidates += hinted
    if len(marked) > 1 and options.target == FINDINGS and not (title and separator_in(table.columns[title])):
        return Choice(Certainty.NAMED, together, candidates)
    if title and not is_disputed:
        return Choice(Certainty.TITLED, Reading(Form.COLUMN, [title], "its title says so"), candidates)
    if title and not are_classes:
        if title in fitting and len(_distinct(table, fitting)) == 1:
            return Choice(Certainty.TITLED, Reading(Form.COLUMN, [title], _ONLY_ONE), candidates)
        if title not in fitting and not holds_measurements(table.columns[title]):
            candidates.append(Reading(Form.COLUMN, [title]))
        return Choice(Certainty.TITLED, None, candidates)
    if readers := _reader_columns(table, fitting):
        return Choice(Certainty.MARKED, readers, candidates)
    if are_classes:
        return Choice(Certainty.MARKED, together._replace(reason="a row marks one of them"), candidates)
    worded = _distinct(table, [title for title in fitting if title not in marked])
    is_many = len(varied) >= _FEWEST_FINDINGS or (len(marked) > 1 and Mark.UNCERTAIN in _marks_in(table, marked))
    if is_many and not wants_classes(options):
        return Choice(Certainty.MARKED, None if worded and not wants_findings(options) else together, candidates)
    guess = _guess(table, path, free, fitting, worded)
    if numbers and not (guess or fitting):
        return _among_numbers(numbers, Certainty.MEASURED, [other for other in candidates if other not in hinted])
    if guess and guess.reason == _ONLY_ONE and hinted:
        guess = None
    if guess is None:
        candidates += [Reading(Form.COLUMN, [number]) for number in numbers if last_word_rank(number) is None]
    return Choice(Certainty.GUESSED if guess or fitting else Certainty.NONE, guess, candidates)


def choose_labels(table: Table, path: str, free: Sequence[str], options: DataOptions) -> Choice:
    """Returns the reading that the table leaves no doubt about, or else the candidates."""
    if options.columns.label == NO_COLUMN:
        return Choice(Certainty.NONE, None)
    long = _long_form(table, path, free, options)
    if (named := _named(table, free, long, options)) or options.columns.label is not None:
        return Choice(Certainty.NAMED if named else Certainty.NONE, named)
    if long and not wants_classes(options):
        return Choice(Certainty.TITLED, long)
    return _unnamed(table, path, free, options)
