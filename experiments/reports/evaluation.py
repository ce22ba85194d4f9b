"""The page and the tables of one model on one test set."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from capsnets.evaluation.mistakes import confident_mistakes
from capsnets.evaluation.result import Evaluation, TestSet
from capsnets.formats.tables import write_table
from capsnets.uncertainty.predictor import Predictor
from experiments.reports import gallery, opening, scores, uncertainty
from experiments.reports.characteristics import add_characteristics, parts_of
from experiments.reports.headings import page_about
from experiments.reports.leading import disease_first
from experiments.reports.methods import external_methods_text
from experiments.reports.page import Page
from experiments.reports.submission import FILES_NOTE, write_for_paper

log = logging.getLogger(__name__)

SPREAD_SAMPLES = 100  # as in the paper's figures
_PUBLIC_SETS = {"noise", "digits", "mnist", "fashion_mnist", "cifar10"}


def page_for(predictor: Predictor, test: TestSet) -> Page:
    facts = f"{predictor.facts()['params']:,} parameters."
    if not test.is_external:
        page = page_about(f"Evaluation: {predictor.name}", facts, test.data)
        page.warnings = list(dict.fromkeys([*page.warnings, *test.warnings]))
        return page
    facts += f" {test.images.size:,} labelled {test.data.unit}. {FILES_NOTE}"
    return Page(f"External validation: {predictor.name} on {test.data.title}", facts, list(test.warnings))


def add_scores(page: Page, result: Evaluation, folder: Path) -> None:
    data, manifest = result.test.data, result.test.manifest
    write_table(folder / "splits.csv", data.by_file(manifest))
    for name in "predictions", "group_predictions", "frames", "subgroups":
        if (record := getattr(result, name)) is not None:
            write_table(folder / f"{name}.csv", record)
    page.opening = opening.of_evaluation(result)
    if result.test.is_external:
        scores.add_external(page, result)
    scores.add_scores(page, result)
    classes = disease_first(result.predictions, result.predictor.calibration.options.positive)
    add_characteristics(page, data, manifest, classes, parts_of(data, manifest))


def add_mistakes(page: Page, result: Evaluation, folder: Path) -> None:
    """With the curves and, for an external validation, the files for a paper."""
    predictor = result.predictor
    scores.add_curves(
        page, {predictor.name: result.predictions}, predictor.calibration.options.positive, predictor.decision_rule
    )
    if result.test.is_external:
        write_for_paper(page, folder, external_methods_text(result), is_external=True)
    write_table(folder / "mistakes.csv", mistakes := confident_mistakes(result.predictions))
    gallery.add_mistakes(page, mistakes, result.test.data, lambda _: predictor)


def add_spreads(page: Page, own: Predictor, other: Predictor | None, test: TestSet, ood: Mapping[str, Split]) -> None:
    """Single predictions over many draws of the weights."""
    predictors = {own.name: Predictor(own.models, SPREAD_SAMPLES, own.seed, own.calibration)}
    predictors |= {f"{other.name} (eval.compare)": other} if other else {}
    known = test.labelled.sample(4)
    groups = {"familiar": ([known], [f"true: {own.target.describe(label)}" for label in known.labels])}
    if strange := {name: split.sample(2) for name, split in ood.items()}:
        groups["unfamiliar"] = list(strange.values()), [name for name, split in strange.items() for _ in split.rows]
    for key, (splits, titles) in groups.items():
        images = torch.cat([split.pictures(slice(None)) for split in splits])
        inputs = [split.take(slice(None))[0] for split in splits]
        samples = {
            name: torch.cat([predictor(part).samples for part in inputs], 1) for name, predictor in predictors.items()
        }
        private = not test.data.source.public or (key == "unfamiliar" and not set(ood) <= _PUBLIC_SETS)
        uncertainty.add_spreads(page, key, images, titles, samples, own.classes, private)
