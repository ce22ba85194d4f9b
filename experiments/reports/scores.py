"""The sections of a report that show one model's predictions and their scores."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from capsnets.evaluation.curves import reliability
from capsnets.evaluation.result import Evaluation, rare_findings_note
from capsnets.evaluation.review import REVIEWED, review_keys
from capsnets.evaluation.subgroups import LEAST_OF_CLASS
from capsnets.predictions import Predictions
from capsnets.questions.answers import Answers
from capsnets.questions.scores import risk_curve
from capsnets.targets.base import Target
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.predictor import Predictor
from experiments.reports import agreement, score_plots
from experiments.reports.leading import disease_first, disease_of, shown_classes
from experiments.reports.page import Headline, Page, Picture, Table, number, percent, quantity, with_interval

Metrics = Mapping[str, Any]
Style = Callable[[float | None], str]
HEADLINE: dict[str, tuple[str, Style]] = {
    "accuracy": ("Accuracy", percent),
    "balanced_accuracy": ("Balanced accuracy", percent),
    "macro_auroc": ("Macro AUROC", number),
    "macro_aupr": ("Mean average precision", number),
    "macro_f1": ("Macro F1", number),
    "quadratic_kappa": ("Quadratic kappa", number),
    "grade_error": ("Mean error in grades", number),
    "within_one_grade": ("Within one grade", percent),
    "mae": ("MAE", quantity),
    "rmse": ("RMSE", quantity),
    "r2": ("R²", number),
    "bias": ("Mean error", quantity),
    "baseline_mae": ("MAE of always predicting the mean", quantity),
    "interval_width": ("Mean width of intervals", quantity),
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
    "aupr": ("Average precision", number),
}
PATIENTS = "One answer for each patient"


def style_of(score: str) -> Style:
    return (HEADLINE | _BY_CLASS).get(score.partition("/")[0], ("", number))[1]


def main_scores(target: Target, metrics: Container[str], prefix: str = "test/") -> dict[str, tuple[str, Style]]:
    """Returns each main score with its title and style. A score that has no entry here is titled by its name."""
    scores = (score for score in target.main_scores if prefix + score in metrics)
    return {score: HEADLINE.get(score, (score.replace("_", " ").capitalize(), number)) for score in scores}


def rates_of(disease: str | None) -> dict[str, tuple[str, Style]]:
    kinds = ("sensitivity", "specificity") if disease else ()
    return {f"{kind}/{disease}": (f"{kind.capitalize()} for {disease}", percent) for kind in kinds}


def of_groups(metrics: Metrics) -> Metrics:
    """Returns the patients' scores, under the keys that the samples' have."""
    renamed = {
        f"test/{key.removeprefix('group/')}": value for key, value in metrics.items() if key.startswith("group/")
    }
    return renamed | {"test/images": metrics["group/answers"]}


def intervals_note(metrics: Metrics, unit: str = "image") -> str:
    is_tied = metrics["test/groups"] < metrics["test/images"]
    units = "groups (a patient's images and all their copies)" if is_tied else f"{unit}s"
    return f"In brackets are 95% intervals, from a bootstrap over {metrics['test/groups']:,} {units}."


def class_table(predictions: Predictions, metrics: Metrics, positive: str | None, unit: str) -> Table:
    target = predictions.target
    cases = {name: rows["is_true"].sum() for name, rows in predictions.once.contrasts.items()}
    columns = {
        score: shown for score, shown in _BY_CLASS.items() if score != "aupr" or "macro_aupr" in target.main_scores
    }
    rows = [
        [
            name,
            f"{cases[name]:,}",
            *(with_interval(metrics, f"test/{score}/{name}", shown[1]) for score, shown in columns.items()),
        ]
        for name in target.contrast_names(predictions.table, positive)
    ]
    header = [target.wording.noun.capitalize(), f"{unit.capitalize()}s", *(title for title, _ in columns.values())]
    notes = [target.wording.per_name, *rare_findings_note(dict(metrics))]
    notes += ["Predictive values hold only at this set's mix of cases.", intervals_note(metrics, unit)]
    return Table("patient_classes" if unit == "patient" else "classes", header, rows, notes=notes)


def subgroup_tables(target: Target, subgroups: pd.DataFrame, classes: Sequence[str], unit: str) -> list[Table]:
    """Returns tables of the overall scores, and of the sensitivity and specificity for these classes."""
    scores = dict(list(main_scores(target, subgroups, "").items())[:3])
    if "bias" in subgroups:
        scores |= {"bias": HEADLINE["bias"], "conformal/coverage": ("Coverage", percent)}
    first = ["Model"] * ("model" in subgroups) + ["Subgroup"]
    overall, rates = [], []
    for row in subgroups.to_dict("records"):
        names = [*([row["model"]] if "model" in row else []), f"{row['column']} = {row['value']}"]
        cells = (with_interval(row, score, scores[score][1]) for score in scores)
        overall.append([*names, f"{row['images']:,}", f"{row['groups']:,}", *cells])
        for name in classes:
            cells = (
                with_interval(row, f"{score}/{name}", _BY_CLASS[score][1])
                for score in ("sensitivity", "specificity", "auroc")
            )
            rates.append([*names, name, *cells])
    caption = "With 95% intervals. A small subgroup's interval is wide: read it before the score."
    header = [*first, f"{unit.capitalize()}s", "Groups", *(scores[score][0] for score in scores)]
    few = f"A cell is empty where fewer than {LEAST_OF_CLASS} patients lie behind it."
    rates_header = [*first, "For", "Sensitivity", "Specificity", "AUROC"]
    of_rates = Table("subgroup_rates", rates_header, rates, few, True, "Sensitivity and specificity by subgroup")
    return [Table("subgroups", header, overall, caption, private=True), *[of_rates] * bool(rates)]


def line_table(metrics: Metrics, classes: Sequence[str]) -> Table:
    rows = [
        [
            name,
            *(
                with_interval(metrics, f"test/calibration_{kind}/{name}", lambda value: number(value, 2))
                for kind in ("slope", "intercept")
            ),
        ]
        for name in classes
    ]
    caption = (
        "Perfect probabilities have a slope of 1 and an intercept of 0. A slope below 1 means that they are too "
        "extreme. An intercept above 0 means that they are too low on average. With 95% intervals."
    )
    return Table(
        "calibration_line",
        ["For", "Calibration slope", "Calibration intercept"],
        rows,
        caption,
        title="Calibration slope and intercept",
    )


def under(rule: str, table: Table) -> Table:
    return replace(table, notes=[*table.notes, rule])


def groups_note(metrics: Metrics) -> str:
    mixed = metrics["group/mixed_labels"]
    return "A patient's answers are combined, and the results are in group_predictions.csv." + (
        f" {mixed:,} patients are in no score, because their samples have different labels." * bool(mixed)
    )


def _headline(predictions: Predictions, metrics: Metrics, positive: str | None) -> Headline:
    scores = main_scores(predictions.target, metrics)
    if rates := rates_of(disease_of(predictions, positive)):
        scores = rates | {score: HEADLINE[score] for score in (predictions.target.leading_score, "accuracy")}
    figures: dict[str, str] = {}
    for score, (title, style) in scores.items():
        value, _, interval = with_interval(metrics, f"test/{score}", style).partition(" ")
        figures |= {f"{title} {interval}": value} if value else {}
    return Headline(figures | {"Referred to a person": percent(metrics["test/referred"])})


def detail_table(predictions: Predictions, metrics: Metrics, positive: str | None, unit: str) -> Table:
    if "agreement" in predictions.target.sections:
        return agreement.error_table(predictions, metrics, unit, intervals_note(metrics, unit))
    return class_table(predictions, metrics, positive, unit)


def _add_accuracy(page: Page, result: Evaluation, table: Predictions) -> None:
    predictor, metrics = result.predictor, result.metrics
    positive, rule, unit = predictor.calibration.options.positive, predictor.decision_rule, predictor.unit
    section = f"{predictor.target.wording.scores} on {metrics['test/images']:,} test {unit}s"
    page.add(section, _headline(table, metrics, positive), under(rule, detail_table(table, metrics, positive, unit)))
    if "confusion" in predictor.target.sections:
        caption = f"{unit.capitalize()}s by true and predicted {predictor.target.wording.noun}."
        confusion = score_plots.confusion(table.questions[""], disease_first(table, positive))
        page.add(section, Picture.of("confusion", confusion, caption, rule))
    if "agreement" in predictor.target.sections:
        page.add(section, *agreement.pictures({predictor.name: table}, predictor.target.names[0]))
    if result.by_group is not None:
        groups, group_metrics = result.by_group.scorable, of_groups(metrics)
        by_class = under(predictor.group_decision_rule, detail_table(groups, group_metrics, positive, "patient"))
        page.add(PATIENTS, _headline(groups, group_metrics, positive), groups_note(metrics), by_class)
    page.warnings += predictor.cautions()


def add_curves(page: Page, tables: Mapping[str, Predictions], positive: str | None, rule: str) -> None:
    """Adds the curves of each class, with a line for each model."""
    first = next(iter(tables.values()))
    contrasts = {name: table.scorable.contrasts for name, table in tables.items()}
    wanted = shown_classes(first, positive)
    if not (classes := score_plots.curve_classes(next(iter(contrasts.values())), wanted)):
        return
    drawn = {name: {label: contrast[label] for label in classes} for name, contrast in contrasts.items()}
    which = f"These are the {len(classes)} commonest. " * (len(wanted) > score_plots.MOST_PANELS)
    benefit = (
        "Net benefit is the true cases found among all patients, less the false alarms, weighed by the odds of the "
        "threshold. The model helps where its line is above both acting on everyone (dashed) and on no one (dotted)."
    )
    page.add(
        "Curves",
        Picture.of(
            "roc",
            score_plots.roc(drawn, score_plots.threshold_in_use(tables)),
            f"{which}ROC curves. The dotted line is chance, and a dot marks the decisions in use.",
            rule,
        ),
        Picture.of(
            "precision_recall",
            score_plots.precision_recall(drawn),
            f"{which}Precision and recall. The dotted line is chance.",
        ),
        Picture.of(
            "calibration_curve",
            score_plots.calibration_curves(drawn),
            f"{which}Calibration, in bins of equal size. Points on the diagonal are right.",
        ),
        Picture.of("decision_curve", score_plots.decision_curves(drawn), f"{which}Decision curves. {benefit}"),
    )


def _add_calibration(page: Page, answers: Answers, metrics: Metrics, calibration: Calibration) -> None:
    is_flattened = calibration.novelty.ramp and calibration.options.is_earlier
    steps = {"The draws' mean": "_uncalibrated", "Calibrated": "_paper"}
    steps |= {"Flattened where unfamiliar: as predicted": ""} if is_flattened else {}
    rows = [
        [stage, *(number(metrics[f"test/{score}{suffix}"]) for score in ("nll", "brier", "ece"))]
        for stage, suffix in steps.items()
    ]
    is_out_of_fold = calibration.out_of_fold and not calibration.options.is_earlier
    source = "out-of-fold predictions" if is_out_of_fold else "validation images"
    fitted = f"The temperature, {metrics['temperature']:.2f}, was fitted on {source}."
    stages = {"as predicted": reliability(answers), "uncalibrated": reliability(answers, "uncalibrated_")}
    figure = score_plots.calibration(stages, {"as predicted": risk_curve(answers)})
    caption = (
        "Left: points below the diagonal are overconfident, and larger points hold more images. "
        f"Right: the area under the curve is {metrics['test/aurc']:.4f}."
    )
    scores = Table("calibration", ["Probabilities", "NLL", "Brier", "ECE"], rows, fitted)
    page.add("Calibration", scores, Picture.of("reliability", figure, caption))


def _add_sets(page: Page, metrics: Metrics, predictor: Predictor) -> None:
    options, wording = predictor.calibration.options, predictor.target.wording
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
    caption = (
        f"{wording.sets.capitalize()} are built to hold the true {wording.noun} {options.coverage:.0%} of the time: "
        f"over all {predictor.unit}s (marginal), within each {wording.noun}, or both. "
        f"They rest on {predictor.judge.basis}."
    )
    if "conformal/least_coverage" in metrics:
        caption += f" By the luck of those, coverage may be as low as {metrics['conformal/least_coverage']:.0%}"
        if options.sets != "marginal":
            caption += f", and {metrics['conformal/least_class_coverage']:.0%} in the rarest {wording.noun}"
        caption += " (a 95% bound)."
    header = ["Sets", "Coverage", f"Worst {wording.noun}", f"Single {wording.noun}", "Mean size"]
    page.add(f"Prediction {wording.sets}", Table("conformal", header, rows, caption))


def _add_referral(page: Page, table: pd.DataFrame, predictor: Predictor) -> None:
    is_wrong = table["label"] != table["prediction"]
    rows = [
        [str(reason), f"{len(errors):,}", f"{errors.sum():,}", percent(errors.mean())]
        for reason, errors in is_wrong.groupby(table["reason"].fillna("").replace("", "not referred"))
    ]
    header = ["Reason", f"{predictor.unit.capitalize()}s", "Misclassified", "Error rate"]
    page.add("Referral", Table("referral", header, rows, predictor.referral_rule))


def review_table(target: Target, metrics: Metrics, unit: str) -> Table:
    """Returns the table of what referral buys, for the samples and for any patients' answers."""
    score = target.reviewed_score
    answers = {f"{unit.capitalize()}s": "test"} | ({"Patients": "group"} if "group/answers" in metrics else {})
    rows = [
        [title, *(style_of(score)(metrics[f"{split}/{key}"]) for key in (score, *review_keys(target)))]
        for title, split in answers.items()
    ]
    caption = "Accuracy on the rest, if a person reviews the answers with the lowest confidence."
    if score == "mae":
        caption = "MAE on the rest, if a person reviews the answers with the widest intervals."
    elif score != "accuracy":
        caption = (
            f"The mean of sensitivity and specificity on the rest, if a person reviews each {target.wording.noun}'s "
            f"answers that lie nearest to its threshold."
        )
    header = ["Answers for", "No review", *(f"Least certain {share} reviewed" for share in REVIEWED.values())]
    return Table("review", header, rows, caption, title="What a review buys", notes=[target.wording.means])


