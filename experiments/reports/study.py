"""A study's report, with its tables and figures also as files for a paper."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from capsnets.amounts import decimals_of
from capsnets.evaluation.curves import reliability
from capsnets.evaluation.mistakes import confident_mistakes, likely_wrong_labels
from capsnets.evaluation.study import Pooled, Study
from capsnets.formats.tables import write_table
from capsnets.predictions import Predictions
from capsnets.questions.scores import risk_curve
from datamodules.progress import printable
from experiments.reports import agreement, gallery, masks, opening, parts, score_plots, scores
from experiments.reports.characteristics import add_characteristics
from experiments.reports.flow import Flow, flow_chart, flow_of, flow_table
from experiments.reports.headings import conflict_warnings, data_warnings
from experiments.reports.leading import described_classes, disease_first, disease_of, shown_classes
from experiments.reports.methods import study_methods
from experiments.reports.page import Folded, Page, Picture, Table, number, percent, quantity, with_interval
from experiments.reports.scores import HEADLINE, Metrics, under
from experiments.reports.submission import FILES_NOTE, write_for_paper
from experiments.runs.machine import describe_hardware

_DOUBT = {
    **{f"test/{score}": HEADLINE[score] for score in ("nll", "brier", "ece")},
    "conformal/coverage": ("Coverage of {sets}", percent),
    "test/interval_width": HEADLINE["interval_width"],
    "test/referred": ("Referred", percent),
    "test/accuracy_not_referred": ("Accuracy where not referred", percent),
    "test/mae_not_referred": ("MAE where not referred", quantity),
}


def comparison_table(study: Study, by_patient: bool = False) -> Table:
    each: Mapping[str, Metrics] = {
        name: scores.of_groups(pooled.metrics) if by_patient else pooled.metrics
        for name, pooled in study.pooled.items()
    }
    first, unit = next(iter(each.values())), "patient" if by_patient else study.predictor.unit
    columns = scores.main_scores(study.target, first)
    if rates := scores.rates_of(disease_of(study.main.predictions, study.predictor.calibration.options.positive)):
        columns = rates | {score: shown for score, shown in columns.items() if score != "macro_f1"}
    rows = [
        [name, *(with_interval(metrics, f"test/{score}", style) for score, (_, style) in columns.items())]
        for name, metrics in each.items()
    ]
    caption = f"Out-of-fold predictions of {first['test/images']:,} {unit}s."
    return Table(
        "patient_comparison" if by_patient else "comparison",
        ["Model", *(title for title, _ in columns.values())],
        rows,
        caption,
        notes=[scores.intervals_note(first, unit)],
    )


def _p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else number(value)


def _difference_table(comparisons: pd.DataFrame) -> Table:
    rows = []
    for row in comparisons.to_dict("records"):
        title, style = HEADLINE[row["score"].removeprefix("group/")]
        title += ", by patient" * row["score"].startswith("group/")
        scale, digits, unit = (100, 1, " (points)") if style is percent else (1, 3, "")
        digits = (
            decimals_of(max(abs(row[key]) for key in ("difference", "low", "high"))) if style is quantity else digits
        )
        value, low, high = (f"{scale * row[key]:+.{digits}f}" for key in ("difference", "low", "high"))
        pair = f"{row['first']} minus {row['second']}"
        rows.append(
            [title + unit, pair, f"{value} ({low} to {high})", _p_value(row["p"]), _p_value(row["p_corrected"])]
        )
    caption = (
        "Paired on the same images, with 95% intervals. The corrected p is Holm's, over the pairs for each score. "
        "An interval that holds zero does not show that two models are equal."
    )
    return Table("differences", ["Score", "Models", "Difference", "p", "Corrected p"], rows, caption)


def _doubt_table(study: Study) -> Table:
    columns = {key: shown for key, shown in _DOUBT.items() if key in study.main.metrics}
    rows = [
        [name, *(with_interval(pooled.metrics, key, style) for key, (_, style) in columns.items())]
        for name, pooled in study.pooled.items()
    ]
    wording = study.target.wording
    header = ["Model", *(title.format(sets=wording.sets) for title, _ in columns.values())]
    return Table("calibration", header, rows, f"A case is referred {wording.referred}.", notes=[wording.means])


def _for_each_model(study: Study, make: Callable[[Pooled], Table]) -> Table:
    tables = {name: make(pooled) for name, pooled in study.pooled.items()}
    first = next(iter(tables.values()))
    rows = [[name, *row] for name, table in tables.items() for row in table.rows]
    return replace(first, header=["Model", *first.header], rows=rows)


def _fold_table(study: Study) -> Table:
    positive = study.predictor.calibration.options.positive
    score, (title, style) = next(iter(scores.main_scores(study.target, study.metrics).items()))
    columns: dict[str, tuple[str, Any]] = {title: (f"test/{score}", style)}
    if positive is not None:
        columns |= {
            "Threshold": ("operating_point/threshold" + f"/{positive}" * (positive in study.target.questions), number)
        }
        called = study.target.positive_name(positive)
        columns |= {kind.capitalize(): (f"test/{kind}/{called}", percent) for kind in ("sensitivity", "specificity")}
    repeated = ", repeat {repeat}" * (study.plan.repeats > 1)
    rows = [
        [row["model"], f"{row['fold']}{repeated.format(repeat=row['repeat'])}", f"{row['test/images']:,}"]
        + [style(row[key]) for key, style in columns.values()]
        for row in study.folds.to_dict("records")
    ]
    caption = "Folds share training images, so their spread is no standard error."
    header = ["Model", "Fold", f"Test {study.plan.manifest.unit}", *columns]
    return Table("folds", header, rows, caption, study.plan.leave_out is not None)


def _add_scores(page: Page, study: Study) -> None:
    predictor, rule, first = study.predictor, study.decision_rule, next(iter(study.pooled))
    positive, unit = predictor.calibration.options.positive, predictor.unit
    tables = {name: pooled.predictions.scorable for name, pooled in study.pooled.items()}
    classes = shown_classes(tables[first], positive)
    each = f"Each {study.target.wording.noun}" if classes else study.target.wording.scores

    def add(section: str, *made: Table) -> None:
        page.add(section, *(under(rule, table) for table in made))

    add(f"The models on {study.plan.manifest.title}", comparison_table(study))
    if study.group_predictions is not None:
        by_class = _for_each_model(
            study,
            lambda pooled: scores.detail_table(
                pooled.groups or pooled.predictions, scores.of_groups(pooled.metrics), positive, "patient"
            ),
        )
        made = comparison_table(study, by_patient=True), replace(by_class, title=f"{each}, by patient")
        page.add(
            scores.PATIENTS,
            scores.groups_note(study.metrics),
            *(under(study.group_decision_rule, table) for table in made),
        )
    if study.comparisons is not None:
        add("Differences between the models", _difference_table(study.comparisons))
    add(
        each,
        _for_each_model(study, lambda pooled: scores.detail_table(pooled.predictions, pooled.metrics, positive, unit)),
    )
    if "agreement" in study.target.sections:
        page.add(each, *agreement.pictures(tables, study.target.names[0]))
    scores.add_curves(page, tables, positive, rule)
    if study.subgroups is not None:
        add("Subgroups", *scores.subgroup_tables(study.target, study.subgroups, classes, unit))
    doubt = "Calibration and referral"
    review = _for_each_model(study, lambda pooled: scores.review_table(study.target, pooled.metrics, unit))
    page.add(doubt, review)
    add(doubt, _doubt_table(study))
    if classes:
        page.add(doubt, _for_each_model(study, lambda pooled: scores.line_table(pooled.metrics, classes)))
    for referrals in scores.referral_tables(study.metrics, predictor):
        page.add(doubt, replace(referrals, caption=f"These are of {first}, and the thresholds are the final model's."))
    if "confusion" in study.target.sections:
        confusion = score_plots.confusion(tables[first].questions[""], disease_first(tables[first], positive))
        caption = f"The predictions of {first}, by true and predicted {study.target.wording.noun}."
        page.add(each, Picture.of("confusion", confusion, caption, rule))
    if "reliability" in study.target.sections:
        answers = {name: table.questions[""] for name, table in tables.items()}
        bins = {name: reliability(of_model) for name, of_model in answers.items()}
        figure = score_plots.calibration(bins, {name: risk_curve(of_model) for name, of_model in answers.items()})
        caption = "Points below the diagonal are overconfident, and larger points hold more cases."
        page.add(doubt, Picture.of("reliability", figure, caption))
    add("Each fold", _fold_table(study))


def _add_data(page: Page, study: Study, flow: Flow) -> None:
    manifest = study.plan.manifest
    folds = {f"Fold {fold.name}": fold.split == "test" for fold in study.plan.folds if fold.repeat == 1}
    classes = described_classes(manifest, study.main.predictions, study.predictor.calibration.options.positive)
    add_characteristics(page, manifest, classes, folds)
    caption = f"Each included case is tested once{' in each repeat' * (study.plan.repeats > 1)}."
    section = f"The {manifest.unit} of {manifest.title}"
    page.add(section, Picture.of("flow", flow_chart(flow), caption), Folded("As a table", [flow_table(flow)]))
    if notes := manifest.remarks.notes:
        page.add(section, Folded("How the files were understood", list(map(printable, notes))))


def _add_errors(page: Page, study: Study, folder: Path) -> None:
    """Each heat map is by the first model's network that did not train on that image."""
    manifest = study.plan.manifest
    write_table(folder / "mistakes.csv", mistakes := confident_mistakes(study.main.predictions))
    positive = study.predictor.calibration.options.positive
    gallery.add_mistakes(page, mistakes, manifest, study.predictor_for, positive, study.target.wording)
    write_table(
        folder / "suspect_labels.csv", suspects := likely_wrong_labels(Predictions(study.target, study.predictions))
    )
    folds = study.main.predictions.once.table[["path", "model", "repeat", "fold"]]
    gallery.add_suspects(page, suspects.merge(folds, on="path"), manifest, study.predictor_for)
    if len(suspects):  # Most of them are among the mistakes above.
        page.fold("Labels to check", f"The model is fairly sure of another answer for {len(suspects):,}")


