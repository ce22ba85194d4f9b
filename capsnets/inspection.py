"""What is understood of an input, before anything is trained on it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from capsnets.keywords import option_changes, usual_options
from capsnets.showing import ShowsItself
from capsnets.targets import target_for
from datamodules.columns import SPLIT_NAMES
from datamodules.discover.covariate_checks import require_learnable_covariates
from datamodules.discover.inputs import Arrays, labelled_input
from datamodules.earlier.splits import split_as_stored
from datamodules.options import DataOptions
from datamodules.pipeline import build_manifest
from datamodules.remarks import FoundSequence
from datamodules.split.shortcuts import find_shortcuts
from datamodules.tables import file_table


class Inspection(ShowsItself):
    """This is the result of `inspect`.

    Attributes:
        manifest: A row for each file, with its `role`, the `reason` for that, its label, group, split and columns.
        sequences: A row for each series or sequence that was found, with its descriptions, exams and patients.
        notes: What was understood, such as the columns that are used.
        warnings: What could make a score mislead.
        refusal: Why a fit would stop at this input, or None.
    """

    def __init__(self, options: DataOptions, arrays: Arrays | None = None) -> None:
        self.rows = build_manifest(replace(options, skip_unreadable=True), arrays)
        self.refusal: ValueError | None = None
        try:
            self.rows = split_as_stored(self.rows)
            target_for(self.rows)
            require_learnable_covariates(self.rows)
        except ValueError as error:  # Such a set is still shown, since that is how one finds out why.
            if not len(self.rows):
                raise
            self.refusal = error
        rows, leads = self.rows, self.rows.leads
        self.scored = leads[~np.isin(np.array(rows.labels.texts(), object)[leads], list(options.exclude_classes))]
        self.shortcuts = find_shortcuts(rows, self.scored)
        self.unlogged_warnings = [
            f"{name} predicts the label by itself, with a balanced accuracy of {score:.0%}."
            for name, score, predicts in self.shortcuts
            if predicts
        ]
        if not options.skip_unreadable and any(file.reason == "unreadable" for file in rows.remarks.left_out):
            self.unlogged_warnings.append(
                "Training stops at the unreadable files. Mend them, or pass data.skip_unreadable=true."
            )
        self.manifest = file_table(rows)
        self.sequences = pd.DataFrame(rows.remarks.sequences, columns=list(FoundSequence._fields))
        self.notes = rows.remarks.notes
        self.warnings = [
            *([str(self.refusal)] if self.refusal else []),
            *rows.remarks.warnings,
            *self.unlogged_warnings,
        ]

    def summary(self) -> tuple[pd.DataFrame, list[str]]:
        rows = self.rows
        splits = rows.split_names[rows.leads]
        parts = {name: rows.leads[splits == name] for name in SPLIT_NAMES if name in splits} | {"All": rows.leads}
        return pd.DataFrame(
            {name: rows.labels.counts(leads) for name, leads in parts.items()}
        ), self.notes + self.warnings


def inspect(
    data: Any,
    *,
    groups: Any = None,
    label: str | None = None,
    target: str | None = None,
    findings: str | Sequence[str] | None = None,
    covariates: str | Sequence[str] | None = None,
    sample: str | None = None,
    sequences: str | Sequence[str] | None = None,
    masks: str | None = None,
) -> Inspection:
    """Show how an input is understood, as `task=inspect` does. Nothing is trained.

    Args:
        data: Anything that `fit` takes.
        groups: As in `fit`, and so are `label`, `target`, `findings`, `covariates`, `sample`, `sequences` and `masks`.

    Returns:
        The files as `manifest`, with `notes` and `warnings`. It shows itself in a notebook.
    """
    keywords = {"label": label, "target": target, "findings": findings, "covariates": covariates, "sample": sample}
    keywords |= {"sequences": sequences, "masks": masks}
    options, arrays = (
        (data.options, data.arrays)
        if hasattr(type(data), "test_dataloader")
        else labelled_input(usual_options(data), data, groups=groups)
    )
    return Inspection(replace(options, **option_changes(options, keywords)), arrays)