def referral_tables(metrics: Metrics, predictor: Predictor) -> list[Table]:
    target = predictor.target
    return [
        Table(
            key,
            [target.wording.noun.capitalize(), *columns],
            [[name, *(percent(metrics.get(f"{score}/{name}")) for score in columns.values())] for name in target.names],
            title=title,
            notes=[predictor.referral_rule],
        )
        for key, title, columns in target.referral_tables
    ]


def add_scores(page: Page, result: Evaluation) -> None:
    predictor, metrics, table = result.predictor, result.metrics, result.by_sample.scorable
    classes = shown_classes(table, predictor.calibration.options.positive)
    _add_accuracy(page, result, table)
    if result.subgroups is not None:
        tables = subgroup_tables(predictor.target, result.subgroups, classes, predictor.unit)
        page.add("Subgroups", *(under(predictor.decision_rule, part) for part in tables))
    if classes:
        page.add("Calibration", line_table(metrics, classes))
    sections = predictor.target.sections
    if "reliability" in sections:
        _add_calibration(page, table.questions[""], metrics, predictor.calibration)
    if "sets" in sections:
        _add_sets(page, metrics, predictor)
    page.add("Referral", review_table(predictor.target, metrics, predictor.unit))
    if "agreement" in sections:
        page.add("Referral", agreement.referral_table(table, predictor))
    if "referral" in sections:
        _add_referral(page, table.table, predictor)
    for referrals in referral_tables(metrics, predictor):
        page.add("Referral", referrals)


