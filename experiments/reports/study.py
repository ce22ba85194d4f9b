"""A study's report, with its tables and figures also as files for a paper."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from capsnets.evaluation.curves import reliability, risk_curve
from capsnets.evaluation.mistakes import confident_mistakes, likely_wrong_labels
from capsnets.evaluation.study import Study
from capsnets.formats.atomic import write_atomically
from capsnets.formats.tables import write_table
from capsnets.uncertainty.cautions import cautions
from experiments.reports import gallery, score_plots
from experiments.reports.canvas import Drawing
from experiments.reports.flow import flow_chart, flow_of, flow_table
from experiments.reports.headings import data_warnings
from experiments.reports.markup import to_latex, to_markdown
from experiments.reports.methods import methods_text
from experiments.reports.page import Page, Picture, Table, number, percent, with_interval
from experiments.reports.scores import HEADLINE, class_table, intervals_note, subgroup_table
from experiments.runs.files import write_text
from experiments.runs.machine import describe_hardware

_MAIN = "accuracy", "balanced_accuracy", "macro_auroc", "macro_f1", "quadratic_kappa"
_DOUBT = {
    **{f"test/{score}": HEADLINE[score] for score in ("nll", "brier", "ece")},
    "conformal/coverage": ("Coverage of sets", percent),
    "test/referred": ("Referred", percent),
    "test/accuracy_not_referred": ("Accuracy of the rest", percent),
}


def comparison_table(study: Study) -> Table:
    first = study.main.metrics
    scores = [score for score in _MAIN if f"test/{score}" in first]
    rows = [
        [name, *(with_interval(own.metrics, f"test/{score}", HEADLINE[score][1]) for score in scores)]
        for name, own in study.pooled.items()
    ]
    caption = f"Out-of-fold predictions of {first['test/images']:,} images. {intervals_note(first)}"
    return Table("comparison", ["Model", *(HEADLINE[score][0] for score in scores)], rows, caption)


def _p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else number(value)


def _difference_table(comparisons: pd.DataFrame) -> Table:
    rows = []
    for row in comparisons.to_dict("records"):
        title, style = HEADLINE[row["score"]]
        scale, digits, unit = (100, 1, " (points)") if style is percent else (1, 3, "")
        value, low, high = (f"{scale * row[key]:+.{digits}f}" for key in ("difference", "low", "high"))
        pair = f"{row['first']} minus {row['second']}"
        rows.append(
            [title + unit, pair, f"{value} ({low} to {high})", _p_value(row["p"]), _p_value(row["p_corrected"])]
        )
    caption = (
        "Paired on the same images, with 95% intervals. The corrected p is Holm's, over the pairs for each score. "
        "For NLL, lower is better. An interval that holds zero does not show that two models are equal."
    )
    return Table("differences", ["Score", "Models", "Difference", "p", "Corrected p"], rows, caption)


def _doubt_table(study: Study) -> Table:
    rows = [
        [name, *(with_interval(own.metrics, key, style) for key, (_, style) in _DOUBT.items())]
        for name, own in study.pooled.items()
    ]
    caption = "Lower NLL, Brier score and ECE are better. An image is referred if it is unfamiliar or its class unsure."
    return Table("calibration", ["Model", *(title for title, _ in _DOUBT.values())], rows, caption)


def _classes_table(study: Study) -> Table:
    tables = {name: class_table(own.predictions, own.metrics) for name, own in study.pooled.items()}
    first = next(iter(tables.values()))
    rows = [[name, *row] for name, table in tables.items() for row in table.rows]
    return replace(first, header=["Model", *first.header], rows=rows)


def _fold_table(study: Study) -> Table:
    positive = study.predictor.calibration.options.positive
    columns: dict[str, tuple[str, Any]] = {"Accuracy": ("test/accuracy", percent)}
    if positive is not None:
        columns |= {"Threshold": ("operating_point/threshold", number)}
        columns |= {kind.capitalize(): (f"test/{kind}/{positive}", percent) for kind in ("sensitivity", "specificity")}
    repeated = ", repeat {repeat}" * (study.plan.repeats > 1)
    rows = [
        [row["model"], f"{row['fold']}{repeated.format(repeat=row['repeat'])}", f"{row['test/images']:,}"]
        + [style(row[key]) for key, style in columns.values()]
        for row in study.folds.to_dict("records")
    ]
    caption = "Folds share training images, so their spread is no standard error."
    return Table("folds", ["Model", "Fold", "Test images", *columns], rows, caption, study.plan.leave_out is not None)


def _figures(study: Study) -> dict[str, tuple[Drawing, str]]:
    tables = {name: own.predictions for name, own in study.pooled.items()}
    first = next(iter(tables))
    against = f"From the out-of-fold predictions. {score_plots.curves_caption(tables[first])}"
    calibration = score_plots.calibration(
        {name: reliability(table) for name, table in tables.items()},
        {name: risk_curve(table) for name, table in tables.items()},
    )
    return {
        "roc": (score_plots.roc(tables), f"{against} {score_plots.ROC_DOT} {study.decision_rule}"),
        "precision_recall": (score_plots.precision_recall(tables), against),
        "reliability": (
            calibration,
            "Points below the diagonal are overconfident, and larger points hold more images.",
        ),
        "confusion": (
            score_plots.confusion(tables[first]),
            f"The predictions of {first}, by true and predicted class. {study.decision_rule}",
        ),
    }


def _write_files(folder: Path, tables: Mapping[str, Table], figures: Mapping[str, Drawing], methods: str) -> None:
    write_text(folder / "methods.txt", methods + "\n")
    write_text(folder / "tables.md", to_markdown(tables, methods))
    write_text(folder / "tables.tex", to_latex(tables, methods))
    for table in tables.values():
        write_table(
            folder / "tables" / f"{table.key}.csv", pd.DataFrame(table.rows, columns=table.header, dtype=object)
        )
    for name, drawing in figures.items():
        for format in "pdf", "svg":
            write_atomically(folder / "figures" / f"{name}.{format}", drawing.render(format))


def _add_errors(page: Page, study: Study, folder: Path) -> None:
    """Each heat map is by the first model's network that did not train on that image."""
    data = next(iter(study.procedures.values())).prepare(study.plan.data)
    write_table(folder / "mistakes.csv", mistakes := confident_mistakes(study.main.predictions))
    gallery.add_mistakes(page, mistakes, data, study.predictor_for)
    write_table(folder / "suspect_labels.csv", suspects := likely_wrong_labels(study.predictions))
    places = study.main.predictions.drop_duplicates("path")[["path", "model", "repeat", "fold"]]
    gallery.add_suspects(page, suspects.merge(places, on="path"), data, study.predictor_for)


