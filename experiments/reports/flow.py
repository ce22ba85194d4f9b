"""The flow of a study's images: found, excluded and split."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from capsnets.targets.base import Wording
from datamodules.manifest import Manifest
from datamodules.tables import sample_table
from experiments.reports.canvas import as_drawing, grid, short
from experiments.reports.characteristics import SPLITS
from experiments.reports.page import Table

if TYPE_CHECKING:  # It imports Lightning, which an evaluation does not need.
    from capsnets.evaluation.study import Study

_CLASSES_LISTED = 6
_OF_CANDIDATES = "unreadable", "unlabelled", "uncertain"  # Masks, scout views and the like never were samples.


@dataclass
class Flow:
    excluded: dict[str, int]  # by reason
    files: dict[str, int]  # left out before files were joined into samples, by reason
    included: int
    classes: dict[str, int]  # or findings
    wording: Wording
    unit: str  # what is counted, in the plural
    groups: int  # that the user's table or the files name
    ungrouped: int  # images with no patient
    copies: int  # samples that share a picture with another
    leaks: int
    units: int
    folds: int
    parts: dict[str, str]  # the least and the most images in a fold

    @property
    def found(self) -> int:
        return self.included + sum(self.excluded.values())


def span(values: Any, style: str = ",.0f") -> str:
    low, high = f"{min(values):{style}}", f"{max(values):{style}}"
    return low if low == high else f"{low} to {high}"


def left_out_files(manifest: Manifest) -> dict[str, int]:
    """Counts by reason the files that could have been used. Those that a named table omits were never meant."""
    reasons = {*_OF_CANDIDATES, *["unlisted"] * (manifest.options.csv is None)}
    return dict(Counter(file.reason for file in manifest.remarks.left_out if file.reason in reasons).most_common())


def _count_with_copies(manifest: Manifest) -> int:
    """A sample's own files may be alike, as two phases of one heart are, and that makes no copy."""
    if manifest.copies is None:
        return 0
    rows = pd.DataFrame({"lead": manifest.lead_of_row, "picture": manifest.copies})[manifest.is_in_use]
    return int(rows["lead"][rows.groupby("picture")["lead"].transform("nunique") > 1].nunique())


def flow_of(study: "Study") -> Flow:
    plan = study.plan
    manifest = plan.manifest
    rows = sample_table(manifest)
    used = rows[manifest.is_in_use[rows.index]]
    files, joins_files = left_out_files(manifest), bool(manifest.series) or len(rows) < len(manifest)
    excluded, files = ({}, files) if joins_files else (files, {})
    excluded |= {f"class {name}": int(count) for name, count in rows["label"].drop(used.index).value_counts().items()}
    totals = manifest.labels.counts(used.index.to_numpy())

    def counts(part: str) -> Any:
        planned = [plan.count(fold.split, part) for fold in plan.folds]  # runs of format 2 recorded no counts
        return study.folds[f"{part}/images"].dropna() if f"{part}/images" in study.folds else planned

    return Flow(
        excluded=excluded,
        files=files,
        included=len(used),
        classes={name: totals[name] for name in manifest.classes},
        wording=study.target.wording,
        unit=manifest.unit,
        groups=used["group"][used["group"] != ""].nunique(),
        ungrouped=int((used["group"] == "").sum()),
        leaks=study.leaks,
        copies=_count_with_copies(manifest),
        units=len(np.unique(manifest.units[used.index])),
        folds=len(plan.folds),
        parts={title: span(counts(part)) for part, title in SPLITS.items() if any(counts(part))},
    )


def flow_table(flow: Flow) -> Table:
    rows = [[f"Files left out first: {reason}", f"{count:,}"] for reason, count in flow.files.items()]
    rows += [["Found", f"{flow.found:,}"]]
    rows += [[f"Excluded: {reason}", f"{count:,}"] for reason, count in flow.excluded.items()]
    rows += [
        ["Included", f"{flow.included:,}"],
        *([f"{flow.wording.noun.capitalize()} {k}", f"{n:,}"] for k, n in flow.classes.items()),
    ]
    rows += [["Patients", f"{flow.groups:,}"]] * bool(flow.groups)
    rows += [["Left out of the scores as leaks", f"{flow.leaks:,}"]] * bool(flow.leaks)
    rows += [[f"{title}, in a fold", count] for title, count in flow.parts.items()]
    caption = (
        f"The included {flow.unit} form {flow.units:,} groups. A group holds a patient's images and all their copies."
    )
    return Table("flow", [flow.unit.capitalize(), "Count"], rows, caption if flow.units < flow.included else "")


@as_drawing
def flow_chart(flow: Flow) -> Figure:
    figure, ((axes,),) = grid(1, 1, 7.5, 4.6)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.axis("off")

    def box(x: float, y: float, *lines: str) -> Any:
        frame = {"boxstyle": "round,pad=0.6", "facecolor": "#f2f5f9", "edgecolor": "#566074"}
        return axes.text(x, y, "\n".join(lines), ha="center", va="center", bbox=frame, linespacing=1.4)

    def arrow(
        start: Any, end: Any, leaving: tuple[float, float] = (0.5, 0), entering: tuple[float, float] = (0.5, 1)
    ) -> None:
        style = {"arrowstyle": "-|>", "color": "#566074", "shrinkA": 0, "shrinkB": 0}
        start, end = start.get_bbox_patch(), end.get_bbox_patch()
        axes.annotate("", entering, leaving, xycoords=end, textcoords=start, arrowprops=style)

    classes = [f"{short(name, 24)}: {count:,}" for name, count in flow.classes.items()]
    classes = classes if len(classes) <= _CLASSES_LISTED else [f"{len(classes)} {flow.wording.plural}"]
    tied = f", in {flow.units:,} groups" if flow.units < flow.included else ""
    tied = f", of {flow.groups:,} patients" if flow.groups and not flow.ungrouped else tied
    found = box(0.5, 0.94, f"{flow.found:,} {flow.unit} found")
    included = box(0.5, 0.6, f"{flow.included:,} included{tied}", *classes)
    folds = box(0.5, 0.3, f"{flow.folds} folds, each with")
    arrow(found, included)
    arrow(included, folds)
    if reasons := [f"{short(reason, 24)}: {count:,}" for reason, count in flow.excluded.items()][:_CLASSES_LISTED]:
        arrow(found, box(0.86, 0.82, f"{sum(flow.excluded.values()):,} excluded", *reasons), (1, 0.5), (0, 0.5))
    for place, (title, count) in enumerate(flow.parts.items()):
        arrow(folds, box((place + 0.5) / len(flow.parts), 0.08, title, f"{count} {flow.unit}"))
    return figure