def add_external(page: Page, result: Evaluation) -> None:
    metrics, rule, unit = result.metrics, result.predictor.decision_rule, result.predictor.unit
    sides = ({"internal": "Internal test"} if "internal/images" in metrics else {}) | {"test": "External"}
    rows: list[Sequence[str]] = [[f"{unit.capitalize()}s", *(f"{metrics[f'{side}/images']:,}" for side in sides)]]
    rates = rates_of(disease_of(result.by_sample, result.predictor.calibration.options.positive))
    scores = {**rates, **HEADLINE} | {
        "referred": ("Referred to a person", percent),
        "flagged": ("Flagged as OOD", percent),
    }
    for score, (title, style) in scores.items():
        if any(cells := [with_interval(metrics, f"{side}/{score}", style) for side in sides]):
            rows.append([title, *cells])
    caption = "The stored calibration was used as it is, and one rule decides in all columns."
    if "internal/images" in metrics and f"internal/{result.predictor.target.reviewed_score}" not in metrics:
        caption += " The checkpoint has no internal decisions by this rule."
    if len(sides) == 1:
        caption += " The checkpoint records no internal scores."
    section = "External validation"
    notes = rule, intervals_note(metrics, unit)
    page.add(section, Table("external", ["Score", *sides.values()], rows, caption, notes=notes))
    unseen = [
        key[len("unseen/") : -len("/images")]
        for key in metrics
        if key.startswith("unseen/") and key.endswith("/images")
    ]
    rows = [
        [
            name,
            f"{metrics[f'unseen/{name}/images']:,}",
            *(percent(metrics[f"unseen/{name}/{k}"]) for k in ("flagged", "referred")),
        ]
        for name in unseen
    ]
    if rows:
        caption = "Every answer on these is wrong, so the most that the model can do is to refer them."
        page.add(
            section,
            Table(
                "unseen",
                ["Unseen class", f"{unit.capitalize()}s", "Flagged as OOD", "Referred"],
                rows,
                caption,
                title="Unseen classes",
            ),
        )


