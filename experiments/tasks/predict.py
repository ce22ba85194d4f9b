"""task=predict: predictions.csv for a file or a folder."""

import csv
import logging
import os
from collections import Counter

from experiments.console import print_table
from experiments.files import csv_cell
from experiments.prediction import Row, calibrate_if_possible, columns, format_set, input_files, predict_files
from experiments.reporting.page import number, percent
from experiments.run import Run
from experiments.settings import as_list, required
from experiments.subject import load_subject

log = logging.getLogger(__name__)

_ROWS_SHOWN = 40
_ROWS_BETWEEN_LINES = 1024


def _cells(row: Row) -> list[object]:
    path = (
        row["path"] if csv_cell(row["path"]) == row["path"] else os.path.join(".", row["path"])
    )  # text, and still a path
    row = row | {"path": path, "prediction_set": format_set(row["prediction_set"] or [])}
    return [f"{value:.7g}" if isinstance(value, float) else csv_cell(value) for value in row.values()]


def _shown(row: Row) -> list[str]:
    if row["error"]:
        return [row["path"], "", "", "", "", f"unreadable: {row['error']}"]
    advice = "refer: unfamiliar image" if row["ood"] else "refer: unsure" if row["refer"] else ""
    doubt = number(row["epistemic"])
    return [row["path"], row["prediction"], percent(row["confidence"]), doubt, ", ".join(row["prediction_set"]), advice]


def perform(run: Run) -> None:
    files = input_files(as_list(required(run.config, "input", "FOLDER")))
    subject = load_subject(run.config, run.typed, ensemble=True)
    calibrate_if_possible(subject)
    subject.start(run, "Prediction")
    target, partial = run.folder / "predictions.csv", run.folder / "predictions.partial.csv"
    counts, shown = Counter[str](), list[list[str]]()
    with partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns(subject.model.classes))
        for row in predict_files(subject, files):
            writer.writerow(_cells(row))
            counts.update(images=1, flagged=bool(row["ood"]), referred=row["refer"], unreadable=bool(row["error"]))
            if len(shown) < _ROWS_SHOWN:
                shown.append(_shown(row))
            if counts["images"] % _ROWS_BETWEEN_LINES == 0:
                log.info(f"{counts['images']:,} images done.")
    partial.replace(target)
    run.add_metrics({f"predict/{name}": int(count) for name, count in counts.items()})
    print_table(["Image", "Prediction", "Confidence", "Epistemic", "Set", ""], shown)
    if counts["images"] > len(shown):
        log.info(f"... and {counts['images'] - len(shown):,} more.")
    log.info(f"{counts['referred']:,} of {counts['images']:,} referred, {counts['flagged']:,} as unfamiliar: {target}")
    log.info("This is a research tool, not a medical device.")
    if counts["unreadable"]:
        raise ValueError(f"{counts['unreadable']:,} of the images could not be read. The error column says why.")
