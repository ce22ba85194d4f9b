"""Writes the generated tables into the docs."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks import paper_tables, tables
from benchmarks.ledger_rows import Rows
from benchmarks.records import RESULTS, read_differences, read_runs
from benchmarks.runs import CHECKOUT
from experiments.reports.markup import markdown_table
from experiments.runs.files import write_text
from experiments.runs.ledger import read_ledger

Tables = Mapping[str, Callable[[], Iterator[list[str]]]]
_BLOCK = re.compile(r"<!-- table: (\w+) -->\n(?:\|.*\n)*")


def pages() -> list[Path]:
    return [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def all_tables(results: Path = RESULTS) -> Tables:
    """Each table is named after its function, which yields its header and then its rows."""
    ours = tables.Results(read_runs(results), read_differences(results))
    of_papers = Rows(read_ledger(RESULTS / "papers.csv"))
    bound = {table.__name__: partial(table, ours) for table in tables.TABLES}
    return bound | {table.__name__: partial(table, of_papers) for table in paper_tables.TABLES}


def with_tables(text: str, known: Tables) -> str:
    """Replaces the table under each `<!-- table: NAME -->`."""

    def block(match: re.Match[str]) -> str:
        if match[1] not in known:
            raise ValueError(f"There is no table {match[1]}. Choose from {', '.join(known)}.")
        header, *rows = known[match[1]]()
        rows = rows or [["Not measured yet", *[""] * (len(header) - 1)]]
        return f"<!-- table: {match[1]} -->\n{markdown_table(header, *rows)}\n"

    return _BLOCK.sub(block, text)


def write_tables(results: Path) -> None:
    known = all_tables(results)
    for page, text in {page: with_tables(page.read_text(encoding="utf-8"), known) for page in pages()}.items():
        write_text(page, text)
