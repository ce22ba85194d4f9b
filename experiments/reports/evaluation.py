"""The page and the tables of one model on one test set."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from capsnets.evaluation.mistakes import confident_mistakes
from capsnets.evaluation.result import Evaluation, TestSet
from capsnets.formats.tables import write_table
from capsnets.uncertainty.predictor import Predictor
from datamodules.batches import Split
from experiments.reports import gallery, scores, uncertainty
from experiments.reports.headings import page_about
from experiments.reports.page import Page

log = logging.getLogger(__name__)

SPREAD_SAMPLES = 100  # as in the paper's figures
_PUBLIC_SETS = {"noise", "digits", "mnist", "fashion_mnist", "cifar10"}


def page_for(predictor: Predictor, test: TestSet) -> Page:
    facts = f"{predictor.facts()['params']:,} parameters."
    if not test.is_external:
        page = page_about(f"Evaluation: {predictor.name}", facts, test.data)
        page.warnings = list(dict.fromkeys([*page.warnings, *test.warnings]))
        return page
    facts += f" {test.images.size:,} labelled images."
    return Page(f"External validation: {predictor.name} on {test.data.title}", facts, list(test.warnings))


def add_scores(page: Page, result: Evaluation, folder: Path) -> None:
    write_table(folder / "splits.csv", result.test.manifest)
    write_table(folder / "predictions.csv", result.predictions)
    if result.subgroups is not None:
        write_table(folder / "subgroups.csv", result.subgroups)
    if result.test.is_external:
        scores.add_external(page, result.metrics, result.predictor.decision_rule)
    scores.add_scores(page, result.predictions, result.metrics, result.subgroups, result.predictor.calibration)


def add_mistakes(page: Page, result: Evaluation, folder: Path) -> None:
    """With the curves."""
    scores.add_curves(page, result.predictions, result.predictor.name, result.predictor.decision_rule)
    write_table(folder / "mistakes.csv", mistakes := confident_mistakes(result.predictions))
    gallery.add_mistakes(page, mistakes, result.test.data, lambda _: result.predictor)


def add_spreads(page: Page, own: Predictor, other: Predictor | None, test: TestSet, ood: Mapping[str, Split]) -> None:
    """Single predictions over many draws of the weights."""
    predictors = {own.name: Predictor(own.models, SPREAD_SAMPLES, own.seed, own.calibration)}
    predictors |= {f"{other.name} (eval.compare)": other} if other else {}
    images, labels = test.labelled.sample(4).take(slice(4))
    groups = {"familiar": (images, [f"true: {own.classes[label]}" for label in labels])}
    if strange := {name: split.sample(2).take(slice(2))[0] for name, split in ood.items()}:
        groups["unfamiliar"] = torch.cat(list(strange.values())), [name for name in strange for _ in strange[name]]
    for key, (images, titles) in groups.items():
        samples = {name: predictor(images).samples for name, predictor in predictors.items()}
        private = not test.data.source.public or (key == "unfamiliar" and not set(ood) <= _PUBLIC_SETS)
        uncertainty.add_spreads(page, key, images, titles, samples, own.classes, private)
