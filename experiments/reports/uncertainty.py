"""The sections on unfamiliar and distorted images."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import pandas as pd
from torch import Tensor

from capsnets.evaluation.robustness import DISTORTIONS, Robustness
from capsnets.uncertainty.options import OodScore
from capsnets.uncertainty.predictor import Predictor
from experiments.reports import plots
from experiments.reports.page import Page, Picture, Table, number, percent

_SECTION = "Uncertainty and unfamiliar images"
_OF_PAPER = "The VMG paper's measures are of the weights' draws alone, with no flattening on unfamiliar images."
_FLATTENED_SCORES = "max_probability", "entropy", "mutual_information"
_MEANS: dict[str, tuple[str, Callable[[float], str]]] = {
    "ood": ("Flagged as OOD", percent),
    "refer": ("Referred", percent),
    "confidence": ("Confidence", percent),
    "paper_confidence": ("The paper's", percent),
    "epistemic": ("Epistemic", partial(number, digits=4)),
    "paper_epistemic": ("The paper's", partial(number, digits=4)),
}


def add_ood(
    page: Page,
    test: pd.DataFrame,
    strange: Mapping[str, pd.DataFrame],
    metrics: Mapping[str, Any],
    predictor: Predictor,
) -> None:
    calibration = predictor.calibration
    options = calibration.options
    default = options.ood_score
    tables = {"test": test, **strange}
    target = predictor.target
    columns = {kind: f"{kind.capitalize()} uncertainty ({target.wording.doubt})" for kind in ("aleatoric", "epistemic")}
    if calibration.is_fitted:
        columns["ood_score"] = f"OOD score: {default}"
    panels = {
        title: {name: table[column].to_numpy() for name, table in tables.items()} for column, title in columns.items()
    }
    figure = plots.histograms(panels, predictor.thresholds.ood if calibration.is_fitted else None)
    kinds = (
        "Aleatoric uncertainty is doubt that all weight samples share. Epistemic is their disagreement, and what "
        "flattening adds on an unfamiliar image. A higher OOD score is stranger."
    )
    means = {title: shown for title, shown in _MEANS.items() if title in test}
    rows = [
        [name, f"{len(table):,}", *(style(table[column].mean()) for column, (_, style) in means.items())]
        for name, table in tables.items()
    ]
    header = ["Images", "Count", *(title for title, _ in means.values())]
    caption = f"The threshold on the {default} score lets {options.ood_keep:.0%} of held-out images pass."
    caption += f" Confidence and epistemic uncertainty are means. {_OF_PAPER}" * target.has_probabilities
    page.add(_SECTION, Picture("uncertainty", figure, kinds), Table("flagged", header, rows, caption))
    if not strange:
        page.fold(_SECTION, "How unsure the model was, and how unfamiliar the images were")
    titles = {score: f"{score} (default)" if score == default else score for score in get_args(OodScore)}
    titles = {score: title for score, title in titles.items() if score not in target.idle_ood_scores}
    if calibration.novelty.ramp and target.has_probabilities:
        titles |= {f"paper_{score}": f"{score}, the paper's" for score in _FLATTENED_SCORES}
    for name in strange:
        rows = [
            [title, *(number(metrics.get(f"ood/{name}/{score}/{key}")) for key in ("auroc", "aupr", "fpr95"))]
            for score, title in titles.items()
        ]
        caption = f"Telling {name} (the positives) from test images."
        header = [f"Score, against {name}", "AUROC", "AUPR", "FPR at 95% TPR"]
        page.add(_SECTION, Table(f"ood/{name}", header, rows, caption))


def add_robustness(page: Page, results: Robustness, images: int) -> None:
    figure = plots.robustness(results, {kind: distortion.unit for kind, distortion in DISTORTIONS.items()})
    caption = (
        f"On {images:,} test images. A model that knows its limits grows unsure, or flags images as out of "
        "distribution, as fast as its accuracy falls."
    )
    page.add("Robustness", Picture("robustness", figure, caption))


def add_spreads(
    page: Page,
    key: str,
    images: Tensor,
    titles: Sequence[str],
    samples: Mapping[str, Tensor],
    classes: Sequence[str],
    private: bool,
) -> None:
    """Adds the VMG paper's figures 3, 4 and 5. `key` is `familiar` or `unfamiliar`."""
    caption = f"{'Test' if key == 'familiar' else 'Out-of-distribution'} images, chosen at random."
    note = (
        "Bars are mean probabilities, and dots are single draws of the weights or of dropout. A deterministic model "
        "has no spread. Unless uncertainty.flatten is false, as in the VMG paper, they are flattened where the image "
        "is unfamiliar."
    )
    page.add(
        "Single predictions",
        Picture(key, plots.spreads(images, titles, samples, classes), caption, private, notes=[note]),
    )
