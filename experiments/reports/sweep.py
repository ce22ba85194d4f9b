"""The tables of a sweep, in every format."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from capsnets.formats.tables import write_table
from experiments.console import print_table
from experiments.reports import paper, plots
from experiments.reports.comparison import Comparison, compare
from experiments.reports.markup import to_latex, to_markdown
from experiments.reports.page import Page, Picture
from experiments.runs.files import write_text
from experiments.runs.ledger import write_ledger
from experiments.runs.results import Result
from experiments.runs.tracking import Tracker
from experiments.runs.wandb_run import holds_path

log = logging.getLogger(__name__)

_NOTE = "Each cell is the mean ± the standard deviation over n seeds. An empty cell has no finished run."
_CELL_FIELDS = "model", "data", "measure", "mean", "spread", "seeds", "paper", "low", "high"


def _add_curves(page: Page, runs: Sequence[Result]) -> None:
    section = "Figure 2: curves" if any(run.data in paper.DATA for run in runs) else "Curves"
    for column in sorted({run.column for run in runs}):
        histories: dict[str, list[plots.History]] = {}
        for run in runs:
            if run.column == column:
                try:
                    histories.setdefault(run.label, []).append(run.history())
                except (ValueError, OSError):
                    log.warning(f"No curve is drawn for {run.folder}: its metrics.csv is missing or damaged.")
        page.add(section, Picture(f"curves/{column}", plots.curves(histories), f"{column}: a line a seed."))


def _page(runs: Sequence[Result], comparisons: Sequence[Comparison]) -> Page:
    page = Page("Comparison", f"{len(runs)} runs. {_NOTE}")
    page.opening = [
        f"This page compares {len({run.label for run in runs})} models or settings on "
        f"{', '.join(sorted({run.data_name for run in runs}))}. The best on validation images was {runs[0].label}. "
        "Each run used one split, so small differences may be chance. task=study tests them on all the images."
    ]
    for comparison in comparisons:
        page.add(comparison.title, comparison.table())
    _add_curves(page, runs)
    return page


def _without_paths(runs: Sequence[Result]) -> list[Result]:
    """A row's name may hold a path, such as a file of weights. A number stands for each, so that rows stay apart."""
    numbers: dict[str, int] = {}

    def shown(key: str, value: str) -> str:
        is_path = value != "null" and holds_path(key, value)
        return f"path {numbers.setdefault(value, len(numbers) + 1)}" if is_path else value

    return [replace(run, marks={key: shown(key, value) for key, value in run.marks.items()}) for run in runs]


def write_report(runs: Sequence[Result], folder: Path, tracker: Tracker) -> None:
    comparisons = compare(runs)
    tables = {comparison.title: comparison.table() for comparison in comparisons}
    write_text(folder / "tables.md", to_markdown("Comparison", {"The cells": _NOTE}, tables))
    write_text(folder / "tables.tex", to_latex({"The cells": _NOTE}, tables))
    cells = [
        [comparison.key, *(getattr(cell, name) for name in _CELL_FIELDS)]
        for comparison in comparisons
        for cell in comparison.cells
    ]
    write_table(folder / "tables.csv", pd.DataFrame(cells, columns=["table", *_CELL_FIELDS]))
    write_ledger(folder / "runs.csv", runs)
    for title, table in tables.items():
        if table.key in ("error", "accuracy", "findings", "grades", "numbers", "paired", "shortcuts"):
            log.info(f"\n{title}")
            print_table(table.header, table.rows)
    shared = _without_paths(runs)
    hides_paths = any(hidden.label != run.label for hidden, run in zip(shared, runs, strict=True))
    if hides_paths and tracker.settings.name == "wandb" and not tracker.settings.images:
        _page(shared, compare(shared)).publish(folder, tracker)
        tracker = Tracker(folder)  # The page that stays in the folder has the paths.
    _page(runs, comparisons).publish(folder, tracker)
    log.info(f"Tables: {folder / 'report.html'}")
