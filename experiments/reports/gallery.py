"""The errors, as pictures."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from capsnets.explain.cases import explain_samples
from capsnets.targets.base import Wording
from capsnets.targets.findings import PRESENT
from capsnets.training.features import cached_features
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.stream import describe_frame
from datamodules.manifest import Manifest
from experiments.reports.explanation_plots import exhibit
from experiments.reports.leading import thresholded_class
from experiments.reports.page import Gallery, Page, Picture

Row = dict[str, Any]
_MOST_SHOWN = 12


def _pictures(
    table: pd.DataFrame, target: str, manifest: Manifest, predictor_for: Callable[[Row], Predictor], say: Any
) -> tuple[list[Picture], str]:
    """Returns the first rows' heat maps for the class in the column `target`, and a sentence on their method."""
    leads = {manifest.name_of(lead): lead for lead in manifest.leads.tolist()}
    pictures, method, explained = [], "", ""
    for row in table.head(_MOST_SHOWN).to_dict("records"):
        if row["path"] in leads:  # a name that is not valid Unicode does not come back from a CSV as it was
            predictor = predictor_for(row)
            is_named = all(predictor.target.questions)  # A row is then about one of several questions.
            explained = predictor.target.describe_heatmap_of_answer()
            with cached_features(predictor.models, manifest.options):
                name = predictor.target.explained_in(row, target)
                maps = explain_samples(predictor, manifest, np.array([leads[row["path"]]]), name, in_full=False)
            shown = maps.predictions.iloc[0].to_dict()
            said = f"{row['finding']}. {say(row)}" if is_named else say(row)
            caption = "\n".join(
                filter(None, [os.sep.join(shown["path"].split(os.sep)[-2:]), said, describe_frame(shown)])
            )
            figure = exhibit(maps.pictures[0], maps.heatmaps[0], predictor.target.is_signed)
            pictures.append(Picture(target, figure, caption, private=True))
            method = maps.method.replace("_", " ")
    return pictures, f"Each heat map shows {explained}, by {method}."


def add_mistakes(
    page: Page,
    mistakes: pd.DataFrame,
    manifest: Manifest,
    predictor_for: Callable[[Row], Predictor],
    positive: str | None,
    wording: Wording,
) -> None:
    def say(row: Row) -> str:
        predictor = predictor_for(row)
        called = PRESENT if all(predictor.target.questions) else positive or thresholded_class(predictor)
        said = predictor.target.describe_mistake(row), predictor.target.describe_threshold(row, called)
        return ". ".join(filter(None, said))

    pictures, how = _pictures(mistakes, "prediction", manifest, predictor_for, say)
    caption = f"{len(pictures)} of {len(mistakes):,}; mistakes.csv lists all. {how}"
    page.add(wording.mistakes, Gallery(pictures, caption) if len(mistakes) else wording.no_mistakes)


def add_suspects(
    page: Page, suspects: pd.DataFrame, manifest: Manifest, predictor_for: Callable[[Row], Predictor]
) -> None:
    def say(row: Row) -> str:
        return predictor_for(row).target.describe_suspect(row)

    pictures, how = _pictures(suspects, "suggested", manifest, predictor_for, say)
    caption = (
        f"{len(pictures)} of the {len(suspects):,} images in suspect_labels.csv. Models that never saw them are fairly "
        f"sure of another answer. The label may be wrong, or the image may be hard: only a person can tell. {how}"
    )
    page.add("Labels to check", Gallery(pictures, caption) if len(suspects) else "No label is contradicted.")