def write_study(study: Study, folder: Path, hardware: str | None = None) -> Page:
    """Writes the records, the checkpoint and the files for a paper. Returns the page."""
    plan = study.plan
    write_table(folder / "splits.csv", plan.table(plan.final))
    for name in "predictions", "group_predictions", "frames", "folds", "comparisons", "subgroups":
        if (record := getattr(study, name)) is not None:
            write_table(folder / f"{name}.csv", record)
    study.predictor.save_in_run(folder)
    hardware = hardware or describe_hardware(next(study.predictor.models[0].parameters()).device)
    flow = flow_of(study)
    qualifiers = [*study.fold_cautions, *(f"For the final model: {caution}" for caution in study.predictor.cautions())]
    qualifiers += [f"{flow.leaks:,} {flow.unit} are in no score: init had met them or their patients."] * bool(
        flow.leaks
    )
    subtitle = f"{', '.join(study.pooled)}; {flow.included:,} {flow.unit}, {flow.folds} folds. {FILES_NOTE}"
    warnings = [*data_warnings(plan.manifest), *conflict_warnings(plan.manifest), *qualifiers]
    page = Page(f"Study of {plan.manifest.title}", subtitle, warnings, opening=opening.of_study(study))
    _add_scores(page, study)
    _add_data(page, study, flow)
    study.metrics.update(masks.add_pointing(page, study.main.predictions, plan.manifest, study.predictor_for))
    _add_errors(page, study, folder)
    parts.add_parts(page, study.results[next(iter(study.pooled)), 0].predictor, plan.manifest, plan.folds[0].split)
    write_for_paper(page, folder, study_methods(study, flow, hardware), is_external=False)
    return page
