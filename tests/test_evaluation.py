"""Scores, intervals and tests, against scikit-learn, SciPy and simulation."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn import metrics

from capsnets import evaluation
from capsnets.evaluation.bootstrap import scorer_of
from capsnets.evaluation.comparison import holm
from capsnets.evaluation.curves import risk_curve
from capsnets.evaluation.intervals import intervals
from capsnets.evaluation.metrics import basic_scores
from capsnets.evaluation.ood import separation
from capsnets.formats.tables import read_table, write_table
from capsnets.uncertainty.calibration import Calibration, HeldOut
from capsnets.uncertainty.thresholds import find_thresholds
from experiments.reports.score_plots import curves_caption
from tools.intervals import coverage, simulated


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
    resampled = scorer_of(table, [1, 0, 2, 3])(times[:, None].astype(np.float32))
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
    wilson = stats.binomtest(hits, 200).proportion_ci(method="wilson")
    assert intervals(once)["accuracy"] == pytest.approx(wilson, abs=0.005)
    assert intervals(views)["accuracy"] == pytest.approx(wilson, abs=0.005)
    assert np.ptp(intervals(views.drop(columns="group"))["accuracy"]) == pytest.approx(np.ptp(wilson) / 2, rel=0.1)


def test_intervals_cover_the_truth_in_simulation():
    covered = coverage(patients=60, views=3, trials=300)
    assert covered.pop("ece") > 0.93  # its interval errs on the wide side
    assert covered == pytest.approx(dict.fromkeys(covered, 0.95), abs=0.04)


def test_a_perfect_score_on_few_patients_still_has_an_interval():
    low, high = intervals(simulated(np.random.default_rng(0), 20, skill=50))["accuracy"]
    assert (low, high) == (pytest.approx(0.83, abs=0.02), pytest.approx(1))


def rivals(rng, patients, skills, views=1):
    seed = rng.integers(2**32)
    tables = []
    for name, skill in skills.items():
        table = simulated(np.random.default_rng(seed), patients, views, skill=skill)
        own = special.expit(special.logit(table["p_a"]) + rng.normal(size=patients).repeat(views))
        tables.append(table.assign(p_a=own, p_b=1 - own, model=name))
    return pd.concat(tables, ignore_index=True)


def test_a_paired_difference_matches_scipys_t_test():
    table = rivals(np.random.default_rng(0), 400, {"good": 1.5, "fair": 1.25, "poor": 0.3})
    hits = {name: ((own["p_a"] > 0.5) == (own["label"] == "a")).astype(float) for name, own in table.groupby("model")}
    ours = evaluation.compare_models(
        table.sample(frac=1, random_state=0).sort_values("model", key=lambda m: m != "good")
    )
    row = ours.query("score == 'accuracy' and first == 'good' and second == 'fair'").iloc[0]
    reference = stats.ttest_rel(hits["good"], hits["fair"])
    assert (row["low"], row["high"]) == pytest.approx(reference.confidence_interval(), abs=0.003)
    assert row["p"] == pytest.approx(reference.pvalue, rel=0.25)
    assert (ours["p_corrected"] >= ours["p"]).all()
    assert holm(np.array([0.01, 0.04, 0.03, np.nan]))[:3] == pytest.approx([0.03, 0.06, 0.06])
    with pytest.raises(ValueError, match="not tested on the same images"):
        evaluation.compare_models(table.iloc[1:])


def test_equal_models_are_told_apart_one_time_in_twenty():
    rng = np.random.default_rng(0)
    tests = [evaluation.compare_models(rivals(rng, 60, {"a": 1.5, "b": 1.5}, 3), ["accuracy"]) for _ in range(200)]
    assert 0.01 <= (pd.concat(tests)["p"] < 0.05).mean() <= 0.09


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
    risk = risk_curve(table_of(np.stack([confidence, 1 - confidence], 1), [1, 0, 1, 0]))
    assert risk.tolist() == pytest.approx([0, 0.25, 1 / 3, 0.5])
    result = separation(np.array([0.0, 1, 2, 5]), np.array([3.0, 4]))
    assert result == pytest.approx({"auroc": 0.75, "aupr": (1 / 2 + 2 / 3) / 2, "fpr95": 0.25})


def test_text_comes_back_from_a_csv_as_it_was(tmp_path):
    texts = ["=SUM(A1)", "'=quoted", "a\rb", "c\nd", "NA", "007", "-3", "", 'é "x", y', "\tz"]
    write_table(tmp_path / "t.csv", pd.DataFrame({"@name": texts, "n": range(10)}))
    assert read_table(tmp_path / "t.csv")["@name"].tolist() == texts
    assert (tmp_path / "t.csv").read_bytes().startswith(b"'@name,n\n'=SUM(A1),0\n")


@pytest.mark.parametrize(("classes", "said"), [(8, "Each class against"), (10, "Each of the 8 commonest classes")])
def test_a_caption_says_when_classes_have_no_curve(classes, said):
    names = [str(k) for k in range(classes)]
    table = pd.DataFrame(np.eye(classes), columns=[f"p_{name}" for name in names]).assign(label=names)
    assert curves_caption(table).startswith(said)
