"""Grades as the outcome."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn import metrics

import capsnets
from capsnets.evaluation import read_predictions, score
from capsnets.questions.evidence import Evidence
from capsnets.questions.order import CLEAR_ORDER, order_evidence
from capsnets.targets import target_of
from capsnets.targets.grades import Grades
from capsnets.uncertainty.calibrating import Labelled, fit_out_of_fold
from capsnets.uncertainty.calibration import Calibration, Gaussian, Novelty
from capsnets.uncertainty.export import predictor_to_onnx
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.ranges import RangeJudge
from tests.capsnets.targets.outcomes import bar, saved, write_bars
from tests.experiments.runs.test_lightning import assert_same_weights, stop_at
from tests.helpers import capsnets_cli, read_json, refusal

WORDS = ["none", "slight", "mild", "severe"]
FIVE = Grades(list("01234"))


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    root = tmp_path_factory.mktemp("graded")
    table = write_bars(root, 200)
    places = (table["pixels"] - 6 + np.random.default_rng(0).normal(0, 2, 200)) // 6
    return saved(root, table.assign(grade=np.array(WORDS)[places.clip(0, 3).astype(int)]), "patient", "grade")


@pytest.fixture(scope="module")
def study(tmp_path_factory, graded):
    out = tmp_path_factory.mktemp("study")
    data = "data=folder", f"data.root={graded}", f"eval.order=[{','.join(WORDS)}]"
    point = "uncertainty.positive=mild", "uncertainty.sensitivity=0.9", "uncertainty.samples=2"
    capsnets_cli("task=study", "model=cnn", "study.folds=2", "trainer.max_epochs=12", *data, *point, f"out={out}")
    return out


def test_a_study_scores_the_grades_and_each_cut(study):
    found, table = read_json(study / "metrics.json"), read_predictions(study / "predictions.csv")
    true, predicted = (table[column].map(WORDS.index) for column in ("label", "prediction"))
    assert found["test/quadratic_kappa"] == pytest.approx(
        metrics.cohen_kappa_score(true, predicted, weights="quadratic")
    )
    assert found["test/quadratic_kappa"] > 0.7
    assert found["test/grade_error"] == pytest.approx((true - predicted).abs().mean())
    p = table["p_mild"] + table["p_severe"]
    assert found["test/auroc/mild or worse"] == pytest.approx(metrics.roc_auc_score(true >= 2, p), abs=1e-3)
    assert ((predicted >= 2) == (p >= table["threshold"])).all()
    assert found["test/sensitivity/mild or worse"] == pytest.approx((predicted[true >= 2] >= 2).mean())
    assert score(table, with_intervals=False)["test/grade_error"] == found["test/grade_error"]
    assert "Sensitivity for mild or worse" in (study / "report.html").read_text()


def test_sets_are_ranges_and_only_wide_ones_are_referred(study):
    table = read_predictions(study / "predictions.csv")
    assert all(f"|{members}|" in f"|{'|'.join(WORDS)}|" for members in table["prediction_set"])
    sizes = table["prediction_set"].str.count(r"\|") + 1
    assert (table["refer"] == (table["ood"] | (sizes > 2))).all()
    assert (sizes == 2).any()


def test_a_checkpoint_keeps_its_order_for_other_sites_and_onnx(study, graded, tmp_path):
    predictor = capsnets.Predictor.load(checkpoint := study / "checkpoints/best.ckpt")
    assert (predictor.target.kind, predictor.classes) == ("grades", WORDS)
    rng, lengths = np.random.default_rng(1), [8, 14, 21, 27] * 5
    images = np.stack([bar(rng, length) for length in lengths])
    assert capsnets.evaluate(predictor, (images, WORDS * 5)).metrics["test/within_one_grade"] == 1

    pixels = torch.from_numpy(images[:, None] / np.float32(255))
    session, expected = onnxruntime.InferenceSession(predictor_to_onnx(predictor)), predictor(pixels)
    grades, ranges = session.run(["prediction", "prediction_set"], {"images": pixels.numpy()})
    assert (grades.tolist(), ranges.tolist()) == (expected.classes.tolist(), expected.prediction_set.tolist())
    lowest = "task=predict", f"ckpt={checkpoint}", f"input={graded}", "uncertainty.positive=none"
    assert "slight" in refusal(*lowest, f"out={tmp_path}")


@pytest.mark.parametrize(
    ("codes", "is_used"), [([0, 1, 2, 3, 4], True), ([2, 0, 4, 1, 3], False)], ids=["grades", "codes"]
)
def test_training_uses_the_order_only_where_validation_shows_it(codes, is_used):
    rng = np.random.default_rng(0)
    places = rng.integers(5, size=300)
    images = np.stack([bar(rng, np.clip(6 + 5 * place + rng.normal(0, 2), 2, 30)) for place in places])
    predictor = capsnets.fit("cnn", (images, np.array(codes)[places]), max_epochs=5, monitor="last", samples=2)
    assert target_of(predictor.models[0]).uses_order == is_used
    assert ("expected grade" in predictor.decision_rule) == is_used


def test_the_ordered_loss_costs_more_for_a_far_miss():
    logits, labels = 4 * torch.eye(5)[[1, 4]], torch.zeros(2, dtype=torch.long)
    plain, ordered = (Grades(FIVE.names, used).losses({"nll": 1}, logits, logits, labels, 0) for used in (False, True))
    assert plain[0] == pytest.approx(plain[1])
    assert ordered[1] > 2 * ordered[0]


def test_a_regression_is_recoded_only_where_left_out_patients_show_the_order():
    known = simulated(np.random.default_rng(0), 300)
    left_out, codes = known.evidence.logits[0].softmax(1), torch.tensor([2, 0, 4, 1, 3])
    assert FIVE.recoding(left_out, known.labels)[0].diff().tolist() == pytest.approx([-0.5] * 4)
    assert torch.equal(FIVE.recoding(left_out[:, codes.argsort()], codes[known.labels]), torch.eye(5))


def simulated(rng, count):
    """The grades cut up one quantity, which the model sees with noise."""
    seen = rng.normal(2, 1.1, count)
    labels = (seen + rng.normal(0, 0.55, count)).round().clip(0, 4)
    logits = torch.tensor(-((np.arange(5) - seen[:, None]) ** 2) / 0.8).float()[None]
    distances = torch.zeros(1, count)
    return Labelled(
        Evidence(logits, distances, distances, distances, distances[:0]),
        torch.tensor(labels).long(),
        torch.arange(count),
    )


def test_ranges_cover_each_grade_and_a_cut_keeps_its_sensitivity():
    rng, results = np.random.default_rng(0), []
    options = CalibrationOptions(ood_score="density", positive="3", sensitivity=0.9)
    new, blank = simulated(rng, 5000), Calibration(options=options, novelty=Novelty([Gaussian()]))
    for _ in range(15):
        answer = RangeJudge(fit_out_of_fold(blank, FIVE, simulated(rng, 300)), FIVE).interpret(new.evidence)
        is_covered = pd.Series(answer.prediction_set[torch.arange(5000), new.labels].numpy())
        found = (answer.classes[new.labels >= 3] >= 3).double().mean()
        results.append([*is_covered.groupby(new.labels.numpy()).mean(), found, answer.refer.double().mean()])
    *coverages, sensitivity, referred = np.mean(results, 0)
    assert min(coverages) > 0.88
    assert 0.88 < sensitivity < 0.93
    assert referred < 0.5


def test_common_grades_alone_are_no_evidence_of_an_order():
    rng, shares = np.random.default_rng(0), torch.tensor([0.05, 0.2, 0.5, 0.2, 0.05])
    labels = torch.tensor(rng.choice(5, 2000, p=shares.double() / shares.double().sum()))
    blind = (shares.log() + 0.3 * torch.randn(2000, 5)).softmax(1)
    assert order_evidence(blind, labels) < CLEAR_ORDER


def test_a_resumed_run_goes_on_using_the_order(graded, tmp_path):
    options = "model=cnn", "data=folder", f"data.root={graded}", f"eval.order=[{','.join(WORDS)}]"
    options += "trainer.max_steps=30", "trainer.sparse_validation=false", "uncertainty.samples=2"
    capsnets_cli(*options, f"out={tmp_path}/whole")
    with pytest.raises(SystemExit, match="143"):
        capsnets_cli(*options, *stop_at(22), f"out={tmp_path}/broken")
    assert target_of(capsnets.load(tmp_path / "broken/checkpoints/last.ckpt")).uses_order
    capsnets_cli(f"resume={tmp_path}/broken")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
