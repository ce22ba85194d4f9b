"""The page of task=predict: which images a person should look at first, and why."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from capsnets.questions.answers import AMBIGUOUS, UNCONFIRMED, WIDE_RANGE
from capsnets.targets import Target
from capsnets.targets.findings import DOUBTFUL_FINDING
from capsnets.uncertainty.columns import TOO_RISKY, UNCALIBRATED, UNFAMILIAR, UNREADABLE
from capsnets.uncertainty.predictor import Predictor
from capsnets.uncertainty.shift import FALSE_ALARMS, FEWEST_IMAGES, Shift
from datamodules import UnreadableImage
from datamodules.columns import SAMPLE
from datamodules.load.stream import describe_frame, read_sample
from datamodules.manifest import Manifest
from experiments.reports.leading import thresholded_class
from experiments.reports.page import Gallery, Headline, Page, Picture, Table

_ACCEPTED = ""  # in place of a reason
_SHOWN = {
    UNREADABLE: 50,
    UNFAMILIAR: 50,
    UNCALIBRATED: 50,
    TOO_RISKY: 50,
    AMBIGUOUS: 50,
    WIDE_RANGE: 50,
    UNCONFIRMED: 50,
    DOUBTFUL_FINDING: 50,
    _ACCEPTED: 10,
}
_MEANINGS = {
    UNREADABLE: "These files have no prediction.",
    UNFAMILIAR: "They are unlike the training images, so the prediction means little. The strangest come first.",
    UNCALIBRATED: "Nothing says how far its confidence can be trusted. The least confident come first.",
    TOO_RISKY: "Accepting them could exceed the error rate that was asked for. The least confident come first.",
    AMBIGUOUS: "Their prediction sets hold more than one class. The least confident come first.",
    WIDE_RANGE: "Their ranges hold more than two grades. The least confident come first.",
    UNCONFIRMED: "Another class is more probable, or their sets lack this one. The least confident come first.",
    DOUBTFUL_FINDING: "At least one finding may be present or absent. The least confident come first.",
    _ACCEPTED: "The least confident come first.",
}
_THUMBNAIL_SIDE = 192
_PATIENTS_SHOWN = 50
_SHOWN_AS = "\0"  # the key of a row's sample and its frames' shares, which no column can have


class Triage:
    """Counts the rows as they come, and keeps the most doubtful for each reason."""

    def __init__(self, target: Target, manifest: Manifest) -> None:
        self.target, self.manifest = target, manifest
        self.reasons = Counter[str]()
        self.classes = Counter[tuple[str, bool]]()  # by prediction, and by whether it is referred
        self.doubtful: dict[str, list[dict[str, Any]]] = {reason: [] for reason in _SHOWN}

    def add(self, table: pd.DataFrame, leads: Sequence[int], frames: pd.DataFrame | None) -> None:
        shares = {} if frames is None else dict(list(frames.groupby(SAMPLE, sort=False)["share"]))
        for row, lead in zip(table.astype(object).where(table.notna(), None).to_dict("records"), leads, strict=True):
            reason = row["reason"] or _ACCEPTED
            self.reasons[reason] += 1
            self.classes.update(() if row["error"] else self.target.calls(row))
            self.doubtful[reason].append(row | {_SHOWN_AS: (lead, shares.get(self.manifest.sample_name(lead)))})
        for reason, rows in self.doubtful.items():
            rows.sort(key=lambda row: -row["ood_score"] if row["ood"] else self.target.certainty(row))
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


def _answer(row: Mapping[str, Any], predictor: Predictor) -> str:
    threshold = predictor.target.describe_threshold(row, thresholded_class(predictor)) if "threshold" in row else ""
    return ". ".join(filter(None, [predictor.target.describe_answer(row), threshold]))


def _caption(row: Mapping[str, Any], name: str, frame: str, predictor: Predictor) -> str:
    lines = [
        str(Path(*Path(name).parts[-2:])),
        _answer(row, predictor),
        frame,
        row["reason"] and predictor.target.describe_doubt(row),
    ]
    return "\n".join(filter(None, lines))


def _thumbnails(rows: Sequence[Mapping[str, Any]], manifest: Manifest, predictor: Predictor) -> list[Picture]:
    """Reads the files again, since a person needs more pixels than the model. A sample shows its deciding frame."""
    pictures = []
    for row in rows:
        lead, shares = row[_SHOWN_AS]
        image, frame = manifest.scan_at(lead), ""
        with suppress(UnreadableImage):  # it has been moved since
            if shares is not None and not (read := read_sample(manifest, lead, *predictor.input)).error:
                place = int(shares.argmax())
                image = read.frame(place)
                frame = describe_frame({**read.places[place], "share": shares.max(), "frames": len(shares)})
            picture = image.picture(manifest.reader).copy()
            picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            png = io.BytesIO()
            picture.save(png, "PNG", icc_profile=None)
            pictures.append(Picture("scan", png.getvalue(), _caption(row, image.name, frame, predictor), private=True))
    return pictures


def _add_patients(page: Page, predictor: Predictor, groups: pd.DataFrame) -> None:
    shown = groups.sort_values("refer", ascending=False, kind="stable").head(_PATIENTS_SHOWN)
    rows = [
        [
            row["group"] or row["path"],
            f"{row['samples']:,}",
            _answer(row, predictor) if row.get("prediction") is not None else "",
            row["reason"] or "",
        ]
        for row in shown.astype(object).where(shown.notna(), None).to_dict("records")
    ]
    caption = f"{len(rows):,} of the {len(groups):,} in group_predictions.csv, the referred ones first."
    if predictor.group_decision_rule != predictor.decision_rule:
        caption += f" {predictor.group_decision_rule}"
    header = ["Patient", f"{predictor.unit.capitalize()}s", "Answer", "Referred, because"]
    page.add("Patients", Table("patients", header, rows, caption, True))


def _shift_note(shift: Shift | None) -> str:
    if shift is None:
        return f"The batch as a whole was not tested for a shift: that needs {FEWEST_IMAGES} images and a calibration."
    found = "differ from" if shift.is_found else "look like"
    return (
        f"As a whole, these images {found} the training images (p = {shift.p_value:.3f}; the limit is {FALSE_ALARMS})."
    )


def _add_summary(page: Page, triage: Triage, unit: str, notes: Sequence[str]) -> None:
    counts, classes = triage.counts, triage.target.explained
    answer = "an answer" if triage.target.has_probabilities else f"an estimate of {classes[0]}"
    page.opening = [
        f"A model gave {answer} for {counts['images'] - counts['unreadable']:,} new {unit}s, and asks a person "
        f"to look at {counts['referred']:,}. No labels were used, so this page cannot say how many answers are right."
    ]
    figures = {
        f"{unit.capitalize()}s": counts["images"],
        "Referred to a person": counts["referred"],
        "Unfamiliar": counts["flagged"],
    }
    rows = [[name, *(f"{triage.classes[name, referred]:,}" for referred in (False, True))] for name in classes]
    page.add("Summary", Headline({title: f"{count:,}" for title, count in figures.items()}), *notes)
    if triage.target.has_probabilities:
        page.add("Summary", Table("predicted", ["Prediction", "Not referred", "Referred"], rows, private=True))


def fill_page(
    page: Page, triage: Triage, predictor: Predictor, shift: Shift | None, groups: pd.DataFrame | None
) -> None:
    _add_summary(
        page, triage, predictor.unit, [f"{predictor.decision_rule} {predictor.referral_rule}", _shift_note(shift)]
    )
    if groups is not None:
        _add_patients(page, predictor, groups)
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
            page.add(section, Gallery(_thumbnails(rows, triage.manifest, predictor), caption, compact=True))
