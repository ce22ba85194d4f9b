"""task=predict: predictions.csv and a triage page for a file or a folder."""

import logging
import os
from pathlib import Path
from typing import Any

import pandas as pd

from capsnets.formats.tables import escape, to_csv, write_table
from capsnets.predictions import Predictions
from capsnets.uncertainty.groups import answer_groups, has_group_answers
from capsnets.uncertainty.predicting import predict_batches
from capsnets.uncertainty.predictor import Predictor
from capsnets.uncertainty.shift import Shift, ShiftTest
from experiments.console import print_table
from experiments.reports.page import Page
from experiments.reports.triage import Triage, fill_page
from experiments.runs.run import Run
from experiments.runs.trained import load_trained

log = logging.getLogger(__name__)

_ROWS_SHOWN = 40


def _plain_path(path: str) -> str:
    """Returns a path that a spreadsheet will not take for a formula."""
    return path if escape(path) == path else os.path.join(".", path)


def _shown(row: dict[str, Any], name: str, predictor: Predictor) -> dict[str, str]:
    """The advice has no title."""
    cells = {} if row["error"] else predictor.target.shown_cells(row)
    advice = f"unreadable: {row['error']}" if row["error"] else f"refer: {row['reason']}" if row["refer"] else ""
    return {predictor.unit.capitalize(): name, **cells, "": advice}


def _write_page(
    run: Run, predictor: Predictor, triage: Triage, shift: Shift | None, groups: pd.DataFrame | None
) -> None:
    page = Page("Triage", f"By {predictor.name}. This page shows your images and their names, and is never uploaded.")
    if shift and shift.is_found:
        page.warnings.append(shift.warning)
    page.warnings += predictor.cautions()
    fill_page(page, triage, predictor, shift, groups)
    page.publish(run.folder, run.tracker)


def _append(path: Path, table: pd.DataFrame) -> None:
    with path.open("ab") as file:
        file.write(to_csv(table.assign(path=table["path"].map(_plain_path).astype(object)), header=not file.tell()))


def perform(run: Run) -> None:
    inputs = run.config.require("input", "FOLDER")
    trained = load_trained(run.config)
    predictor = trained.predictor
    manifest, leads = predictor.find_samples(inputs)
    trained.require_supported_risk()
    trained.calibrate_if_possible()
    trained.start(run)
    partial, partial_frames = (run.folder / f"{name}.partial.csv" for name in ("predictions", "frames"))
    for path in partial, partial_frames:
        path.unlink(missing_ok=True)
    triage, shift_test = Triage(predictor.target, manifest), ShiftTest(predictor.calibration)
    shown: list[dict[str, str]] = []
    grouped = []
    for of_batch, predictions, frames in predict_batches(predictor, manifest, leads, shift_test):
        rows = (table := predictions.table).head(_ROWS_SHOWN - len(shown)).to_dict("records")
        shown += (_shown(row, manifest.sample_name(lead), predictor) for row, lead in zip(rows, of_batch, strict=False))
        triage.add(table, of_batch, frames)
        grouped += [table] * ("group" in table)
        _append(partial, table)
        if frames is not None:
            _append(partial_frames, frames)
    groups = None
    if grouped and has_group_answers(predictor, whole := pd.concat(grouped, ignore_index=True), is_labelled=False):
        write_table(
            run.folder / "group_predictions.csv",
            groups := answer_groups(predictor, Predictions(predictor.target, whole)).table,
        )
    if partial_frames.exists():
        partial_frames.replace(run.folder / "frames.csv")
    partial.replace(target := run.folder / "predictions.csv")
    counts = triage.counts
    run.add_metrics({f"predict/{name}": count for name, count in counts.items()})
    if shift := shift_test.result():
        run.add_metrics({"predict/shifted": int(shift.is_found), "predict/shift_p": shift.p_value})
    _write_page(run, predictor, triage, shift, groups)

    titles = max((list(cells) for cells in shown), key=len)
    print_table(titles, [[cells.get(title, "") for title in titles] for cells in shown])
    if counts["images"] > len(shown):
        log.info(f"... and {counts['images'] - len(shown):,} more.")
    log.info(predictor.decision_rule)
    log.info(f"{counts['referred']:,} of {counts['images']:,} referred, {counts['flagged']:,} as unfamiliar: {target}")
    if groups is not None:
        log.info(f"One answer for each of the {len(groups):,} patients: {run.folder / 'group_predictions.csv'}")
    log.info(f"The most doubtful, as pictures: {run.folder / 'report.html'}")
    if shift and shift.is_found:
        log.warning(shift.warning)
    log.info("This is a research tool, not a medical device.")
    if counts["unreadable"]:
        raise ValueError(
            f"{counts['unreadable']:,} of the {predictor.unit}s could not be read. The error column says why."
        )
