"""task=explain: why the model decided, and whether that explanation is true."""

import logging

from torch import Tensor

from capsnets.evaluation.result import TestSet
from capsnets.explain.assessment import Removal, main_method, measure_faithfulness
from capsnets.explain.cases import Cases, save_arrays, target_index
from capsnets.explain.decoding import decode_capsules
from capsnets.explain.remembering import remembered_features
from capsnets.explain.stream import VOLUMES, Explained, InputImages, explain_to_disk
from capsnets.explain.trace import has_capsules
from capsnets.uncertainty.new_covariates import require_known_covariates
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from datamodules.progress import progress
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
    """The test is slow, so on a backbone or on new images it runs only if one of its settings asks for it."""
    settings, has_grid = run.config.explain, predictor.models[0].has_grid
    is_asked = any(f"explain.{key}" in run.config.given for key in _OF_FAITHFULNESS)
    if predictor.target.is_signed:
        if is_asked and settings.images != 0:
            log.warning("Faithfulness follows a probability, so it is not measured for a number.")
        return 0
    if not is_asked and (run.config.input is not None or (has_grid and settings.images is None)):
        return 0
    if settings.images is not None:
        return settings.images
    if has_grid:
        return _FAITHFULNESS_IMAGES_ON_A_BACKBONE
    return _FAITHFULNESS_IMAGES_IF_LARGE if predictor.facts()["params"] > _LARGE_MODEL else _FAITHFULNESS_IMAGES


def _on_device(predictor: Predictor, cases: Cases) -> Tensor:
    return cases.images.to(next(predictor.models[0].parameters()).device)


def _test_faithfulness(run: Run, page: Page, predictor: Predictor, cases: Cases) -> None:
    settings = run.config.explain
    removal = Removal(settings.steps, settings.baseline, settings.patches)
    masks = {place: outline.inside for place, outline in cases.outlines.items()}
    options = settings.methods, settings.rule, removal, run.config.seed, masks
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
    return max(tested, _DECODER_IMAGES if predictor.models[0].decoder and not predictor.target.is_signed else 0)


def _report(run: Run, page: Page, predictor: Predictor, explained: Explained, private: bool) -> None:
    """The cases come first, since a clinician can read them."""
    if "explain.rule" in run.config.given and not has_capsules(predictor.models[0]):
        log.warning("This model has no capsules, so explain.rule is ignored and Integrated Gradients explain it.")
    count, drawn, focus = len(explained.names), len(explained.drawn), explained.focus.result()
    page.opening = page.opening or [
        f"This page shows where {predictor.name} looked in {count:,} {predictor.unit}{'s' * (count != 1)}. "
        "A map shows what the model used, which need not be where the disease is.",
        *([explanations.describe_pointing(focus["mask"], f"{predictor.unit}s")] if "mask" in focus else []),
    ]
    page.subtitle += f" The heat maps are by {main_method(predictor.models[0]).replace('_', ' ')}."
    if len(predictor.models) > 1:
        page.subtitle += " They are the mean of all members'. The rest of this page is of the first member."
    if drawn < count:
        page.subtitle += f" The first {drawn} of {count:,} images are drawn; explanations.npz has all."
    if explained.volumes:
        page.subtitle += f" The folder {VOLUMES} has each volume's map as NIfTI, to open over the scan in a viewer."
    for place, case in enumerate(progress(explained.drawn, "Drawing", unit="image"), 1):
        explanations.add_case(page, place, case, predictor.target, private)
    for region, tally in focus.items():
        # A training run has measured the masks on more images already.
        run.add_metrics({key: value for key, value in tally.metrics(region).items() if key not in run.metrics})
    explanations.add_focus(page, focus)


def _assess(run: Run, page: Page, predictor: Predictor, kept: Cases, tested: int) -> None:
    """The first `tested` of the `kept` cases measure faithfulness."""
    if tested:
        _test_faithfulness(run, page, predictor, kept.part(0, tested))
    if not predictor.target.is_signed:
        _decode(run, page, predictor, kept)


def add_to(run: Run, page: Page, predictor: Predictor, manifest: Manifest) -> None:
    """Explain test images."""
    settings = run.config.explain
    drawn = settings.examples or _TEST_EXAMPLES
    tested = _faithfulness_images(run, predictor)
    subset = Subset.of(manifest, "test").sample(max(drawn, _kept_images(predictor, tested)))
    with remembered_features(predictor.models):
        kept = Cases.of(predictor, subset, target_index(predictor.target.explained, settings.target))
        cases = kept.part(0, max(drawn, tested))
        batches = cases.batches(predictor.models[0])
        explained = explain_to_disk(
            predictor, batches, len(cases.images), drawn, settings.target, settings.rule, run.folder
        )
    _report(run, page, predictor, explained, kept.private)
    _assess(run, page, predictor, kept, tested)


def _explain_input(run: Run, trained: TrainedModel) -> None:
    settings, predictor = run.config.explain, trained.predictor
    images = InputImages(
        predictor, *predictor.find_samples(run.config.input), target_index(predictor.target.explained, settings.target)
    )
    trained.calibrate_if_possible()
    images.require_readable()
    trained.start(run)
    drawn = settings.examples or _INPUT_EXAMPLES
    with remembered_features(predictor.models):
        explained = explain_to_disk(
            predictor, images, len(images.leads), drawn, settings.target, settings.rule, run.folder
        )
    problems = list(images.problems.values())
    page = Page(f"Explanations: {trained.predictor.name}", f"{run.metrics['params']:,} parameters.", list(problems))
    _report(run, page, predictor, explained, private=True)
    tested = _faithfulness_images(run, predictor)
    if kept := _kept_images(predictor, tested):
        _assess(run, page, predictor, images.first(kept), tested)
    page.publish(run.folder, run.tracker)
    if problems:
        raise ValueError("\n".join([*problems, f"The other images are explained in {run.folder / 'report.html'}"]))


def perform(run: Run) -> None:
    trained = load_trained(run.config)
    target_index(trained.predictor.target.explained, run.config.explain.target)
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
