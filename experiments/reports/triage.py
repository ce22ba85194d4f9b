"""The page of task=predict: which images a person should look at first, and why."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from capsnets.evaluation.decisions import describe_answer
from capsnets.evaluation.table import parse_set
from capsnets.uncertainty.shift import FALSE_ALARMS, FEWEST_IMAGES, Shift
from capsnets.uncertainty.tabulate import AMBIGUOUS, TOO_RISKY, UNCALIBRATED, UNFAMILIAR, UNREADABLE
from datamodules import UnreadableImage
from datamodules.reading.image import ImageReader
from experiments.reports.page import Gallery, Headline, Page, Picture, Table

_ACCEPTED = ""  # in place of a reason
_SHOWN = {UNREADABLE: 50, UNFAMILIAR: 50, UNCALIBRATED: 50, TOO_RISKY: 50, AMBIGUOUS: 50, _ACCEPTED: 10}
_MEANINGS = {
    UNREADABLE: "These files have no prediction.",
    UNFAMILIAR: "They are unlike the training images, so the prediction means little. The strangest come first.",
    UNCALIBRATED: "Nothing says how far its confidence can be trusted. The least confident come first.",
    TOO_RISKY: "Accepting them could exceed the error rate that was asked for. The least confident come first.",
    AMBIGUOUS: "Their prediction sets hold more than one class. The least confident come first.",
    _ACCEPTED: "The least confident come first.",
}
_THUMBNAIL_SIDE = 192


class Triage:
    """Counts the rows as they come, and keeps the most doubtful for each reason."""

    def __init__(self) -> None:
        self.reasons = Counter[str]()
        self.classes = Counter[tuple[str, bool]]()  # by prediction, and by whether it is referred
        self.doubtful: dict[str, list[dict[str, Any]]] = {reason: [] for reason in _SHOWN}

    def add(self, table: pd.DataFrame) -> None:
        for row in table.astype(object).where(table.notna(), None).to_dict("records"):
            reason = row["reason"] or _ACCEPTED
            self.reasons[reason] += 1
            self.classes[row["prediction"], row["refer"]] += 1
            self.doubtful[reason].append(row)
        for reason, rows in self.doubtful.items():
            rows.sort(key=lambda row: -row["ood_score"] if row["ood"] else row["confidence"] or 0)
            del rows[_SHOWN[reason] :]

    @property
    def counts(self) -> dict[str, int]:
        images = self.reasons.total()
        return {
            "images": images,
            "flagged": self.reasons[UNFAMILIAR],
            "referred": images - self.reasons[_ACCEPTED],
            "unreadable": self.reasons[UNREADABLE],
        }


def _caption(row: Mapping[str, Any]) -> str:
    lines = [str(Path(*Path(row["path"]).parts[-2:])), describe_answer(row)]
    if row["reason"] == AMBIGUOUS:
        lines.append(f"Referred: {' or '.join(parse_set(row['prediction_set']))}")
    elif row["reason"]:
        lines.append(f"Referred: {row['reason']}")
    return "\n".join(lines)


def _thumbnails(rows: Sequence[Mapping[str, Any]], reader: ImageReader) -> list[Picture]:
    """From the files again, since a person needs more pixels than the model."""
    pictures = []
    for row in rows:
        try:
            picture = reader.decode(Path(row["path"]))
        except UnreadableImage:  # it has been moved since
            continue
        picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        png = io.BytesIO()
        picture.save(png, "PNG", icc_profile=None)
        pictures.append(Picture("scan", png.getvalue(), _caption(row), private=True))
    return pictures


def _shift_note(shift: Shift | None) -> str:
    if shift is None:
        return f"The batch as a whole was not tested for a shift: that needs {FEWEST_IMAGES} images and a calibration."
    found = "differ from" if shift.is_found else "look like"
    return (
        f"As a whole, these images {found} the training images (p = {shift.p_value:.3f}; the limit is {FALSE_ALARMS})."
    )


def _add_summary(page: Page, triage: Triage, classes: Sequence[str], notes: Sequence[str]) -> None:
    counts = triage.counts
    figures = {"Images": counts["images"], "Referred to a person": counts["referred"], "Unfamiliar": counts["flagged"]}
    rows = [[name, *(f"{triage.classes[name, referred]:,}" for referred in (False, True))] for name in classes]
    page.add("Summary", Headline({title: f"{count:,}" for title, count in figures.items()}), *notes)
    page.add("Summary", Table("predicted", ["Prediction", "Not referred", "Referred"], rows, private=True))


def fill_page(
    page: Page, triage: Triage, classes: Sequence[str], rule: str, shift: Shift | None, reader: ImageReader
) -> None:
    """`rule` says in words how images are decided, and which are referred."""
    _add_summary(page, triage, classes, [rule, _shift_note(shift)])
    for reason, rows in triage.doubtful.items():
        if not rows:
            continue
        count = triage.reasons[reason]
        section = f"{reason.capitalize() or 'Not referred'} ({count:,})"
        caption = _MEANINGS[reason]
        if count > len(rows):
            caption += f" Here are {len(rows)} of {count:,}; predictions.csv has all."
        if reason == UNREADABLE:
            cells = [[row["path"], row["error"]] for row in rows]
            page.add(section, Table("unreadable", ["File", "Why"], cells, caption, private=True))
        else:
            page.add(section, Gallery(_thumbnails(rows, reader), caption, compact=True))
