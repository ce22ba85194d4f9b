"""Every number in a report's tables, against scikit-learn on the CSV files that lie beside the report.

A table, row or column that is not known here raises a KeyError. Intervals and p-values have tests of their own, and
are only checked for sense.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import capsnets
import experiments
from experiments.reports.page import Headline, Page, Table
from tests.experiments.reports import recomputing as again
from tests.helpers import small_options

KINDS = {  # the keywords of a fit, and each patient's visits and views
    "two classes": ({"label": "outcome", "calibration": {"positive": "ill", "sensitivity": 0.8}}, 2, 1),
    "grades": ({"label": "grade"}, 1, 1),
    "findings": ({"findings": ["A", "A_low", "rare"], "sample": "visit"}, 2, 2),
}
LABELS = {"two classes": ["outcome"], "grades": ["grade"], "findings": ["A", "A_low", "rare", "visit"]}


def write_patients(root, kind, seed, count=48):
    """The signs are faint, so that every model errs. The other site has a grade that the first lacks."""
    rng, rows, (_, visits, views) = np.random.default_rng(seed), [], KINDS[kind]
    root.mkdir()
    for number in range(count):
        facts = {"outcome": "ill" if number % 3 == 0 else "well", "grade": 3 if seed and number < 4 else number % 3}
        facts |= {"A": int(number % 6 in (0, 1, 3)), "A_low": number // 2 % 2, "rare": int(number < 3)}
        facts |= {"age": round(rng.normal(60 - 5 * (number % 3), 8)), "sex": "fm"[number // 6 % 2]}
        for visit, _ in np.ndindex(visits, views):
            pixels = rng.normal(100 + 8 * (number % 3) + rng.normal(0, 6), 20, (32, 32))
            name = f"{rng.bytes(6).hex()}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name)
            ids = {"patient": f"P{seed}x{number}"} if visits > 1 else {}
            rows.append({"file": name, "visit": f"v{seed}x{number}x{visit}"} | ids | facts)
    table = pd.DataFrame(rows)
    table[["file", *table.columns.intersection(["patient"]), "age", "sex", *LABELS[kind]]].to_csv(
        root / "labels.csv", index=False
    )
    return root


@dataclass
class Report:
    page: Page
    folder: Path
    internal: "Report | None" = None

    def __post_init__(self):
        self.all_rows, self.groups, self.splits, self.folds = (
            again.read(self.folder / f"{name}.csv") for name in ("predictions", "group_predictions", "splits", "folds")
        )
        self.metrics = json.loads((self.folder / "metrics.json").read_text())

    def rows(self, model=None, by_patient=False):
        table = again.scorable(self.groups if by_patient else self.all_rows)
        return table[table["model"] == (model or table["model"].iloc[0])] if "model" in table else table


@pytest.fixture(scope="module", params=KINDS)
def reports(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("reports"), request.param
    here, there = write_patients(folder / "here", kind, 0), write_patients(folder / "there", kind, 1)
    settings, pages = KINDS[kind][0] | {"covariates": "age", "max_steps": 6}, []

    def write(result, name, internal=None):
        experiments.report(result, folder / name)
        return Report(pages[-1], folder / name, internal)

    def model():
        more = {"pooling": "mean", "findings": True} if kind == "findings" else {}
        classes = 2 if kind == "two classes" else 3
        return capsnets.create_model("cnn", 1, classes, covariates={"age": None}, **more, **small_options("cnn"))

    with pytest.MonkeyPatch.context() as patch:  # Pictures would take most of the time.
        patch.setattr(Page, "publish", lambda page, *_: pages.append(page))
        patch.setattr("experiments.reports.canvas.Drawing.render", lambda *_: b"")
        patch.setattr("experiments.reports.gallery._MOST_SHOWN", 0)
        predictor = capsnets.fit(model(), here, **settings)
        internal = write(capsnets.evaluate(predictor, here), "internal")
        return {
            "evaluation": internal,
            "external": write(capsnets.evaluate(predictor, there, by="sex"), "external", internal),
            "study": write(capsnets.cross_validate(model(), here, folds=3, by="sex", **settings), "study"),
        }


def by_name(report, row, title, by_patient=False):
    rows = report.rows(row.get("Model"), by_patient)
    name = row.get("Class") or row.get("Finding") or row.get("Grade") or row["For"]
    if title in ("Images", "Samples", "Patients"):
        return again.against_rest(rows, name)[0].sum()
    if title == "Threshold":  # A study shows those of its final model, which made no row.
        is_study = "model" in rows
        return report.metrics[f"operating_point/threshold/{name}"] if is_study else rows[f"threshold_{name}"].iloc[0]
    return again.of_name(rows, name, title)


def by_model(report, row, title, by_patient=False):
    return again.of_all(report.rows(row["Model"], by_patient), title)


def calibration(report, row, title):
    if "Model" in row:
        return by_model(report, row, title)
    stages = {"The draws' mean": "uncalibrated_", "With the temperature: the paper's measure": "paper_p_"}
    stages |= {"Calibrated": "paper_p_", "Flattened where unfamiliar: as predicted": "p_"}
    return again.of_all(report.rows(), title, prefix=stages[row["Probabilities"]])


def conformal(report, row, title):
    columns = {"In use": "prediction_set", "marginal": "marginal_set", "per_class": "per_class_set"}
    return again.of_all(report.rows(), title.replace("grade", "class"), sets=columns[row["Sets"].partition(":")[0]])


def referral(report, row, title):
    if "Finding" in row:
        return by_name(report, row, title)
    rows = report.rows()[report.rows()["reason"].fillna("not referred") == row["Reason"]]
    is_wrong = rows["label"] != rows["prediction"]
    return {"Images": len(rows), "Misclassified": is_wrong.sum(), "Error rate": is_wrong.mean()}[title]


def review(report, row, title):
    shares = {f"Least certain {name} reviewed": share for name, share in (("tenth", 0.1), ("quarter", 0.25))}
    shares |= {"No review": 0, "Least certain half reviewed": 0.5}
    return again.after_review(report.rows(row.get("Model"), row["Answers for"] == "Patients"), shares[title])


def subgroups(report, row, title):
    column, value = row["Subgroup"].split(" = ")
    whole = report.rows(row.get("Model"))
    rows = whole[whole[column] == value]
    return again.of_name(rows, row["For"], title) if "For" in row else again.of_all(rows, title)


def external(report, row, title):
    if title == "Internal test" and "threshold" in report.all_rows and row["Score"].startswith(("Referred", "Flagged")):
        return math.nan  # They are not scored anew at the operating point.
    return again.of_all({"Internal test": report.internal, "External": report}[title].rows(), row["Score"])


def unseen(report, row, title):
    return again.of_all(report.all_rows[report.all_rows["label"] == row["Unseen class"]], title)


def folds(report, row, title):
    rows = report.rows(row["Model"])
    rows = rows[rows["fold"] == row["Fold"]]
    if title in ("Sensitivity", "Specificity"):
        return again.of_name(rows, "ill", title)
    if title == "Threshold":
        return rows["threshold"].iloc[0]
    if title == "Macro AUROC":  # A fold's mean is over the same findings as the study's.
        contrasts = (again.against_rest(rows, name) for name in again.scored_names(report.rows()))
        return np.mean([roc_auc_score(true, p) for true, _, p in contrasts])
    return again.of_all(rows, title.removeprefix("Test ").capitalize() if title.startswith("Test ") else title)


def differences(report, row, title):
    score, _, by_patient = row["Score"].removesuffix(" (points)").partition(", ")
    first, second = (again.of_all(report.rows(model, by_patient), score) for model in row["Models"].split(" minus "))
    low, high = numbers_in(row["Difference"])[1:]
    p_value = numbers_in(row["p"])[0]
    assert low <= 0 <= high if p_value > 0.05 else low * high >= 0
    # Holm's correction changes nothing for one pair.
    scale = 100 if "(points)" in row["Score"] else 1
    return {"Difference": scale * (first - second), "p": p_value, "Corrected p": p_value}[title]


def members(rows, name):
    return rows[rows[f"label_{name}"] == 1 if f"label_{name}" in rows else rows["label"] == name]


def characteristics(report, row, title, by_split=False):
    is_study = report.folds is not None
    rows = (
        report.rows() if is_study else report.splits.drop_duplicates("sample" if "sample" in report.splits else "path")
    )
    if by_split and is_study:
        rows = rows[rows["fold"] == title.removeprefix("Fold ")]
    elif by_split:
        parts = {"Training": "train", "Validation": "val", "Calibration": "calibration", "Test": "test"}
        rows = rows[rows["split"] == parts[title]]
    elif title != "All of them":
        rows = members(rows, title)
    once = rows[~again.patients(rows).duplicated()]
    kind, _, value = row[""].partition(": ")
    if kind in ("Class", "Finding", "Grade"):
        return len(members(rows, value)), len(members(rows, value)) / len(rows)
    if kind in ("age", "sex"):
        chosen = once[kind].isna() if value == "missing" else once[kind] == value
        return chosen.sum(), chosen.mean()
    counts = {"Patients": len(once), "Images": len(rows), "Samples": len(rows)}
    return (counts | {"age, median (quartiles)": tuple(once["age"].quantile([0.5, 0.25, 0.75]))})[kind]


def flow(report, row, title):
    rows, step = report.rows(), row.get("Images") or row["Samples"]
    counts = {"Found": len(rows), "Included": len(rows), "Patients": rows["group"].nunique()}
    for name in again.names_in(rows):
        counts |= dict.fromkeys([f"Class {name}", f"Finding {name}", f"Grade {name}"], len(members(rows, name)))
    sizes = {"Test": rows["fold"].value_counts()}
    parts = {"Training": "train/images", "Validation": "val/images", "Calibration": "calibration/images"}
    sizes |= {part: report.folds[key] for part, key in parts.items() if key in report.folds}
    counts |= {f"{part}, in a fold": tuple(sorted({min(size), max(size)})) for part, size in sizes.items()}
    return {"Count": counts[step]}[title]


TABLES = {
    **dict.fromkeys(["classes", "calibration_line"], by_name),
    **dict.fromkeys(["subgroups", "subgroup_rates"], subgroups),
    "patient_classes": partial(by_name, by_patient=True),
    "comparison": by_model,
    "patient_comparison": partial(by_model, by_patient=True),
    "patients": characteristics,
    "patients_by_split": partial(characteristics, by_split=True),
    **{table.__name__: table for table in (calibration, conformal, referral, review, external, unseen)},
    **{table.__name__: table for table in (folds, differences, flow)},
}
TITLES_OF_ROWS = {"", "Model", "Models", "Class", "Finding", "For", "Subgroup", "Score", "Fold", "Reason", "Sets"}
TITLES_OF_ROWS |= {"Probabilities", "Unseen class", "Answers for", "Grade"}


def numbers_in(cell):
    return [float(text) for text in re.findall(r"[-+]?[\d.]+", cell.replace(",", ""))]


def assert_shows(cell, expected, where):
    """The cell is right to its last digit. Further numbers are an interval around it."""
    expected = expected if isinstance(expected, tuple) else (expected,)
    shown = re.findall(r"([-+]?\d+\.?(\d*))(%?)", cell.replace(",", ""))
    if math.isnan(expected[0]):
        assert not cell, where
        return
    assert len(shown) in (len(expected), 3), where
    for (text, decimals, sign), value in zip(shown, expected, strict=False):
        assert abs(float(text) - value * (100 if sign else 1)) <= 0.502 * 10 ** -len(decimals), (*where, expected)
    if len(shown) > len(expected):
        value, low, high = numbers_in(cell)
        assert low <= value <= high, where


def check(report, table):
    recompute = TABLES[table.key]
    assert table.rows
    for cells in table.rows:
        row = dict(zip(table.header, cells, strict=True))
        for title in set(table.header[1:]) - TITLES_OF_ROWS:
            assert_shows(row[title], recompute(report, row, title), (table.key, title, cells))


def items_of(report, kind):
    return [(title, item) for title, item in report.page.items() if isinstance(item, kind)]


@pytest.mark.parametrize("which", ["evaluation", "external", "study"])
def test_every_number_of_a_report_comes_from_its_predictions(reports, which):
    report = reports[which]
    tables = [table for _, table in items_of(report, Table)]
    assert {"classes", "review", "calibration_line", "patients"} <= {table.key for table in tables}
    assert ("patient_classes" in {table.key for table in tables}) == report.rows()["group"].notna().all()
    for table in tables:
        check(report, table)
    for section, headline in items_of(report, Headline):
        rows = report.rows(by_patient=section == "One answer for each patient")
        for title, value in headline.figures.items():
            assert_shows(value, again.of_all(rows, title.partition("(")[0].strip()), (section, title))


def test_the_opening_says_what_a_review_buys(reports):
    report = reports["study"]
    tenth, quarter, half = (f"{again.after_review(report.rows(), share):.0%}" for share in (0.1, 0.25, 0.5))
    assert re.search(f"least certain tenth, quarter or half .* {tenth}, {quarter} or {half}", report.page.opening[1])


def test_a_wrong_number_and_an_unknown_table_or_column_are_noticed(reports):
    report = reports["study"]
    table = next(table for _, table in items_of(report, Table) if table.key == "comparison")
    with pytest.raises(AssertionError):
        check(report, replace(table, rows=[[table.rows[0][0], *table.rows[1][1:]]]))
    for unknown in replace(table, key="new"), replace(table, header=[*table.header[:-1], "New"]):
        with pytest.raises(KeyError):
            check(report, unknown)


@pytest.mark.parametrize("which", ["external", "study"])
def test_each_definition_is_given_once_and_the_methods_have_headings(reports, which):
    page, folder = reports[which].page, reports[which].folder
    for text in page.render(), (folder / "tables.md").read_text(), (folder / "tables.tex").read_text():
        for definition in "AUROC is the chance", "PPV and NPV are":
            assert text.count(definition) == 1, definition
    assert [page.render().count(note) for note in ("Predictive values hold", "counts once")] == [1, 1]
    for heading in "Data", "Calibration and decisions", "Statistical analysis", "Software":
        assert f"<h3>{heading}</h3>" in page.render()
        assert heading in (folder / "methods.txt").read_text().splitlines()
        assert f"## {heading}\n" in (folder / "tables.md").read_text()
    assert max(map(page.opening[1].count, ["is guessing", "is chance"])) <= 1


def test_the_methods_give_the_patients_their_own_decision_rule(reports):
    for report in reports["external"], reports["study"]:
        methods = (report.folder / "methods.txt").read_text()
        assert ("For the patients' answers" in methods) == (report.groups is not None)
    if (groups := reports["external"].groups) is not None and "threshold" in groups:
        rule = f"A patient is called ill from a probability of {groups['threshold'][0]:.3g}"
        assert rule in (reports["external"].folder / "methods.txt").read_text()
