"""The page and the tables of one model on one test set."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from capsnets.evaluation.mistakes import confident_mistakes
from capsnets.evaluation.result import Evaluation, TestSet
from capsnets.formats.tables import write_table
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.subset import Subset
from datamodules.tables import splits_table
from experiments.reports import gallery, masks, opening, scores, uncertainty
from experiments.reports.characteristics import SPLITS, add_characteristics
from experiments.reports.headings import page_about
from experiments.reports.leading import described_classes
from experiments.reports.methods import external_methods
from experiments.reports.page import Page
from experiments.reports.submission import FILES_NOTE, write_for_paper

log = logging.getLogger(__name__)

SPREAD_SAMPLES = 100  # as in the paper's figures
_PUBLIC_SETS = {"noise", "digits", "mnist", "fashion_mnist", "cifar10"}


def page_for(predictor: Predictor, test: TestSet) -> Page:
    facts = f"{predictor.facts()['params']:,} parameters."
    if not test.is_external:
        return page_about(f"Evaluation: {predictor.name}", facts, test.manifest)
    facts += f" {test.images.size:,} labelled {test.manifest.unit}. {FILES_NOTE}"
    return Page(f"External validation: {predictor.name} on {test.manifest.title}", facts, list(test.warnings))


def add_scores(page: Page, result: Evaluation, folder: Path) -> None:
    manifest = result.test.manifest
    write_table(folder / "splits.csv", splits_table(manifest))
    for name in "predictions", "group_predictions", "frames", "subgroups":
        if (record := getattr(result, name)) is not None:
            write_table(folder / f"{name}.csv", record)
    page.opening = opening.of_evaluation(result)
    if result.test.is_external:
        scores.add_external(page, result)
    scores.add_scores(page, result)
    result.metrics.update(masks.add_pointing(page, result.by_sample, manifest, lambda _: result.predictor))
    classes = described_classes(manifest, result.by_sample, result.predictor.calibration.options.positive)
    add_characteristics(
        page, manifest, classes, {title: manifest.split_names == name for name, title in SPLITS.items()}
    )


def add_mistakes(page: Page, result: Evaluation, folder: Path) -> None:
    """Adds the mistakes and the curves. An external validation also gets the files for a paper."""
    predictor, positive = result.predictor, result.predictor.calibration.options.positive
    scores.add_curves(page, {predictor.name: result.by_sample}, positive, predictor.decision_rule)
    write_table(folder / "mistakes.csv", mistakes := confident_mistakes(result.by_sample))
    gallery.add_mistakes(page, mistakes, result.test.manifest, lambda _: predictor, positive, predictor.target.wording)
    if result.test.is_external:
        write_for_paper(page, folder, external_methods(result), is_external=True)


def add_spreads(
    page: Page, first: Predictor, other: Predictor | None, test: TestSet, ood: Mapping[str, Subset]
) -> None:
    """Adds single predictions over many draws of the weights."""
    if not first.target.has_probabilities:
        return
    predictors = {first.name: Predictor(first.models, SPREAD_SAMPLES, first.seed, first.calibration)}
    predictors |= {f"{other.name} (eval.compare)": other} if other else {}
    known = test.labelled.sample(4)
    groups = {"familiar": ([known], [f"true: {first.target.describe_label(label)}" for label in known.labels])}
    if strange := {name: split.sample(2) for name, split in ood.items()}:
        groups["unfamiliar"] = list(strange.values()), [name for name, split in strange.items() for _ in split.leads]
    for key, (splits, titles) in groups.items():
        images = torch.cat([split.pictures(slice(None)) for split in splits])
        inputs = [split.take(slice(None)) for split in splits]
        samples = {
            name: torch.cat([predictor(part).samples for part in inputs], 1) for name, predictor in predictors.items()
        }
        private = not test.manifest.public or (key == "unfamiliar" and not set(ood) <= _PUBLIC_SETS)
        uncertainty.add_spreads(page, key, images, titles, samples, first.classes, private)
