"""task=predict: predictions.csv and a triage page for a file or a folder."""

import logging
import os
from typing import Any

from capsnets.evaluation.table import parse_set
from capsnets.formats.tables import escape, to_csv
from capsnets.uncertainty.cautions import cautions, referral_rule
from capsnets.uncertainty.shift import Shift, ShiftTest
from datamodules.inputs import list_inputs
from experiments.console import print_table
from experiments.reports.page import Page, number, percent
from experiments.reports.triage import Triage, fill_page
from experiments.runs.run import Run
from experiments.runs.trained import TrainedModel, load_trained

log = logging.getLogger(__name__)

_ROWS_SHOWN = 40


def _plain_path(path: str) -> str:
    """Text to a spreadsheet, and still a path."""
    return path if escape(path) == path else os.path.join(".", path)


def _shown(row: dict[str, Any]) -> list[str]:
    if row["error"]:
        return [row["path"], "", "", "", "", f"unreadable: {row['error']}"]
    advice = f"refer: {row['reason']}" if row["refer"] else ""
    members = ", ".join(parse_set(row["prediction_set"]))
    return [row["path"], row["prediction"], percent(row["confidence"]), number(row["epistemic"]), members, advice]


def _write_page(run: Run, trained: TrainedModel, triage: Triage, shift: Shift | None) -> None:
    predictor = trained.predictor
    page = Page("Triage", f"By {predictor.name}. This page shows your images and their names, and is never uploaded.")
    if shift and shift.is_found:
        page.warnings.append(shift.warning)
    page.warnings += cautions(predictor.calibration, predictor.classes)
    rule = f"{predictor.decision_rule} {referral_rule(predictor.calibration, predictor.classes)}"
    fill_page(page, triage, predictor.classes, rule, shift, predictor.reader)
    page.publish(run.folder, run.tracker)


def perform(run: Run) -> None:
    inputs = list_inputs(run.config.require("input", "FOLDER"))
    trained = load_trained(run.config)
    trained.require_supported_risk()
    trained.calibrate_if_possible()
    trained.start(run)
    target = run.folder / "predictions.csv"
    partial = run.folder / "predictions.partial.csv"
    triage = Triage()
    shift_test = ShiftTest(trained.predictor.calibration)
    shown: list[list[str]] = []
    with partial.open("wb") as file:
        for batch, table in enumerate(trained.predictor.predict_batches(inputs, shift_test)):
            shown += map(_shown, table.head(_ROWS_SHOWN - len(shown)).to_dict("records"))
            triage.add(table)
            table["path"] = table["path"].map(_plain_path).astype(object)
            file.write(to_csv(table, header=not batch))
    partial.replace(target)
    counts = triage.counts
    run.add_metrics({f"predict/{name}": count for name, count in counts.items()})
    if shift := shift_test.result():
        run.add_metrics({"predict/shifted": int(shift.is_found), "predict/shift_p": shift.p_value})
    _write_page(run, trained, triage, shift)

    print_table(["Image", "Prediction", "Probability", "Epistemic", "Set", ""], shown)
    if counts["images"] > len(shown):
        log.info(f"... and {counts['images'] - len(shown):,} more.")
    log.info(trained.predictor.decision_rule)
    log.info(f"{counts['referred']:,} of {counts['images']:,} referred, {counts['flagged']:,} as unfamiliar: {target}")
    log.info(f"The most doubtful, as pictures: {run.folder / 'report.html'}")
    if shift and shift.is_found:
        log.warning(shift.warning)
    log.info("This is a research tool, not a medical device.")
    if counts["unreadable"]:
        raise ValueError(f"{counts['unreadable']:,} of the images could not be read. The error column says why.")