def summary_rows(target: Target, metrics: Metrics, unit: str) -> list[list[str]]:
    """Returns the rows that the terminal shows."""
    rows = []
    scores = {score: shown for score, shown in main_scores(target, metrics).items() if score != "macro_f1"}
    for score, (title, style) in (scores | {score: HEADLINE[score] for score in target.further_shown}).items():
        if value := with_interval(metrics, f"test/{score}", style):
            inside = with_interval(metrics, f"internal/{score}", style)
            rows.append([title, value + (f"; internal {inside}" if inside else "")])
    for score, (title, style) in list(main_scores(target, metrics, "group/").items())[:3]:
        rows.append([f"{title}, by patient", with_interval(metrics, f"group/{score}", style)])
    covered = f"Coverage of {metrics['conformal/target']:.0%} {target.wording.sets}"
    rows.append([covered, percent(metrics.get("conformal/coverage"))])
    referred = f"{percent(metrics['test/referred'])} of {unit}s"
    if errors := percent(metrics.get("test/errors_referred")):
        referred += f", {errors} of errors"
    rows.append(["Referred", referred])
    suffix = "/default/auroc"
    against = {key[len("ood/") : -len(suffix)]: value for key, value in metrics.items() if key.endswith(suffix)}
    return rows + [[f"AUROC against {name}", number(value)] for name, value in against.items()]
