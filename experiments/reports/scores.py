"""The sections of a report that show one model's predictions and their scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from capsnets.evaluation.curves import reliability, risk_curve
from capsnets.evaluation.table import classes_of, scorable
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.cautions import cautions, decision_rule, referral_rule
from experiments.reports import score_plots
from experiments.reports.page import Headline, Page, Picture, Table, number, percent, with_interval

Metrics = Mapping[str, Any]
Style = Callable[[float | None], str]
HEADLINE: dict[str, tuple[str, Style]] = {
    "accuracy": ("Accuracy", percent),
    "balanced_accuracy": ("Balanced accuracy", percent),
    "macro_auroc": ("Macro AUROC", number),
    "macro_f1": ("Macro F1", number),
    "quadratic_kappa": ("Quadratic kappa", number),
    "nll": ("NLL", number),
    "brier": ("Brier score", number),
    "ece": ("ECE", number),
}
_BY_CLASS: dict[str, tuple[str, Style]] = {
    "sensitivity": ("Sensitivity", percent),
    "specificity": ("Specificity", percent),
    "ppv": ("PPV", percent),
    "npv": ("NPV", percent),
    "auroc": ("AUROC", number),
}
_OF_SUBGROUPS = "accuracy", "balanced_accuracy", "macro_auroc"


def intervals_note(metrics: Metrics) -> str:
    units = "images" if metrics["test/groups"] == metrics["test/images"] else "groups (patients, or copies of an image)"
    return f"In brackets are 95% intervals, from a bootstrap over {metrics['test/groups']:,} {units}."


def class_table(predictions: pd.DataFrame, metrics: Metrics, key: str = "classes") -> Table:
    counts = predictions.drop_duplicates("path")["label"].value_counts()
    rows = [
        [
            name,
            f"{counts.get(name, 0):,}",
            *(with_interval(metrics, f"test/{score}/{name}", style) for score, (_, style) in _BY_CLASS.items()),
        ]
        for name in classes_of(predictions)
    ]
    header = ["Class", "Images", *(title for title, _ in _BY_CLASS.values())]
    caption = "Each class against the rest. Predictive values (PPV, NPV) hold only at this set's mix of classes."
    return Table(key, header, rows, f"{caption} {intervals_note(metrics)}")


def subgroup_table(subgroups: pd.DataFrame) -> Table:
    rows = [
        [
            *([row["model"]] if "model" in row else []),
            f"{row['column']} = {row['value']}",
            f"{row['images']:,}",
            f"{row['groups']:,}",
            *(with_interval(row, score, HEADLINE[score][1]) for score in _OF_SUBGROUPS),
        ]
        for row in subgroups.to_dict("records")
    ]
    header = [*(["Model"] if "model" in subgroups else []), "Subgroup", "Images", "Groups"]
    caption = "With 95% intervals. A small subgroup's interval is wide: read it before the score."
    return Table("subgroups", [*header, *(HEADLINE[score][0] for score in _OF_SUBGROUPS)], rows, caption, private=True)


def _under(rule: str, table: Table) -> Table:
    return replace(table, caption=f"{table.caption} {rule}".strip())


def _add_accuracy(page: Page, table: pd.DataFrame, metrics: Metrics, calibration: Calibration) -> None:
    headline: dict[str, str] = {}
    for score in "accuracy", "balanced_accuracy", "macro_f1", "macro_auroc", "quadratic_kappa":
        title, style = HEADLINE[score]
        value, _, interval = with_interval(metrics, f"test/{score}", style).partition(" ")
        headline |= {f"{title} {interval}": value} if value else {}
    section = f"Accuracy on {metrics['test/images']:,} test images"
    page.add(section, Headline(headline | {"Referred to a person": percent(metrics["test/referred"])}))
    rule = decision_rule(calibration, classes_of(table))
    caption = f"Images by true and predicted class. {rule}"
    confusion = Picture("confusion", score_plots.confusion(table).render(), caption)
    page.add(section, rule, _under(rule, class_table(table, metrics)), confusion)
    page.warnings += cautions(calibration, classes_of(table))


def add_curves(page: Page, predictions: pd.DataFrame, name: str, rule: str) -> None:
    tables = {name: scorable(predictions)}
    if score_plots.curve_classes(tables[name]):
        caption = score_plots.curves_caption(tables[name])
        page.add(
            "ROC and precision-recall curves",
            Picture("roc", score_plots.roc(tables).render(), f"{caption} {score_plots.ROC_DOT} {rule}"),
            Picture("precision_recall", score_plots.precision_recall(tables).render(), caption),
        )


def _add_calibration(page: Page, table: pd.DataFrame, metrics: Metrics, calibration: Calibration) -> None:
    steps = {"The draws' mean": "_uncalibrated", "With the temperature: the paper's measure": "_paper"}
    steps |= {"Flattened where unfamiliar: as predicted": ""} if calibration.novelty.ramp else {}
    rows = [
        [stage, *(number(metrics[f"test/{score}{suffix}"]) for score in ("nll", "brier", "ece"))]
        for stage, suffix in steps.items()
    ]
    fitted = f"The temperature, {metrics['temperature']:.2f}, was fitted on validation images. Lower is better."
    stages = {"as predicted": reliability(table), "uncalibrated": reliability(table, "uncalibrated_")}
    figure = score_plots.calibration(stages, {"as predicted": risk_curve(table)})
    caption = (
        "Left: points below the diagonal are overconfident, and larger points hold more images. "
        f"Right: the area under the curve is {metrics['test/aurc']:.4f}."
    )
    scores = Table("calibration", ["Probabilities", "NLL", "Brier", "ECE"], rows, fitted)
    page.add("Calibration", scores, Picture("reliability", figure.render(), caption))


def _add_sets(page: Page, metrics: Metrics, calibration: Calibration) -> None:
    options = calibration.options
    kinds = {f"In use: {options.sets}": "conformal/"}
    kinds |= {kind: f"conformal/{kind}/" for kind in ("marginal", "per_class") if kind != options.sets}
    rows = [
        [
            name,
            *(percent(metrics[prefix + key]) for key in ("coverage", "worst_class_coverage", "singletons")),
            number(metrics[f"{prefix}set_size"], 2),
        ]
        for name, prefix in kinds.items()
    ]
    source = "out-of-fold answers" if calibration.out_of_fold else "images that chose nothing else"
    caption = (
        f"Sets are built to hold the true class at least {options.coverage:.0%} of the time: over all images "
        f"(marginal), within each class, or both. They rest on {len(calibration.conformal.scores):,} {source}."
    )
    if "conformal/least_coverage" in metrics:
        caption += f" By the luck of those, coverage may be as low as {metrics['conformal/least_coverage']:.0%}"
        if options.sets != "marginal":
            caption += f", and {metrics['conformal/least_class_coverage']:.0%} in the rarest class"
        caption += " (a 95% bound)."
    header = ["Sets", "Coverage", "Worst class", "Single class", "Mean size"]
    page.add("Prediction sets", Table("conformal", header, rows, caption))


def _add_referral(page: Page, table: pd.DataFrame, calibration: Calibration) -> None:
    is_wrong = table["label"] != table["prediction"]
    rows = [
        [str(reason), f"{len(own):,}", f"{own.sum():,}", percent(own.mean())]
        for reason, own in is_wrong.groupby(table["reason"].fillna("").replace("", "not referred"))
    ]
    rule = referral_rule(calibration, classes_of(table))
    page.add("Referral", Table("referral", ["Reason", "Images", "Misclassified", "Error rate"], rows, rule))


def add_scores(
    page: Page, predictions: pd.DataFrame, metrics: Metrics, subgroups: pd.DataFrame | None, calibration: Calibration
) -> None:
    table = scorable(predictions)
    _add_accuracy(page, table, metrics, calibration)
    if subgroups is not None:
        page.add("Subgroups", _under(decision_rule(calibration, classes_of(table)), subgroup_table(subgroups)))
    _add_calibration(page, table, metrics, calibration)
    _add_sets(page, metrics, calibration)
    _add_referral(page, table, calibration)


def add_external(page: Page, metrics: Metrics, rule: str) -> None:
    sides = ({"internal": "Internal test"} if "internal/images" in metrics else {}) | {"test": "External"}
    rows: list[Sequence[str]] = [["Images", *(f"{metrics[f'{side}/images']:,}" for side in sides)]]
    scores = HEADLINE | {"referred": ("Referred to a person", percent), "flagged": ("Flagged as OOD", percent)}
    for score, (title, style) in scores.items():
        if any(cells := [with_interval(metrics, f"{side}/{score}", style) for side in sides]):
            rows.append([title, *cells])
    caption = f"The stored calibration was used as it is, and one rule decides in all columns. {rule} "
    caption += intervals_note(metrics)
    if "internal/images" in metrics and "internal/accuracy" not in metrics:
        caption += " The checkpoint has no internal decisions by this rule."
    if len(sides) == 1:
        caption += " The checkpoint records no internal scores."
    section = "External validation"
    page.add(section, Table("external", ["Score", *sides.values()], rows, caption))
    unseen = [
        key[len("unseen/") : -len("/images")]
        for key in metrics
        if key.startswith("unseen/") and key.endswith("/images")
    ]
    rows = [
        [
            own,
            f"{metrics[f'unseen/{own}/images']:,}",
            *(percent(metrics[f"unseen/{own}/{k}"]) for k in ("flagged", "referred")),
        ]
        for own in unseen
    ]
    if rows:
        caption = "Every answer on these is wrong, so the most that the model can do is to refer them."
        page.add(section, Table("unseen", ["Unseen class", "Images", "Flagged as OOD", "Referred"], rows, caption))


def summary_rows(metrics: Metrics) -> list[list[str]]:
    """For the terminal."""
    rows = []
    for score in "accuracy", "balanced_accuracy", "macro_auroc", "quadratic_kappa", "nll", "ece":
        title, style = HEADLINE[score]
        if value := with_interval(metrics, f"test/{score}", style):
            inside = with_interval(metrics, f"internal/{score}", style)
            rows.append([title, value + (f"; internal {inside}" if inside else "")])
    rows.append([f"Coverage of {metrics['conformal/target']:.0%} sets", percent(metrics["conformal/coverage"])])
    referred = f"{percent(metrics['test/referred'])} of images"
    if errors := percent(metrics.get("test/errors_referred")):
        referred += f", {errors} of errors"
    rows.append(["Referred", referred])
    suffix = "/default/auroc"
    against = {key[len("ood/") : -len(suffix)]: value for key, value in metrics.items() if key.endswith(suffix)}
    return rows + [[f"AUROC against {name}", number(value)] for name, value in against.items()]
