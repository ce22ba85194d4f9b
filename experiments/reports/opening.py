"""A report's first sentences, for a clinical co-author: what was tested, on whom, how well it did, and the limits."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from capsnets.amounts import decimals_of
from capsnets.evaluation.result import Evaluation, rare_findings_note
from capsnets.evaluation.review import describe_review
from capsnets.models import covariates
from capsnets.predictions import Predictions
from capsnets.uncertainty.predictor import Predictor
from experiments.reports.leading import disease_of
from experiments.reports.networks import listed
from experiments.reports.page import quantity, with_interval
from experiments.reports.scores import of_groups, style_of

if TYPE_CHECKING:  # It imports Lightning, which an evaluation does not need.
    from capsnets.evaluation.study import Study

Metrics = Mapping[str, Any]
_FEW_CASES = 30
_COMPARED_BY = {"macro_auroc": ("AUROC", 1), "quadratic_kappa": ("kappa", 1), "mae": ("mean absolute error", -1)}


def _task(predictor: Predictor, predictions: Predictions) -> str:
    task = predictor.target.describe_task(disease_of(predictions, predictor.calibration.options.positive))
    images = "samples of several images" if predictor.is_pooled else "images"
    seen = [*[images] * (predictor.models[0].spec.get("name") != covariates.NAME), *predictor.covariates]
    return f"to {task}, from {listed(seen)}"


def _whom(predictions: Predictions, unit: str, title: str) -> str:
    once = predictions.once.table
    patients = f" of {once['group'].nunique():,} patients" if (once["group"] != "").all() else ""
    return f"{len(once):,} {unit}s{patients} in {title}"


def _how_well(metrics: Metrics, predictions: Predictions, predictor: Predictor, unit: str) -> str:
    def say(score: str) -> str:
        return with_interval(metrics, f"test/{score}", style_of(score))

    disease = disease_of(predictions, predictor.calibration.options.positive)
    return predictor.target.describe_result(metrics, say, predictions.table, disease, unit)


def _without_definitions(text: str, earlier: str) -> str:
    """Drops each clause that was said earlier and gives no score, such as what an AUROC of 0.5 means."""
    first, *others = re.split(r"(?=[.;](?: |$))", text)
    return first + "".join(part for part in others if part == "." or part not in earlier or re.search("[(%]", part))


def _results(
    metrics: Metrics, predictions: Predictions, groups: Predictions | None, predictor: Predictor, *compared: str
) -> str:
    sentences = [_how_well(metrics, predictions, predictor, predictor.unit), "In brackets are 95% intervals."]
    sentences += [*compared, describe_review(predictor.target, metrics, predictor.unit)]
    if groups is not None:
        text = _without_definitions(_how_well(of_groups(metrics), groups.scorable, predictor, "patient"), sentences[0])
        sentences.append(f"With one answer for each patient, {text[0].lower()}{text[1:]}")
    return " ".join(filter(None, sentences))


def _limits(metrics: Metrics, predictions: Predictions, is_external: bool) -> str:
    limits = [
        "These images were kept apart from the model's development, but its results may differ at yet other sites."
    ]
    if not is_external:
        limits = ["Training and test images come from one collection, so results elsewhere may be worse."]
    if (predictions.table["group"] == "").any() and not is_external:
        which = "Some" if (predictions.table["group"] != "").any() else "The"
        limits.append(
            f"{which} images have no patient id. If a patient is in both training and test, the scores are too high."
        )
    cases = {name: rows["unit"][rows["is_true"]].nunique() for name, rows in predictions.contrasts.items()}
    rarest = min(filter(cases.get, cases), key=cases.__getitem__, default=None)
    if rarest and cases[rarest] < _FEW_CASES:
        name = f"{predictions.target.wording.noun} {rarest}" if rarest[0].isdigit() else rarest
        limits.append(f"Only {cases[rarest]} independent cases of {name} were tested, so its scores are uncertain.")
    return " ".join([*limits, *rare_findings_note(dict(metrics))])


def of_evaluation(result: Evaluation) -> list[str]:
    predictor, table, test = result.predictor, result.by_sample.scorable, result.test
    what = f"This report tests a model ({predictor.name}) that was trained {_task(predictor, table)}."
    whom = f"It was tested on {_whom(table, predictor.unit, test.manifest.title)}, which it had not been trained on."
    results = _results(result.metrics, table, result.by_group, predictor)
    return [f"{what} {whom}", results, _limits(result.metrics, table, test.is_external)]


def _against_others(study: "Study") -> list[str]:
    if (comparisons := study.comparisons) is None:
        return []
    score = study.target.leading_score
    rows = comparisons[(comparisons["first"] == next(iter(study.pooled))) & (comparisons["score"] == score)]
    title, sign = _COMPARED_BY[score]
    sentences = []
    for row in rows.to_dict("records"):
        other = "the clinical columns alone" if row["second"] == covariates.NAME else row["second"]
        verdict = (
            f"clearly {'better' if sign * row['difference'] > 0 else 'worse'} than"
            if row["p_corrected"] < 0.05
            else "not clearly better or worse than"
        )
        digits = decimals_of(row["difference"]) if style_of(score) is quantity else 3
        sentences.append(f"By {title}, it was {verdict} {other} ({row['difference']:+.{digits}f}).")
    return sentences


def of_study(study: "Study") -> list[str]:
    predictor, table, first = study.predictor, study.main.predictions.scorable, next(iter(study.pooled))
    what = f"This study trained a model ({first}) {_task(predictor, table)}."
    whom = (
        f"It was tested on {_whom(table, predictor.unit, study.plan.manifest.title)} by cross-validation, so each "
        "answer comes from a copy of the model that was trained without that case."
    )
    results = _results(study.metrics, table, study.main.groups, predictor, *_against_others(study))
    return [f"{what} {whom}", results, _limits(study.metrics, table, False)]
