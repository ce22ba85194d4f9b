"""task=inspect: what is understood of a set, before anything is trained on it."""

import logging

import numpy as np
import pandas as pd

from capsnets.formats.tables import write_table
from capsnets.inspection import Inspection
from datamodules.manifest import Manifest
from datamodules.progress import printable
from datamodules.tables import left_out_table, row_table, sample_table, splits_table
from experiments.console import print_table
from experiments.reports import inspection
from experiments.reports.headings import data_warnings
from experiments.reports.page import Page
from experiments.runs.run import Run

log = logging.getLogger(__name__)


def _facts(manifest: Manifest, rows: pd.DataFrame) -> dict[str, int]:
    return {
        "data/images": len(manifest),
        "data/samples": len(manifest.leads),
        "data/classes": len(manifest.labels.labelled_names(manifest.leads)),
        "data/groups": len(set(rows["group"]) - {""}),
        "data/copies": int((rows["copies"] != "").sum()),
        "data/left_out": len(manifest.remarks.left_out),
    }


def perform(run: Run) -> None:
    found = Inspection(run.config.data)
    manifest, refusal = found.rows, found.refusal
    rows, samples = (
        table.assign(split=table.get("split", "")) for table in (row_table(manifest), sample_table(manifest))
    )
    for warning in found.unlogged_warnings:
        log.warning(warning)

    run.start(tags=[manifest.options.name])
    run.add_metrics(_facts(manifest, rows))
    write_table(run.folder / "left_out.csv", left_out := left_out_table(manifest))
    if refusal is None:
        write_table(run.folder / "splits.csv", splits_table(manifest))
    warnings = list(dict.fromkeys([*found.warnings, *data_warnings(manifest)]))
    page = Page(f"Inspection of {manifest.title}", "" if refusal else manifest.describe(), warnings)
    page.opening = [
        f"This page shows how the {len(samples):,} {manifest.unit} of {manifest.title} were understood, before any "
        "training. Check the labels, the patients and the pictures below: a mistake here spoils every later score."
    ]
    counts = inspection.counts(samples, manifest)
    page.add("What was understood", *map(printable, found.notes), counts)
    if sequences := inspection.sequences(manifest):
        page.add("Series and sequences", sequences)
    inspection.add_samples(page, manifest)
    inspection.add_frames(page, manifest)
    inspection.add_groups(page, samples, manifest.unit)
    inspection.add_shortcuts(page, found.shortcuts, len(np.unique(manifest.strata[found.scored])))
    inspection.add_sizes(page, manifest)
    inspection.add_copies(page, rows, manifest)
    inspection.add_left_out(page, left_out)
    page.publish(run.folder, run.tracker)

    if sequences:
        print_table(sequences.header, sequences.rows)
        log.info(sequences.caption)
    print_table(counts.header, counts.rows)
    log.info(f"{counts.caption}\nReport: {run.folder / 'report.html'}")
    if refusal:
        raise refusal
