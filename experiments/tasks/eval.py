"""task=eval: a checkpoint or an ensemble on its own test images, or on another site's."""

import logging
import math
from collections.abc import Mapping

from capsnets.evaluation.ood import score_ood
from capsnets.evaluation.result import Evaluation, TestSet, rare_findings_note, require_scorable, score_test_set
from capsnets.evaluation.review import describe_review
from capsnets.evaluation.robustness import measure_robustness, scanner_warnings
from capsnets.formats.tables import write_table
from capsnets.predictions import Predictions
from capsnets.targets import Target
from capsnets.uncertainty.predictor import Predictor
from capsnets.uncertainty.tabulate import tabulate
from datamodules.load.subset import Subset
from datamodules.load.unfamiliar import load_unfamiliar
from experiments.config.schema import Config
from experiments.config.tree import as_path
from experiments.console import print_table
from experiments.reports import evaluation, scores, uncertainty
from experiments.reports.page import Page
from experiments.runs.run import Run
from experiments.runs.trained import load_trained

log = logging.getLogger(__name__)

_ROBUSTNESS_IMAGES = 500
_ROBUSTNESS_IMAGES_ON_A_BACKBONE = 100


def plan_scoring(config: Config, target: Target, test: TestSet, has_default_ood: bool) -> dict[str, Subset]:
    """Checks the settings before any long work, and loads the unfamiliar images."""
    require_scorable(target, test.manifest, config.eval.by, config.eval.order)
    defaults = ["noise", *["excluded"] * bool(len(test.manifest.leads_in("excluded")))] if has_default_ood else []
    names = defaults if config.ood is None else config.ood
    return load_unfamiliar(names, test.manifest, test.images.size, config.eval.ood_images)


def _compared(config: Config, predictor: Predictor) -> Predictor | None:
    if config.eval.compare is None:
        return None
    other = Predictor.load(as_path(config.eval.compare), evaluation.SPREAD_SAMPLES)
    if any(getattr(other, fact) != getattr(predictor, fact) for fact in ("target", "input", "is_pooled", "covariates")):
        raise ValueError("eval.compare is a model for other classes or another image shape. Train it on the same data.")
    return other


def score(run: Run, page: Page, predictor: Predictor, test: TestSet, ood: Mapping[str, Subset]) -> Evaluation:
    """Measures what every `train` and `eval` reports."""
    result = score_test_set(predictor, test, run.config.eval.by, run.config.eval.order)
    known = result.by_sample.scorable
    strange = {
        name: Predictions(predictor.target, tabulate(predictor, predictor.draw_all(images)[0]))
        for name, images in ood.items()
    }
    of_ood = {f"ood/{name}/{k}": v for name, answers in strange.items() for k, v in score_ood(known, answers).items()}
    run.add_metrics(result.metrics | of_ood)
    if run.config.uncertainty.awaits_folds:  # The study draws a fold's answers, once it has calibrated them.
        for name in "predictions", "group_predictions", "frames":
            if (table := getattr(result, name)) is not None:
                write_table(run.folder / f"{name}.csv", table)
        return result
    evaluation.add_scores(page, result, run.folder)
    run.add_metrics(result.metrics)  # The page has added how often the heat maps point into the masks.
    uncertainty.add_ood(
        page, known.table, {name: answers.table for name, answers in strange.items()}, run.metrics, predictor
    )
    return result


def analyse(run: Run, page: Page, result: Evaluation, ood: Mapping[str, Subset]) -> None:
    """Adds what only `eval` reports: curves, the mistakes, robustness and single predictions."""
    evaluation.add_mistakes(page, result, run.folder)
    count = run.config.eval.robustness_images
    if not isinstance(count, int):
        count = _ROBUSTNESS_IMAGES_ON_A_BACKBONE if result.predictor.models[0].has_grid else _ROBUSTNESS_IMAGES
        count = math.ceil(count / result.test.images.mean_frames)
    if count:
        log.info("Measuring robustness.")
        images = result.test.labelled.sample(count)
        results = measure_robustness(result.predictor, images)
        for kind, levels in results.items():
            run.add_metrics(
                {f"robustness/{kind}/{at:g}/{k}": v for at, found in levels.items() for k, v in found.items()}
            )
        uncertainty.add_robustness(page, results, images.size)
        for warning in scanner_warnings(results, images.size):
            log.warning(warning)
            page.warnings.append(warning)
    evaluation.add_spreads(page, result.predictor, _compared(run.config, result.predictor), result.test, ood)


def summarise(run: Run, predictor: Predictor) -> None:
    header = ["Test", f"{run.metrics['test/images']:,} {predictor.unit}s; 95% intervals"]
    print_table(header, scores.summary_rows(predictor.target, run.metrics, predictor.unit))
    log.info(describe_review(predictor.target, run.metrics, predictor.unit))
    log.info(" ".join([predictor.decision_rule, *rare_findings_note(run.metrics)]))
    log.info(f"Report: {run.folder / 'report.html'}")


def perform(run: Run) -> None:
    config = run.config
    trained = load_trained(config)
    predictor = trained.predictor
    _compared(config, predictor)
    if config.input is None:
        test = TestSet.of(trained.open_data(), predictor.classes).unseen_by(predictor)
        log.info(test.manifest.describe())
    else:
        test = trained.open_external()
    test = test.sample(config.eval.images)
    ood = plan_scoring(config, predictor.target, test, not test.is_external)
    trained.calibrate_if_possible() if test.is_external else trained.ensure_calibrated()
    trained.start(run, None if test.is_external else test.manifest)
    page = evaluation.page_for(predictor, test)
    analyse(run, page, score(run, page, predictor, test, ood), ood)
    page.publish(run.folder, run.tracker)
    summarise(run, predictor)
