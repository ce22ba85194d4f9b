"""A report's first sentences, for a clinical co-author: what was tested, on whom, how well it did, and the limits."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from capsnets.evaluation.result import Evaluation, rare_findings_note
from capsnets.evaluation.study import Study
from capsnets.predictions.table import against_rest, scorable
from capsnets.uncertainty.predictor import Predictor
from experiments.reports.leading import disease_of
from experiments.reports.networks import listed
from experiments.reports.page import number, percent, with_interval
from experiments.reports.scores import of_groups

Metrics = Mapping[str, Any]
_MOST_NAMED = 8
_FEW_CASES = 30


def _task(predictor: Predictor, table: pd.DataFrame) -> str:
    names, form = predictor.classes, predictor.form
    kind = "findings" if predictor.target.are_findings else "classes"
    named = listed(names) if len(names) <= _MOST_NAMED else f"{len(names)} {kind}"
    task = (
        f"look for {'the findings ' * (len(names) <= _MOST_NAMED)}{named}"
        if predictor.target.are_findings
        else f"tell apart {named}"
    )
    if disease := disease_of(table, predictor.calibration.options.positive):
        task = f"tell “{disease}” from “{next(name for name in names if name != disease)}”"
    seen = ["samples of several images" if form.is_pooled else "images", *form.covariates]
    return f"to {task}, from {listed(seen)}"


def _whom(table: pd.DataFrame, unit: str, title: str) -> str:
    once = table.drop_duplicates("path")
    patients = f" of {once['group'].nunique():,} patients" if (once["group"] != "").all() else ""
    return f"{len(once):,} {unit}s{patients} in {title}"


def _how_well(metrics: Metrics, table: pd.DataFrame, predictor: Predictor, unit: str) -> str:
    def said(key: str, style: Any = percent) -> str:
        return with_interval(metrics, f"test/{key}", style)

    if predictor.target.are_findings:
        scored = {name: own for name in predictor.classes if pd.notna(own := metrics[f"test/auroc/{name}"])}
        if not scored:
            return "No finding had enough cases to be scored."
        worst, best = (choose(scored, key=scored.__getitem__) for choose in (min, max))
        return (
            f"The mean AUROC of the findings was {said('macro_auroc', number)}, from {scored[worst]:.2f} for {worst} "
            f"to {scored[best]:.2f} for {best}. An AUROC of 0.5 is guessing, and 1 is perfect."
        )
    disease = disease_of(table, predictor.calibration.options.positive)
    if disease and said(f"auroc/{disease}"):
        return (
            f"It found {said(f'sensitivity/{disease}')} of the {unit}s labelled “{disease}” (its sensitivity), and "
            f"cleared {said(f'specificity/{disease}')} of the others (its specificity)."
        )
    rates = {name: own for name in predictor.classes if pd.notna(own := metrics[f"test/sensitivity/{name}"])}
    worst = min(rates, key=rates.__getitem__)
    commonest = table["label"].value_counts(normalize=True).iloc[0]
    return (
        f"It was right for {said('accuracy')} of the {unit}s; always naming the commonest class would give "
        f"{percent(commonest)}. The hardest class was {worst}, of which it found {said(f'sensitivity/{worst}')}."
    )


def _results(metrics: Metrics, table: pd.DataFrame, groups: pd.DataFrame | None, predictor: Predictor) -> str:
    sentences = [_how_well(metrics, table, predictor, predictor.unit), "In brackets are 95% intervals."]
    if groups is not None:
        text = _how_well(of_groups(metrics), scorable(groups), predictor, "patient")
        sentences.append(f"With one answer for each patient, {text[0].lower()}{text[1:]}")
    which = ", for at least one finding" * predictor.target.are_findings
    return " ".join(
        [
            *sentences,
            f"It asked a person to look at {percent(metrics['test/referred'], 0)} of the {predictor.unit}s{which}.",
        ]
    )


def _limits(metrics: Metrics, table: pd.DataFrame, is_external: bool) -> str:
    limits = [
        "These images were kept apart from the model's development, but its results may differ at yet other sites."
    ]
    if not is_external:
        limits = ["Training and test images come from one collection, so results elsewhere may be worse."]
    if (table["group"] == "").any() and not is_external:
        limits.append(
            "Some images have no patient id. If a patient is in both training and test, the scores are too high."
        )
    cases = {name: own["unit"][own["is_true"]].nunique() for name, own in against_rest(table).items()}
    rarest = min(filter(cases.get, cases), key=cases.__getitem__, default=None)
    if rarest and cases[rarest] < _FEW_CASES:
        limits.append(f"Only {cases[rarest]} independent cases of {rarest} were tested, so its scores are uncertain.")
    return " ".join([*limits, *rare_findings_note(dict(metrics))])


def of_evaluation(result: Evaluation) -> list[str]:
    predictor, table, test = result.predictor, scorable(result.predictions), result.test
    what = f"This report tests a model ({predictor.name}) that was trained {_task(predictor, table)}."
    whom = f"It was tested on {_whom(table, predictor.unit, test.data.title)}, which it had not been trained on."
    results = _results(result.metrics, table, result.group_predictions, predictor)
    return [f"{what} {whom}", results, _limits(result.metrics, table, test.is_external)]


def _against_others(study: Study) -> list[str]:
    if (comparisons := study.comparisons) is None:
        return []
    rows = comparisons[(comparisons["first"] == next(iter(study.pooled))) & (comparisons["score"] == "macro_auroc")]
    sentences = []
    for row in rows.to_dict("records"):
        other = "the clinical columns alone" if row["second"] == "covariates" else row["second"]
        verdict = (
            f"clearly {'better' if row['difference'] > 0 else 'worse'} than"
            if row["p_corrected"] < 0.05
            else "not clearly better or worse than"
        )
        sentences.append(f"By AUROC, it was {verdict} {other} ({row['difference']:+.3f}).")
    return sentences


def of_study(study: Study) -> list[str]:
    predictor, table, first = study.predictor, scorable(study.main.predictions), next(iter(study.pooled))
    what = f"This study trained a model ({first}) {_task(predictor, table)}."
    whom = (
        f"It was tested on {_whom(table, predictor.unit, study.plan.data.title)} by cross-validation, so each answer "
        "comes from a copy of the model that was trained without that case."
    )
    results = " ".join([_results(study.metrics, table, study.main.groups, predictor), *_against_others(study)])
    return [f"{what} {whom}", results, _limits(study.metrics, table, False)]
