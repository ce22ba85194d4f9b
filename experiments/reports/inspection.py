"""The sections of task=inspect. Only a public set's pictures and tables may be uploaded."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from datamodules.labels import NumberLabels
from datamodules.manifest import Manifest
from datamodules.progress import printable
from datamodules.remarks import some
from datamodules.split.shortcuts import Shortcut
from experiments.reports.canvas import as_png, grid, short, show_image
from experiments.reports.flow import span
from experiments.reports.page import Folded, Gallery, Page, Picture, Table, percent

_SPLITS = "train", "val", "calibration", "test", "excluded", "unused"
_SAMPLES = 8
_SAMPLES_WITH_FRAMES = 4
_MOST_CLASSES = 20
_MOST_ROWS = 15
_MOST_FAMILIES = 12
_MOST_COPIES = 4


def _groups(rows: pd.DataFrame) -> int:
    return int(rows["group"][rows["group"] != ""].nunique())


def _label_title(manifest: Manifest) -> str:
    labels = manifest.labels
    return printable(labels.title) if isinstance(labels, NumberLabels) else labels.noun.capitalize()


def counts(samples: pd.DataFrame, manifest: Manifest) -> Table:
    splits = [split for split in _SPLITS if split in set(samples["split"])]
    has_groups = _groups(samples) > 0

    def cell(rows: pd.DataFrame) -> str:
        return f"{len(rows):,}" + (f" ({_groups(rows):,})" if has_groups else "")

    def line(name: str, rows: pd.DataFrame) -> list[str]:
        return [printable(name), *(cell(rows[rows["split"] == split]) for split in splits), cell(rows)]

    lines = [line(name, samples[manifest.labels.members(name)[samples.index]]) for name in manifest.labels.names]
    lines.append(line("All", samples))
    caption = manifest.unit.capitalize() + (", and in brackets their groups." if has_groups else ". None has a group.")
    return Table("counts", [_label_title(manifest), *splits, "All"], lines, caption, private=True)


def sequences(manifest: Manifest) -> Table | None:
    """A chosen sequence may be a part of several names, so those in use are listed apart from all that were found."""
    if not manifest.remarks.sequences:
        return None
    lines = [
        [printable(found.name), printable(some(found.spellings, most=4)), f"{found.exams:,}", f"{found.patients:,}"]
        for found in manifest.remarks.sequences
    ]
    used = f"In use: {printable(some(manifest.sequences))}." if manifest.sequences else "Each scan is a sample."
    caption = f"{used} data.sequences chooses by a part of the name or the description."
    return Table("sequences", ["Sequence", "Described as", "Exams", "Patients"], lines, caption, private=True)


def add_groups(page: Page, table: pd.DataFrame, unit: str) -> None:
    grouped = table[table["group"] != ""].groupby("group", sort=False)
    sizes = grouped.size().sort_values(ascending=False, kind="stable")
    if sizes.empty:
        return
    lines = []
    for name, size in sizes.head(_MOST_ROWS).items():
        rows = grouped.get_group(name)
        lines.append([printable(name), f"{size:,}", *(", ".join(rows[key].unique()) for key in ("label", "split"))])
    summary = (
        f"{len(sizes):,} groups have from {sizes.min():,} to {sizes.max():,} {unit}, with a median of "
        f"{sizes.median():g}."
    )
    if sizes.min() == sizes.max():
        summary = f"{len(sizes):,} groups have {sizes.min():,} {unit if sizes.min() > 1 else unit[:-1]} each."
    if alone := len(table) - sizes.sum():
        summary += f" {alone:,} {unit} have no group."
    largest = Table("groups", ["Group", unit.capitalize(), "Labels", "Splits"], lines, private=True)
    page.add("Groups", summary, Folded(f"The {len(lines)} largest", [largest]))


@as_png
def _rows_of_images(
    rows: Mapping[str, np.ndarray], columns: int, titles: Mapping[str, Sequence[str]] | None = None
) -> Figure:
    """Each row is uint8 [images, channels, size, size]."""
    figure, axes = grid(len(rows), columns, 1.2, 1.4 if titles else 1.2)
    for line, (name, chosen) in zip(axes, rows.items(), strict=True):
        for panel, pixels in zip(line, chosen, strict=False):
            show_image(panel, torch.from_numpy(pixels / 255))
        for panel, title in zip(line, titles[name] if titles else (), strict=False):
            panel.set_title(short(title, 14))
        for panel in line[len(chosen) :]:
            panel.set_axis_off()
        line[0].set_ylabel(short(name, 16))
    return figure


def add_samples(page: Page, manifest: Manifest) -> None:
    rng = np.random.default_rng(0)
    rows = {
        manifest.labels.stratum_names[label]: manifest.pictures.images[
            rng.permutation(np.flatnonzero(manifest.strata == label))[:_SAMPLES]
        ]
        for label in np.unique(manifest.strata)[:_MOST_CLASSES]
    }
    channels, size = manifest.pictures.images.shape[1:3]
    caption = (
        f"Random images as a model gets them: {size} by {size} pixels, {'grey' if channels == 1 else 'in colour'}."
    )
    if len(manifest.labels.stratum_names) > _MOST_CLASSES:
        caption += f" These are the first {_MOST_CLASSES} rows."
    page.add("Samples", Picture("samples", _rows_of_images(rows, _SAMPLES), caption, not manifest.public))


def add_frames(page: Page, manifest: Manifest) -> None:
    if not manifest.has_frames:
        return
    rows: dict[str, np.ndarray] = {}
    titles: dict[str, list[str]] = {}
    counts = manifest.frame_counts[manifest.leads]
    for lead in np.random.default_rng(0).permutation(manifest.leads)[:_SAMPLES_WITH_FRAMES].tolist():
        ids = manifest.pictures.frame_ids(manifest.members[lead])
        name = f"{len(rows) + 1}. {Path(manifest.sample_name(lead)).name}"
        shown = np.unique(np.linspace(0, len(ids) - 1, _SAMPLES).round().astype(int))
        rows[name] = manifest.pictures.pixels(ids[shown])
        if len(manifest.sequences) > 1:
            titles[name] = [manifest.sequence_name(row) for row in manifest.frame_rows[ids[shown]]]
    caption = f"Each row shows up to {_SAMPLES} frames of one sample. Samples have {span(counts)} frames."
    if len(manifest.sequences) > 1:
        caption += " Above each frame is its sequence."
    png = _rows_of_images(rows, max(2, *map(len, rows.values())), titles)
    page.add("Samples", Picture("frames", png, caption, not manifest.public))


def add_sizes(page: Page, manifest: Manifest) -> None:
    if manifest.pictures.stored_as is None:
        return
    forms = pd.DataFrame({name: manifest.pictures.stored_as[name] for name in ("width", "height", "bits")})
    lines = []
    for label, rows in forms.groupby(manifest.strata):
        sizes = rows.value_counts(["width", "height"])
        width, height = sizes.index[0]
        spans = [
            f"{low:,}" if low == high else f"{low:,} to {high:,}" for low, high in rows.agg(["min", "max"]).T.values
        ]
        depths = ", ".join(f"{bits} ({count:,})" for bits, count in rows["bits"].value_counts().items())
        commonest = f"{width} x {height} ({percent(sizes.iloc[0] / len(rows), 0)})"
        lines.append([printable(manifest.labels.stratum_names[label]), *spans[:2], commonest, depths])
    header = [_label_title(manifest), "Width", "Height", "Commonest size", "Bits (images)"]
    caption = "The sizes are those in the files. The bits are those of the pixels as they were read."
    page.add("Sizes and depths", Table("sizes", header, lines, caption, not manifest.public))


def add_shortcuts(page: Page, shortcuts: Sequence[Shortcut], classes: int) -> None:
    if not shortcuts:
        return
    lines = [[name, percent(score), "yes" if predicts else "no"] for name, score, predicts in shortcuts]
    caption = (
        f"Each by itself, cross-validated by group. Chance is {percent(1 / classes)}. A model can score as well as "
        "these with no sign of the disease, if it can see them in the pictures."
    )
    header = ["Feature", "Balanced accuracy", "Predicts the label"]
    page.add("Shortcuts", Table("shortcuts", header, lines, caption, private=True))


def add_copies(page: Page, table: pd.DataFrame, manifest: Manifest) -> None:
    if not manifest.finds_near_copies:
        page.add("Copies", "Only exact copies were looked for. data.near_copies=true finds the others.")
    copies = table[table["copies"] != ""]
    if copies.empty:
        page.add("Copies", "No copies were found.")
        return
    families = copies.groupby("copies")
    spread = families[["label", "split"]].nunique()
    mixed, parted = (spread > 1).sum()
    page.add(
        "Copies",
        f"{len(copies):,} images are copies of {len(spread):,} pictures. The copies of {mixed:,} pictures differ in "
        f"their label, and those of {parted:,} in their split. The column copies of splits.csv marks them all.",
    )
    pictures = []
    for key in spread.sort_values(["label", "split"], ascending=False).index[:_MOST_FAMILIES]:
        rows = families.get_group(key).head(_MOST_COPIES)
        names = [printable(f"{row.label}, {row.split}: {row.path}") for row in rows.itertuples()]
        png = _rows_of_images({"": manifest.pictures.images[rows.index.to_numpy()]}, len(rows))
        pictures.append(Picture("copies", png, "\n".join(names), private=True))
    page.add("Copies", Gallery(pictures, "Those with different labels or splits come first."))


def add_left_out(page: Page, left_out: pd.DataFrame) -> None:
    if left_out.empty:
        page.add("Left out", "Every file that looks like an image is used.")
    for reason, rows in left_out.groupby("reason"):
        lines = [[printable(row.path), row.detail] for row in rows.head(_MOST_ROWS).itertuples()]
        caption = "left_out.csv lists them all." if len(rows) > _MOST_ROWS else ""
        page.add(
            "Left out", Table(f"left_out/{reason}", [f"{len(rows):,} {reason} files", "Why"], lines, caption, True)
        )
