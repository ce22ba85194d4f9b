"""task=explain: why the model decided, and whether that explanation is true."""

import logging

from torch import Tensor

from capsnets.evaluation.result import TestSet
from capsnets.explain.assessment import Removal, measure_faithfulness
from capsnets.explain.cases import Cases, save_arrays, target_index
from capsnets.explain.decoding import decode_capsules
from capsnets.explain.stream import Explained, InputImages, explain_to_disk
from capsnets.explain.trace import has_capsules
from capsnets.uncertainty.new_covariates import require_known_covariates
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from experiments.reports import explanations
from experiments.reports.headings import page_about
from experiments.reports.page import Page
from experiments.runs.run import Run
from experiments.runs.trained import TrainedModel, load_trained

log = logging.getLogger(__name__)

_TEST_EXAMPLES = 6
_INPUT_EXAMPLES = 32
_FAITHFULNESS_IMAGES = 500
_FAITHFULNESS_IMAGES_IF_LARGE = 50
_FAITHFULNESS_IMAGES_ON_A_BACKBONE = 8  # each takes a thousand passes
_LARGE_MODEL = 1_000_000
_DECODER_IMAGES = 1000
_OF_FAITHFULNESS = "images", "methods", "baseline", "steps", "patches"


def _faithfulness_images(run: Run, predictor: Predictor) -> int:
    if run.config.explain.images is not None:
        return run.config.explain.images
    if predictor.models[0].has_grid:
        return _FAITHFULNESS_IMAGES_ON_A_BACKBONE
    return _FAITHFULNESS_IMAGES_IF_LARGE if predictor.facts()["params"] > _LARGE_MODEL else _FAITHFULNESS_IMAGES


def _on_device(predictor: Predictor, cases: Cases) -> Tensor:
    return cases.images.to(next(predictor.models[0].parameters()).device)


def _test_faithfulness(run: Run, page: Page, predictor: Predictor, cases: Cases) -> None:
    settings = run.config.explain
    removal = Removal(settings.steps, settings.baseline, settings.patches)
    options = settings.methods, settings.rule, removal, run.config.seed, cases.masks()
    results = measure_faithfulness(predictor.models[0], _on_device(predictor, cases), *options)
    arrays = {
        f"{method}_{name}": part
        for method, result in results.items()
        for name, part in ({"maps": result.maps} | result.curves).items()
    }
    save_arrays(run.folder / "faithfulness.npz", arrays)
    run.add_metrics(
        {f"explain/{method}/{k}": v for method, result in results.items() for k, v in result.metrics.items()}
    )
    explanations.add_faithfulness(page, results, len(cases.images), removal)


def _decode(run: Run, page: Page, predictor: Predictor, cases: Cases) -> None:
    decoding = decode_capsules(
        predictor.models[0], _on_device(predictor, cases), None if predictor.models[0].sample_head else cases.labels
    )
    if decoding is None:
        return
    if mistakes := decoding.mistakes:
        share = mistakes.true_class_second / mistakes.total if mistakes.total else None
        run.add_metrics({"explain/mistakes": mistakes.total, "explain/true_class_second": share})
    explanations.add_decoding(page, decoding, predictor.classes, cases.private)


def _kept_images(predictor: Predictor, tested: int) -> int:
    """How many are needed all at once."""
    return max(1, tested, _DECODER_IMAGES if predictor.models[0].decoder else 0)


def _report(run: Run, page: Page, predictor: Predictor, explained: Explained, kept: Cases, tested: int) -> None:
    """The first `tested` of the `kept` cases measure faithfulness."""
    if "explain.rule" in run.config.given and not has_capsules(predictor.models[0]):
        log.warning("This model has no capsules, so explain.rule is ignored and Integrated Gradients explain it.")
    if len(predictor.models) > 1:
        page.subtitle += " The heat maps are the mean of all members'. The rest of this page is of the first member."
    page.opening = page.opening or [
        f"This page shows where {predictor.name} looked in {len(explained.names):,} {predictor.unit}s. A bright part "
        "of a heat map speaks for the class. A map shows what the model used, which need not be where the disease is."
    ]
    if tested:
        _test_faithfulness(run, page, predictor, kept.part(0, tested))
    focus = explained.focus.result()
    for region, tally in focus.items():
        scores = {"share": tally.share, "area": tally.area, "pointing": tally.pointing}
        run.add_metrics({f"explain/{region}_{name}": value for name, value in scores.items()})
    explanations.add_focus(page, focus)
    _decode(run, page, predictor, kept)
    drawn = len(explained.drawn)
    if drawn < len(explained.names):
        page.subtitle += f" The first {drawn} of {len(explained.names):,} images are drawn; explanations.npz has all."
    for place, case in enumerate(explained.drawn, 1):
        explanations.add_case(page, place, case, predictor.classes, kept.private)


def add_to(run: Run, page: Page, predictor: Predictor, manifest: Manifest) -> None:
    """Explain test images."""
    settings = run.config.explain
    drawn = settings.examples or _TEST_EXAMPLES
    tested = _faithfulness_images(run, predictor)
    subset = Subset.of(manifest, "test").sample(max(drawn, _kept_images(predictor, tested)))
    kept = Cases.of(predictor, subset, target_index(predictor.classes, settings.target))
    cases = kept.part(0, max(drawn, tested))
    explained = explain_to_disk(
        predictor, cases.batches(), len(cases.images), drawn, settings.target, settings.rule, run.folder
    )
    _report(run, page, predictor, explained, kept, tested)


def _explain_input(run: Run, trained: TrainedModel) -> None:
    settings, predictor = run.config.explain, trained.predictor
    # Faithfulness is slow, so on the user's own images it is measured only if one of its settings asks for it.
    is_asked = any(f"explain.{key}" in run.config.given for key in _OF_FAITHFULNESS)
    tested = _faithfulness_images(run, predictor) if is_asked else 0
    images = InputImages(
        predictor, *predictor.find_samples(run.config.input), target_index(predictor.classes, settings.target)
    )
    trained.calibrate_if_possible()
    kept = images.first(_kept_images(predictor, tested))
    trained.start(run)
    drawn = settings.examples or _INPUT_EXAMPLES
    explained = explain_to_disk(predictor, images, len(images.leads), drawn, settings.target, settings.rule, run.folder)
    problems = list(images.problems.values())
    page = Page(f"Explanations: {trained.predictor.name}", f"{run.metrics['params']:,} parameters.", list(problems))
    _report(run, page, predictor, explained, kept, tested)
    page.publish(run.folder, run.tracker)
    if problems:
        raise ValueError("\n".join([*problems, f"The other images are explained in {run.folder / 'report.html'}"]))


def perform(run: Run) -> None:
    trained = load_trained(run.config)
    target_index(trained.predictor.classes, run.config.explain.target)
    if run.config.input is None:
        TestSet.of(manifest := trained.open_data(), trained.predictor.classes)
        require_known_covariates(
            trained.predictor.models, trained.predictor.origin, manifest, manifest.leads_in("test")
        )
        trained.calibrate_if_possible()
        trained.start(run, manifest)
        page = page_about(f"Explanations: {trained.predictor.name}", f"{run.metrics['params']:,} parameters.", manifest)
        add_to(run, page, trained.predictor, manifest)
        page.publish(run.folder, run.tracker)
    else:
        _explain_input(run, trained)
    log.info(f"Report: {run.folder / 'report.html'}")
