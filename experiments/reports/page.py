"""A report as a list of sections, rendered to one self-contained HTML file."""

import base64
import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsnets.amounts import amount
from capsnets.evaluation.keys import interval_keys
from experiments.reports.terms import meanings_in
from experiments.runs.files import write_text
from experiments.runs.tracking import Tracker

if TYPE_CHECKING:
    from experiments.reports.canvas import Drawing

_MOST_INTERVALS_IN_A_LINE = 4


@dataclass
class Table:
    key: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    private: bool = False
    title: str = ""  # in the files for a paper; by default its section's
    notes: Sequence[str] = ()  # These hold for other tables too, and a page gives each once.

    @property
    def meanings(self) -> list[str]:
        return meanings_in(self.caption, *self.header, *(cell for row in self.rows for cell in row[:2]))


@dataclass
class Picture:
    key: str
    png: bytes
    caption: str
    private: bool = False  # it shows users' images, so it is uploaded only on request
    drawing: "Drawing | None" = None  # if it is wanted for a paper too
    notes: Sequence[str] = ()  # as a table's

    @classmethod
    def of(cls, key: str, drawing: "Drawing", caption: str, *notes: str) -> "Picture":
        return cls(key, drawing.render(), caption, drawing=drawing, notes=notes)

    @property
    def meanings(self) -> list[str]:
        return meanings_in(self.caption)

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@dataclass
class Headline:
    figures: dict[str, str]


@dataclass
class Gallery:
    """A gallery shows users' images with their file names, so it is never uploaded."""

    pictures: Sequence[Picture]
    caption: str
    compact: bool = False  # of thumbnails


@dataclass
class Checklist:
    items: Sequence[tuple[str, str]]  # a topic, and what is needed


@dataclass
class Folded:
    """These items are hidden until the reader opens them."""

    summary: str
    items: Sequence["Item"]


@dataclass
class Subheading:
    text: str


Item = str | Table | Picture | Headline | Gallery | Checklist | Folded | Subheading


class Captions:
    """Gives the captions of one document in turn, with each note and definition only the first time."""

    def __init__(self, repeats_notes: bool = False) -> None:
        self._repeats_notes = repeats_notes  # A table that is copied into a paper must say how it was scored.
        self._given: set[str] = set()

    def of(self, item: Table | Picture) -> str:
        new = [note for note in dict.fromkeys([*item.notes, *item.meanings]) if note not in self._given]
        self._given.update(item.meanings if self._repeats_notes else new)
        return " ".join(filter(None, [item.caption, *new]))

    def within_fold(self) -> "Captions":
        """A reader may never open a fold, so what is said in it does not count for the rest."""
        return copy.deepcopy(self)


def percent(fraction: float | None, digits: int = 1) -> str:
    return "" if fraction is None or fraction != fraction else f"{100 * fraction:.{digits}f}%"


def number(value: float | None, digits: int = 3) -> str:
    return "" if value is None or value != value else f"{value:z.{digits}f}"


def quantity(value: float | None) -> str:
    """This is for a value in the outcome's own unit, which may be of any size."""
    return "" if value is None or value != value else amount(value)


def with_interval(metrics: Mapping[Any, Any], key: str, style: Callable[[float | None], str] = number) -> str:
    """Returns the value, and its 95% interval if it has one."""
    value, low, high = (style(metrics.get(part)) for part in (key, *interval_keys(metrics, key)))
    return f"{value} ({low.removesuffix('%')} to {high.removesuffix('%')})" if value and low else value


def _apart(cell: str) -> tuple[str, str]:
    """Parts a value from its interval, so that a narrow column breaks between them."""
    match = re.fullmatch(r"(\S+) (\(\S+ to \S+\))", cell)
    return (match[1], match[2]) if match else (cell, "")


def _text_columns(table: Table) -> list[int]:
    """Returns the places of the columns that hold words, which are aligned left."""
    return [0, *{place for row in table.rows for place, cell in enumerate(row) if re.match(r"[^-+<\d]", cell)}]


def _is_crowded(table: Table) -> bool:
    """So many intervals do not fit beside their values, and all go below them."""
    return any(sum(bool(_apart(cell)[1]) for cell in row) > _MOST_INTERVALS_IN_A_LINE for row in table.rows)


@dataclass
class Page:
    title: str = "capsnets"
    subtitle: str = ""
    warnings: list[str] = field(default_factory=list)
    sections: dict[str, list[Item]] = field(default_factory=dict)
    opening: list[str] = field(default_factory=list)  # plain paragraphs, for a reader who stops there

    def add(self, section: str, *items: Item) -> None:
        self.sections.setdefault(section, []).extend(items)

    def put_last(self, section: str) -> None:
        self.sections[section] = self.sections.pop(section)

    def fold(self, section: str, summary: str) -> None:
        self.sections[section] = [Folded(summary, self.sections[section])]

    def items(self) -> Iterator[tuple[str, Item]]:
        """Yields each item with its section, whether it is folded or not."""
        for section, items in self.sections.items():
            for whole in items:
                for item in whole.items if isinstance(whole, Folded) else [whole]:
                    yield section, item

    def render(self) -> str:
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
        )
        return environment.get_template("page.html").render(
            page=self,
            captions=Captions(),
            apart=_apart,
            text_columns=_text_columns,
            is_crowded=_is_crowded,
            kind=lambda item: type(item).__name__,
        )

    def publish(self, folder: Path, tracker: Tracker) -> None:
        write_text(folder / "report.html", self.render())
        for _, item in self.items():
            if isinstance(item, Picture):
                tracker.image(item.key, item.png, item.private)
            elif isinstance(item, Table) and not item.private:
                tracker.table(item.key, item.header, item.rows)
