"""Scores, intervals and tests, against scikit-learn, SciPy and simulation."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn import metrics

from benchmarks.intervals import STUDIES, difference_trials, score_trials, simulated
from capsnets import evaluation
from capsnets.evaluation import intervals as interval_module
from capsnets.evaluation.bootstrap import scorer_for
from capsnets.evaluation.comparison import holm
from capsnets.evaluation.ood import separation
from capsnets.formats.tables import read_table, write_table
from capsnets.predictions import Predictions
from capsnets.questions.scorer import basic_scores
from capsnets.questions.scores import risk_curve
from capsnets.uncertainty.calibration import Calibration, HeldOut
from capsnets.uncertainty.thresholds import find_thresholds
from experiments.reports.scores import add_curves


def intervals(table):
    return interval_module.intervals(Predictions.of(table))


def table_of(probabilities, labels, classes="abcd", **columns):
    table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes[: probabilities.shape[1]]])
    return table.assign(label=np.array(list(classes))[labels], path=np.arange(len(labels)).astype(str), **columns)


def test_scores_match_scikit_learn():
    table = simulated(np.random.default_rng(0), 500, classes=4)
    p = table.filter(like="p_").to_numpy()
    true = table["label"].map("abcd".index).to_numpy()
    predicted = p.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(true, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(true, predicted),
        "nll": metrics.log_loss(true, p),
        "brier": metrics.brier_score_loss(true, p),
        "ece": np.abs(np.bincount((15 * p.max(1)).astype(int), p.max(1) - (predicted == true))).sum() / 500,
        "macro_f1": metrics.f1_score(true, predicted, average="macro"),
        "macro_auroc": metrics.roc_auc_score(true, p, multi_class="ovr"),
        "sensitivity/b": metrics.recall_score(true == 1, predicted == 1),
        "specificity/b": metrics.recall_score(true != 1, predicted != 1),
        "ppv/b": metrics.precision_score(true == 1, predicted == 1),
        "npv/b": metrics.precision_score(true != 1, predicted != 1),
        "quadratic_kappa": metrics.cohen_kappa_score(true, predicted, labels=[1, 0, 2, 3], weights="quadratic"),
    }
    ours = evaluation.score(table, order="bacd")
    assert {name: ours[f"test/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert ours["test/aupr/c"] == pytest.approx(metrics.average_precision_score(true == 2, p[:, 2]), abs=1e-5)
    assert all(ours[f"test/{name}_low"] < ours[f"test/{name}_high"] for name in expected)
    curve = evaluation.roc_curve(table, "c")
    assert metrics.auc(1 - curve["specificity"], curve["sensitivity"]) == pytest.approx(ours["test/auroc/c"], abs=1e-5)

    logged = basic_scores(torch.tensor(p), torch.tensor(true), "abcd")
    shared = "accuracy", "balanced_accuracy", "nll", "ece", "sensitivity/b"
    assert [logged[name] for name in ("auroc", *shared)] == pytest.approx(
        [expected[name] for name in ("macro_auroc", *shared)], abs=1e-5
    )

    times = np.random.default_rng(1).poisson(1, 500)
    resampled = scorer_for(Predictions.of(table), [1, 0, 2, 3])(times[:, None].astype(np.float32))
    repeated = evaluation.score(table.loc[table.index.repeat(times)], order="bacd", with_intervals=False)
    assert {name: resampled[name][0] for name in expected} == pytest.approx(
        {name: repeated[f"test/{name}"] for name in expected}, abs=1e-5
    )


def test_a_diverged_model_is_scored_without_an_error():
    assert np.isnan(basic_scores(torch.full((4, 2), torch.nan), torch.arange(4) % 2, "ab")["nll"])


def test_four_views_of_a_patient_count_once():
    once = simulated(np.random.default_rng(0), 200)
    views = once.loc[once.index.repeat(4)].assign(path=np.arange(800).astype(str))
    hits = round(200 * evaluation.score(once)["test/accuracy"])
    exact = stats.binomtest(hits, 200).proportion_ci()
    assert intervals(once)["accuracy"] == pytest.approx(exact, abs=0.008)
    assert intervals(views)["accuracy"] == pytest.approx(exact, abs=0.008)
    assert np.ptp(intervals(views.drop(columns="group"))["accuracy"]) == pytest.approx(np.ptp(exact) / 2, rel=0.15)


@pytest.mark.parametrize(("study", "widest"), [("8 of 156, accurate", 0.27), ("30 unequal", 0.42)])
def test_intervals_cover_the_truth_in_simulation(study, widest):
    found = score_trials(STUDIES[study], trials=120, population=48_000)
    assert found["coverage"].min() >= 0.9  # 120 trials measure it to about 2 points
    assert found["coverage"].mean() >= 0.95
    assert found["width"][["balanced_accuracy", "macro_auroc"]].max() < widest


def test_a_perfect_score_on_few_patients_still_has_an_interval():
    low, high = intervals(simulated(np.random.default_rng(0), 20, skill=50))["accuracy"]
    assert (low, high) == (pytest.approx(0.84, abs=0.01), pytest.approx(1))


def test_eight_positives_that_were_all_found_leave_the_balanced_accuracy_open():
    labels = np.repeat([0, 1], [148, 8])
    predicted = np.repeat([0, 1], [140, 16])
    low, _ = intervals(table_of(0.1 + 0.8 * np.eye(2)[predicted], labels))["balanced_accuracy"]
    least_sensitivity = stats.binomtest(8, 8).proportion_ci().low
    assert low == pytest.approx((least_sensitivity + 140 / 148) / 2, abs=0.03)


def rivals(rng, patients, skills, views=1):
    seed = rng.integers(2**32)
    tables = []
    for name, skill in skills.items():
        table = simulated(np.random.default_rng(seed), patients, views, skill=skill)
        p = special.expit(special.logit(table["p_a"]) + rng.normal(size=patients).repeat(views))
        tables.append(table.assign(p_a=p, p_b=1 - p, model=name))
    return pd.concat(tables, ignore_index=True)


def test_a_paired_difference_matches_scipys_tests():
    table = rivals(np.random.default_rng(0), 400, {"good": 1.5, "fair": 1.25, "poor": 0.3})
    hits = {
        name: ((rows["p_a"] > 0.5) == (rows["label"] == "a")).astype(float) for name, rows in table.groupby("model")
    }
    ours = evaluation.compare_models(
        table.sample(frac=1, random_state=0).sort_values("model", key=lambda m: m != "good")
    )
    row = ours.query("score == 'accuracy' and first == 'good' and second == 'fair'").iloc[0]
    reference = stats.ttest_rel(hits["good"], hits["fair"])
    assert (row["low"], row["high"]) == pytest.approx(reference.confidence_interval(), abs=0.008)
    gains = hits["good"].to_numpy() - hits["fair"].to_numpy()
    assert row["p"] == pytest.approx(stats.binomtest((gains > 0).sum(), (gains != 0).sum()).pvalue)
    assert (ours["p_corrected"] >= ours["p"]).all()
    assert holm(np.array([0.01, 0.04, 0.03, np.nan]))[:3] == pytest.approx([0.03, 0.06, 0.06])
    with pytest.raises(ValueError, match="not tested on the same images"):
        evaluation.compare_models(table.iloc[1:])


def disagreeing(wins, losses, patients, views=1):
    """Two models that are right on all patients but `wins` for the first and `losses` for the second."""
    labels = np.arange(patients) % 2
    tables = []
    for name, wrong in ("first", slice(wins, wins + losses)), ("second", slice(wins)):
        predicted = labels.copy()
        predicted[wrong] = 1 - labels[wrong]
        p = (0.1 + 0.8 * np.eye(2)[predicted]).repeat(views, 0)
        tables.append(table_of(p, labels.repeat(views), model=name, group=np.arange(patients).repeat(views)))
    return pd.concat(tables)


@pytest.mark.parametrize(
    ("wins", "losses", "patients", "views"),
    [(4, 0, 100, 1), (4, 0, 100, 5), (4, 0, 4000, 1), (6, 0, 40, 1), (2, 11, 60, 3), (0, 0, 30, 1)],
)
def test_few_disagreements_get_the_exact_p_value(wins, losses, patients, views):
    rows = evaluation.compare_models(disagreeing(wins, losses, patients, views))
    exact = stats.binomtest(wins, wins + losses).pvalue if wins else 1
    assert rows["p"][rows["score"] != "macro_auroc"].tolist() == pytest.approx([exact] * 3)
    assert ((rows["low"] > 0) | (rows["high"] < 0)).tolist() == (rows["p"] < 0.05).tolist()
    assert (rows["low"] < rows["high"])[0]


@pytest.mark.parametrize(("name", "function"), [("nll", metrics.log_loss), ("macro_auroc", metrics.roc_auc_score)])
def test_the_p_value_is_that_of_swapping_the_models_in_every_way(name, function):
    table = rivals(np.random.default_rng(3), 8, {"a": 2, "b": 0.3}, views=2)
    first, second = (rows["p_b"].to_numpy().reshape(8, 2) for _, rows in table.groupby("model"))
    if name == "macro_auroc":
        first, second = (stats.rankdata(p).reshape(8, 2) for p in (first, second))
    true = table["label"][:16] == "b"
    swaps = (np.arange(128)[:, None, None] >> np.arange(8)[:, None]) & 1  # the other half mirrors these
    scores = [[function(true, np.where(swap == side, first, second).ravel()) for side in (0, 1)] for swap in swaps]
    sizes = np.abs(np.diff(scores))
    expected = np.mean(sizes >= sizes[0] - 1e-9)
    assert evaluation.compare_models(table, [name])["p"][0] == pytest.approx(expected, abs=0.01)


def test_the_scale_of_a_models_probabilities_does_not_change_the_test_of_auroc():
    table = rivals(np.random.default_rng(0), 60, {"a": 1.5, "b": 0.8})
    timid = table["p_a"].where(table["model"] == "a", 0.4 + 0.1 * table["p_a"])
    tests = [
        evaluation.compare_models(rows, ["macro_auroc"]) for rows in (table, table.assign(p_a=timid, p_b=1 - timid))
    ]
    assert tests[0]["p"][0] == pytest.approx(tests[1]["p"][0])


def test_equal_models_are_seldom_told_apart():
    found = difference_trials(STUDIES["30 unequal"], handicap=0, trials=80)
    assert 0 < found["significant"].mean() < 0.08
    assert (found["coverage"] + found["significant"]).tolist() == pytest.approx([1] * len(found))


@pytest.mark.parametrize(("wanted", "label"), [("sensitivity", 1), ("specificity", 0)])
def test_an_operating_point_holds_on_new_images(wanted, label):
    def draw(count):
        labels = torch.arange(count) % 2
        return (torch.eye(2)[labels] + torch.randn(count, 2)).softmax(1), labels

    new, truth = draw(20_000)
    rates = []
    for _ in range(100):
        known, labels = draw(198)
        calibration = Calibration(operating=HeldOut(known, labels)).with_options(positive="ill", **{wanted: 0.9})
        rates.append(
            (find_thresholds(calibration, ["well", "ill"]).decide(new)[truth == label] == label).double().mean()
        )
    assert np.mean(rates) == pytest.approx(0.9, abs=0.01)


def test_subgroups_and_unseen_classes():
    table = simulated(np.random.default_rng(0), 90).assign(Site=["north", "south", ""] * 30)
    table.loc[:5, "label"] = "other"
    rows = evaluation.score_subgroups(table, "site").set_index("value")
    south = table[(table["Site"] == "south") & (table["label"] != "other")]
    assert rows["images"].to_dict() == {"(missing)": 28, "north": 28, "south": 28}
    assert rows.loc["south", "accuracy"] == pytest.approx(((south["p_a"] > 0.5) == (south["label"] == "a")).mean())
    assert evaluation.score(table)["unseen/other/images"] == 6


@pytest.mark.parametrize("kind", [str, float])
def test_ages_are_cut_into_ranges(kind):
    ages = pd.Series(np.arange(240) // 4 + 20).astype(kind).mask(np.arange(240) % 20 == 0)
    table = simulated(np.random.default_rng(0), 240).assign(age=ages)
    rows = evaluation.score_subgroups(table.iloc[::-1], "age")
    assert rows["value"].tolist() == ["under 35", "35 to under 50", "50 to under 65", "65 and over", "(missing)"]
    assert rows["images"].tolist() == [57, 57, 57, 57, 12]


def test_text_among_numbers_and_a_common_zero_are_subgroups_of_their_own():
    table = simulated(np.random.default_rng(0), 120).assign(years=["0"] * 100 + [*map(str, range(1, 16))] + ["90+"] * 5)
    rows = evaluation.score_subgroups(table, "years")
    assert dict(zip(rows["value"], rows["images"], strict=True)) == {"under 1": 100, "1 and over": 15, "90+": 5}


def test_a_subgroup_has_no_score_that_rests_on_too_few_patients():
    labels = np.repeat([0, 1, 0, 1, 0, 1], [5, 4, 20, 4, 10, 5]).repeat(3)
    sites = np.repeat(["small", "one-sided", "large"], [9, 24, 15]).repeat(3)
    table = table_of(0.1 + 0.8 * np.eye(2)[labels], labels, site=sites, group=np.arange(48).repeat(3))
    rows = evaluation.score_subgroups(table, "site").set_index("value")
    assert rows.loc["small"].dropna().to_dict() == {"column": "site", "images": 27, "groups": 9}
    names = ["accuracy", "sensitivity/a", "sensitivity/b", "specificity/a_low", "balanced_accuracy", "macro_auroc_high"]
    assert rows.loc["one-sided", names].notna().tolist() == [True, True, False, False, False, False]
    assert rows.loc["large", names].notna().all()


def test_the_methods_describe_only_what_was_done():
    alone = evaluation.describe_statistics(1200, "images")
    assert "of the 1,200 images" in alone
    assert not any(word in alone for word in ("patients", "permutation", "subgroup"))
    assert "permutation" in evaluation.describe_statistics(30, compared=True)
    assert "fewer than 10 patients" in evaluation.describe_statistics(30, subgroups=True)


def test_flipped_labels_are_found():
    table = simulated(np.random.default_rng(0), 300, classes=3, skill=6)
    table.loc[:9, "label"] = table["label"][:10].map({"a": "b", "b": "c", "c": "a"})
    suspects = set(evaluation.likely_wrong_labels(table)["path"])
    assert len(suspects) >= 8
    assert suspects <= set(table["path"][:10])
    mistakes = evaluation.confident_mistakes(table)
    assert set(mistakes["path"][:10]) == set(table["path"][:10])
    assert mistakes["confidence"].is_monotonic_decreasing


def test_risk_and_separation_on_worked_examples():
    confidence = np.array([0.6, 0.9, 0.7, 0.7])
    risk = risk_curve(Predictions.of(table_of(np.stack([confidence, 1 - confidence], 1), [1, 0, 1, 0])).questions[""])
    assert risk.tolist() == pytest.approx([0, 0.25, 1 / 3, 0.5])
    result = separation(np.array([0.0, 1, 2, 5]), np.array([3.0, 4]))
    assert result == pytest.approx({"auroc": 0.75, "aupr": (1 / 2 + 2 / 3) / 2, "fpr95": 0.25})


def test_text_comes_back_from_a_csv_as_it_was(tmp_path):
    texts = ["=SUM(A1)", "'=quoted", "a\rb", "c\nd", "NA", "007", "-3", "", 'é "x", y', "\tz"]
    write_table(tmp_path / "t.csv", pd.DataFrame({"@name": texts, "n": range(10)}))
    assert read_table(tmp_path / "t.csv")["@name"].tolist() == texts
    assert (tmp_path / "t.csv").read_bytes().startswith(b"'@name,n\n'=SUM(A1),0\n")


@pytest.mark.parametrize("classes", [8, 10])
def test_a_caption_says_when_classes_have_no_curve(classes):
    names = [str(k) for k in range(classes)]
    table = pd.DataFrame(np.eye(classes), columns=[f"p_{name}" for name in names])
    added = []
    page = SimpleNamespace(add=lambda title, *pictures: added.extend(pictures))
    add_curves(page, {"cnn": Predictions.of(table.assign(label=names, prediction=names))}, None, "")
    assert [item.caption.startswith("These are the 8 commonest") for item in added] == [classes > 8] * 4
