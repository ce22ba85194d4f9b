"""task=report: the paper's tables and ours, from run folders alone."""

import logging
from collections.abc import Sequence
from pathlib import Path

from experiments.console import print_table
from experiments.files import write_csv, write_text
from experiments.reporting import plots
from experiments.reporting.comparison import compare
from experiments.reporting.ledger import read_ledger, write_ledger
from experiments.reporting.markup import to_latex, to_markdown
from experiments.reporting.page import Page, Picture
from experiments.reporting.runs import Result, find_runs
from experiments.run import Run
from experiments.settings import as_path, required
from experiments.tracking import Tracker

log = logging.getLogger(__name__)

_NOTE = "Each cell is the mean ± the standard deviation over n seeds. An empty cell has no finished run."


def _add_curves(page: Page, runs: Sequence[Result]) -> None:
    for column in sorted({run.column for run in runs}):
        histories: dict[str, list[plots.History]] = {}
        for run in runs:
            if run.column == column:
                try:
                    histories.setdefault(run.label, []).append(run.history())
                except (ValueError, OSError):
                    log.warning(f"No curve is drawn for {run.folder}: its metrics.csv is missing or damaged.")
        page.add("Figure 2: curves", Picture(f"curves/{column}", plots.curves(histories), f"{column}: a line a seed."))


def write_report(runs: Sequence[Result], folder: Path, tracker: Tracker) -> None:
    comparisons = compare(runs)
    tables = {comparison.title: comparison.table() for comparison in comparisons}
    write_text(folder / "tables.md", to_markdown(tables, _NOTE))
    write_text(folder / "tables.tex", to_latex(tables, _NOTE))
    fields = "model", "data", "measure", "mean", "spread", "seeds", "paper"
    cells = ({"table": c.key} | {name: getattr(cell, name) for name in fields} for c in comparisons for cell in c.cells)
    write_csv(folder / "tables.csv", cells)
    write_ledger(folder / "runs.csv", runs)
    page = Page("Comparison", f"{len(runs)} runs. {_NOTE}")
    for title, table in tables.items():
        page.add(title, table)
        if table.key in ("accuracy", "shortcuts"):
            log.info(f"\n{title}")
            print_table(table.header, table.rows)
    _add_curves(page, runs)
    page.publish(folder, tracker)
    log.info(f"Tables: {folder / 'report.html'}")


def perform(run: Run) -> None:
    folder = as_path(required(run.config, "input", "outputs"))
    runs = find_runs(folder)
    if not runs:
        raise ValueError(f"There is no finished training run under {folder}. Give a sweep's or a run's folder.")
    ledger = as_path(run.config["runs_csv"]) if run.config["runs_csv"] else None
    earlier = read_ledger(ledger) if ledger else []
    run.start()
    write_report(runs, run.folder, run.tracker)
    if ledger:
        write_ledger(ledger, runs, earlier)
        log.info(f"Rows for {len(runs)} runs: {ledger}")
