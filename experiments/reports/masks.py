"""The sentence of a run's or a study's report on whether its heat maps point into the masks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from capsnets.evaluation.peaks import measure_peaks, samples_with_masks
from capsnets.models.covariates import CovariatesAlone
from capsnets.predictions import Predictions
from capsnets.uncertainty.predictor import Predictor
from datamodules.columns import SAMPLE
from datamodules.manifest import Manifest
from experiments.reports.explanations import FOCUS, describe_pointing
from experiments.reports.page import Page


def add_pointing(
    page: Page, predictions: Predictions, manifest: Manifest, predictor_for: Callable[[dict[str, Any]], Predictor]
) -> dict[str, float]:
    """Returns the metrics. `predictor_for` gives the model that answered a row, and so did not train on it."""
    if not (manifest.masks or manifest.boxes):
        return {}
    lead_of = {manifest.sample_name(lead): lead for lead in manifest.leads.tolist()}
    names = predictions.table[SAMPLE if manifest.has_frames else "path"].astype(str)
    table = predictions.table[names.isin(lead_of) & ~names.duplicated() & predictions.table["error"].isna()]
    if not (rows := table.to_dict("records")) or isinstance(predictor_for(rows[0]).models[0], CovariatesAlone):
        return {}
    leads, classes = np.array(names[table.index].map(lead_of)), predictions.target.leading(table)
    chosen = samples_with_masks(manifest, leads)
    found = measure_peaks(manifest, [(predictor_for(rows[at]), int(leads[at]), int(classes[at])) for at in chosen])
    if found is None:
        return {}
    said = describe_pointing(found, f"test {manifest.unit}")
    said += f" It was measured on {found.images:,} of the {len(leads):,}." * (found.images < len(leads))
    page.add(FOCUS, f"{said} Each map is for the model's own answer. task=explain draws the maps.")
    return {name: value for name, value in found.metrics("mask").items() if value is not None}
