"""task=inspect: what is understood of a set, before anything is trained on it."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from capsnets.formats.tables import write_table
from datamodules import ImageDataModule
from datamodules.progress import printable
from datamodules.split.shortcuts import find_shortcuts
from experiments.console import print_table
from experiments.reports import inspection
from experiments.reports.headings import data_warnings
from experiments.reports.page import Page, percent
from experiments.runs.run import Run

log = logging.getLogger(__name__)


def _manifest(data: ImageDataModule) -> tuple[pd.DataFrame, ValueError | None]:
    """A set that cannot be split is still shown, since that is how one finds out why."""
    listing = data.listing
    try:
        return data.manifest, None
    except ValueError as error:
        if listing.empty:
            raise
        return listing.assign(split=""), error


def _facts(data: ImageDataModule, manifest: pd.DataFrame) -> dict[str, int]:
    return {
        "data/images": len(manifest),
        "data/samples": len(data.samples.leads),
        "data/classes": len(data.source.findings) or manifest["label"].nunique(),
        "data/groups": len(set(manifest["group"]) - {""}),
        "data/copies": int((manifest["copies"] != "").sum()),
        "data/left_out": len(data.left_out),
    }


def perform(run: Run) -> None:
    options = run.config.data
    data = ImageDataModule(replace(options, skip_unreadable=True))
    manifest, refusal = _manifest(data)
    source = data.source
    samples = data.by_sample(manifest)
    rows = samples.index[~samples["label"].isin(list(map(str, options.exclude_classes)))].to_numpy()
    shortcuts = find_shortcuts(source, data.units, rows)
    findings = [
        f"{name} predicts the label by itself, with a balanced accuracy of {percent(score, 0)}."
        for name, score, predicts in shortcuts
        if predicts
    ]
    if not options.skip_unreadable and "unreadable" in set(data.left_out["reason"]):
        findings.append("Training stops at the unreadable files. Mend them, or pass data.skip_unreadable=true.")
    for finding in findings:
        log.warning(finding)

    run.start(tags=[options.name])
    run.add_metrics(_facts(data, manifest))
    write_table(run.folder / "left_out.csv", data.left_out)
    if refusal is None:
        write_table(run.folder / "splits.csv", data.by_file(manifest))
    warnings = [*([str(refusal)] if refusal else []), *data_warnings(data), *findings]
    page = Page(f"Inspection of {data.title}", "" if refusal else data.describe(), warnings)
    page.opening = [
        f"This page shows how the {len(samples):,} {data.unit} of {data.title} were understood, before any training. "
        "Check the labels, the patients and the pictures below: a mistake here spoils every later score."
    ]
    counts = inspection.counts(samples, source, data.unit)
    page.add("What was understood", *map(printable, data.notes), counts)
    inspection.add_samples(page, source)
    inspection.add_frames(page, data.samples)
    inspection.add_groups(page, samples)
    inspection.add_shortcuts(page, shortcuts, len(np.unique(source.labels[rows])))
    inspection.add_sizes(page, source)
    inspection.add_copies(page, manifest, source, data.finds_near_copies)
    inspection.add_left_out(page, data.left_out)
    page.publish(run.folder, run.tracker)
    print_table(counts.header, counts.rows)
    log.info(f"{counts.caption}\nReport: {run.folder / 'report.html'}")
    if refusal:
        raise refusal
