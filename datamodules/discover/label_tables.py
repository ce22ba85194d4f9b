"""Which tables give the labels. Where their content leaves that open, the user is asked."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from datamodules.columns import TRAIN
from datamodules.discover.cells import SMALLEST_CLASS, holds_measurements, separator_in, summary, value_counts
from datamodules.discover.label_choice import choose_labels
from datamodules.discover.label_columns import FINDINGS, Form, Reading, read_labels, require_plain_cells
from datamodules.discover.listing import ROW, file_key
from datamodules.discover.number_labels import UnclearLabel
from datamodules.discover.roles import Roles
from datamodules.discover.table import override, stacked
from datamodules.discover.titles import last_word_rank
from datamodules.discover.words import first_spellings, is_missing
from datamodules.options import NO_COLUMN, DataOptions
from datamodules.remarks import some

_MOST_OFFERS = 20


class Family:
    """Tables with the same columns, such as one for each split. Their labels are decided together."""

    def __init__(self, members: Sequence[Roles], options: DataOptions) -> None:
        self.members, self.options = members, options
        self.table = stacked([roles.table for roles in members])
        keys = [title for title in members[0].rows.keys if last_word_rank(title) is None]
        keys = keys if options.columns.label is None else []
        self.free = [title for title in members[0].free if title not in keys and all(title in m.free for m in members)]
        self.certainty, self.chosen, self.candidates = choose_labels(self.table, members[0].path, self.free, options)

    def __str__(self) -> str:
        return some((roles.table for roles in self.members), most=3)

    @cached_property
    def files(self) -> list[list[str]]:
        return [list(map(file_key, files)) for roles in self.members for files in roles.files]

    @cached_property
    def images(self) -> set[str]:
        return {key for keys in self.files for key in keys}

    def labelled(self) -> list[Roles]:
        """Gives the tables their labels, and returns them. One whose label cells are all empty has none."""
        assert self.chosen
        labels, start = read_labels(self.table, self.chosen, self.options), 0
        for roles in self.members:
            require_plain_cells(roles.table, self.chosen)
            stop = start + len(roles.table.lines)
            if len(self.members) == 1 or any(value_counts(roles.table.columns[title]) for title in labels.titles):
                roles.labels = labels._replace(rows=labels.rows[start:stop])
            start = stop
        return [roles for roles in self.members if roles.labels]


def families_of(tables: Sequence[Roles], options: DataOptions) -> list[Family]:
    alike = defaultdict(list)
    for roles in tables:
        alike[roles.path, *roles.table.columns].append(roles)
    return [Family(members, options) for members in alike.values()]


def without_extracts(families: Sequence[Family]) -> list[Family]:
    """A table about a few of another's images, such as one of boxes, is no rival to it."""
    return [
        a for a in families if not any(a.images <= b.images and 2 * len(a.images) < len(b.images) for b in families)
    ]


def without_overlap(labelled: Sequence[Roles]) -> list[Roles]:
    """Tables may share the images out, but only one may speak for any image of a split."""
    images = {roles: {file_key(path) for files in roles.files for path in files} for roles in labelled}
    kept = [
        a for a in labelled if not any(images[a] <= images[b] and 2 * len(images[a]) < len(images[b]) for b in labelled)
    ]
    for position, first in enumerate(kept):
        for second in kept[position + 1 :]:
            shared = len(images[first] & images[second])
            is_one_split = (first.split_by_name or TRAIN) == (second.split_by_name or TRAIN)
            if shared and (is_one_split or 2 * shared > min(len(images[first]), len(images[second]))):
                names = some(roles.table for roles in kept)
                raise ValueError(f"Several tables label the same images: {names}. Choose one with data.csv=.")
    return kept


def _settings_for_classes(family: Family, title: str) -> list[str]:
    """Returns all that a run on this column needs, so that the advice works as it is given."""
    cells = family.table.columns[title]
    settings = [override("columns.label", family.table.choice_for(title))]
    if holds_measurements(cells) or separator_in(cells):
        return settings
    if any(map(is_missing, set(cells))) and not all(roles.rows.are_ids for roles in family.members):
        settings.append("data.skip_unlabelled=true")
    spellings = first_spellings(cell for cell in cells if not is_missing(cell))
    sizes = Counter(spellings[cell] for cell in cells if cell in spellings)
    rare = [name for name, size in sizes.items() if size < SMALLEST_CLASS]
    if rare and len(sizes) - len(rare) > 1:
        settings.append(override("exclude_classes", json.dumps(rare, ensure_ascii=False, separators=(",", ":"))))
    return settings


def _offer(family: Family, reading: Reading, families: Sequence[Family]) -> str:
    table, title = family.table, reading.titles[0]
    meaning = summary(table.columns[title])
    if len(reading.titles) > 1:
        settings, meaning = [override("target", FINDINGS)], f"{some(reading.titles, most=8)} as findings"
    elif reading.form == Form.MARKS:
        settings = [override("finding", title)]
    else:
        settings = _settings_for_classes(family, title)
    rivals = [other for other in families if other is not family and other.images & family.images]
    if any(title in other.table.columns or (len(reading.titles) > 1 and other.candidates) for other in rivals):
        settings.append(override("csv", table.sheet.path))
    return f"{' '.join(settings)}  # {meaning}"


def question(offers: Sequence[tuple[Family, Reading]], families: Sequence[Family], has_classes: bool) -> ValueError:
    """Returns the error that lists each plausible label with its values, and with the settings that choose it."""
    lines = [_offer(family, reading, families) for family, reading in offers[:_MOST_OFFERS]]
    if more := [reading.titles[0] for _, reading in offers[_MOST_OFFERS:]]:
        lines.append(f"data.columns.label= with one of: {some(more, most=100)}")
    lines += [f"data.columns.label={NO_COLUMN}  # the folders are the classes"] * has_classes
    asked = dict.fromkeys(family for family, _ in offers)
    problem = f"It is not clear which column of {some(asked)} holds the labels."
    return UnclearLabel("\n  ".join([f"{problem} Pass one of:", *lines]))


def lack_of_labels(family: Family) -> ValueError:
    """Returns the error for a table in which no column looks like labels."""
    table = family.table
    filled = [title for title in family.free if title != ROW and any(table.columns[title])]
    if not filled:
        return ValueError(f"{family} lists images but no labels. Add a label column, or name another with data.csv.")
    return ValueError(
        f"No column of {family} holds numbers, or a few classes that repeat. Add such a column, or pass "
        f"{table.offer('label', filled)}."
    )