def write_study(study: Study, folder: Path, hardware: str | None = None) -> Page:
    """Writes the records, the checkpoint and the files for a paper. Returns the page."""
    plan = study.plan
    write_table(folder / "splits.csv", plan.table(plan.final))
    for name in "predictions", "folds", "comparisons", "subgroups":
        if (record := getattr(study, name)) is not None:
            write_table(folder / f"{name}.csv", record)
    study.predictor.save_in_run(folder)
    hardware = hardware or describe_hardware(next(study.predictor.models[0].parameters()).device)
    name = plan.data.title
    flow = flow_of(study)
    subgroups = study.subgroups
    tables = {
        f"The models on {name}": comparison_table(study),
        "Differences between the models": None if study.comparisons is None else _difference_table(study.comparisons),
        "Each class": _classes_table(study),
        "Subgroups": None if subgroups is None else subgroup_table(subgroups),
        "Calibration and referral": _doubt_table(study),
        "Each fold": _fold_table(study),
        f"The images of {name}": flow_table(flow),
    }
    made = {title: table for title, table in tables.items() if table}
    for table in (table for table in made.values() if table.key != "flow"):
        table.caption = f"{table.caption} {study.decision_rule}".strip()
    figures = _figures(study) | {"flow": (flow_chart(flow), "An image is tested once in each repeat.")}
    methods = methods_text(study, flow, hardware)
    _write_files(folder, made, {key: drawing for key, (drawing, _) in figures.items()}, methods)

    final = cautions(study.predictor.calibration, study.predictor.classes)
    qualifiers = [*study.fold_cautions, *(f"For the final model: {caution}" for caution in final)]
    qualifiers += [f"{flow.leaks:,} images are in no score: init had met them or their patients."] * bool(flow.leaks)
    subtitle = f"{', '.join(study.pooled)}; {flow.included:,} images, {flow.folds} folds."
    subtitle += " For a paper, all of this is also in tables.tex, tables/ and figures/."
    page = Page(f"Study of {name}", subtitle, [*data_warnings(plan.data), *qualifiers])
    beside = {"classes": ["roc", "precision_recall", "confusion"], "calibration": ["reliability"], "flow": ["flow"]}
    for title, table in made.items():
        pictures = [Picture(key, figures[key][0].render(), figures[key][1]) for key in beside.get(table.key, [])]
        page.add(title, *pictures if table.key == "flow" else (table, *pictures))
    page.add("Methods", methods)
    _add_errors(page, study, folder)
    return page
