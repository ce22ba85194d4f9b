"""With few patients, probabilities, sets and referrals can still be used."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import capsnets
from benchmarks.small_studies import TASKS, Task, study_trials
from capsnets.evaluation import score
from capsnets.predictions import Predictions
from capsnets.targets import Classes, Findings
from capsnets.uncertainty.calibrating import Labelled, fit_out_of_fold
from capsnets.uncertainty.calibration import Calibration, HeldOut, Novelty
from capsnets.uncertainty.cautions import decision_rule
from capsnets.uncertainty.conformal import conformal_quantile, tight_quantile
from capsnets.uncertainty.groups import answer_groups
from capsnets.uncertainty.judge import Judge
from capsnets.uncertainty.prediction import interpret
from capsnets.uncertainty.questions import questions_of
from capsnets.uncertainty.tabulate import tabulate
from tests.helpers import TINY_BACKBONE, capsnets_cli, read_json, write_classes


@pytest.mark.parametrize(
    ("task", "patients"),
    [
        ("1 in 10, no signal", 40),
        ("2 classes", 40),
        ("5 classes", 100),
        ("3 findings, weak", 100),
        ("1 in 10, weak", 300),
    ],
)
def test_a_simulated_study_keeps_its_promises(task, patients):
    found = study_trials(TASKS[task], patients, 6)
    assert found["referred in the study"] == pytest.approx(found["referred by the final model"], abs=0.1)
    assert found["NLL above the prevalence's"] < 0.03
    assert found["coverage of the rarest class"] > 0.86
    for coverage in found["coverage in the study"], found["coverage by the final model"]:
        assert 0.86 < coverage < (0.94 if patients >= 100 else 0.97)


def test_a_bound_of_18_patients_covers_what_was_asked_and_no_more():
    scores = torch.rand(1500, 18)
    assert np.mean([conformal_quantile(draw, 0.9) for draw in scores]) > 0.94
    assert np.mean([tight_quantile(draw, 0.9) for draw in scores]) == pytest.approx(0.9, abs=0.005)


def calibrated(task, patients, weights):
    rng = np.random.default_rng(0)
    labels = task.labels(rng, patients)
    folds = Labelled(task.evidence(rng, labels, 1, weights), labels, torch.arange(patients) // 2)
    return fit_out_of_fold(Calibration(novelty=Novelty([{}], [{}]), class_weights=weights), task.target, folds)


@pytest.mark.parametrize("prevalences", [(0.92, 0.08), (0.6, 0.34, 0.06)])
def test_class_weights_are_undone_and_the_rare_class_is_still_found(prevalences):
    task, rng = Task(prevalences, 0.9, sureness=2), np.random.default_rng(1)
    labels = task.labels(rng, 4000)
    weights = task.target.class_weights(labels, 1.0, True)
    evidence, questions = (
        task.evidence(rng, labels, 1, weights),
        questions_of(calibrated(task, 600, weights), task.target),
    )
    answers, rare = interpret(evidence, task.target, questions), len(prevalences) - 1
    assert evidence.logits.softmax(-1)[0, :, rare].mean() > 3 * prevalences[rare]
    assert answers.probabilities[:, rare].mean() == pytest.approx(prevalences[rare], rel=0.25)
    assert (answers.classes == rare)[labels == rare].float().mean() > 0.55
    assert (answers.probabilities.argmax(1) == rare)[labels == rare].float().mean() < 0.3
    assert "rare" in decision_rule(questions)


@pytest.mark.parametrize("task", [Task((0.9, 0.1), 2), Task((0.4, 0.3, 0.3), 2), TASKS["3 findings, weak"]])
def test_flattening_changes_no_decision_and_no_ranking_of_samples_or_patients(task):
    rng, weights = np.random.default_rng(1), torch.ones(len(task.prevalences))
    calibration = calibrated(task, 200, weights).with_options(positive="1", sensitivity=0.9)
    options = {"findings": True} if task.has_findings else {}
    model = capsnets.create_model("cnn", num_classes=len(weights), widths=[2, 2, 2, 2], **options)
    evidence = task.evidence(rng, task.labels(rng, 60), 1, weights)
    evidence = evidence._replace(distances=evidence.distances + 3)  # as at a site with more noise

    def tables(ramp):
        predictor = capsnets.Predictor(
            model, 1, 0, replace(calibration, novelty=replace(calibration.novelty, ramp=ramp))
        )
        table = tabulate(predictor, evidence).assign(path=range(60), group=np.arange(60) // 3)
        return table, answer_groups(predictor, Predictions(task.target, table)).table

    for flattened, plain in zip(tables(calibration.novelty.ramp), tables(None), strict=True):
        decided = plain.filter(regex="^(p_|prediction$|prediction_[0-9])").columns
        pd.testing.assert_frame_equal(flattened[decided], plain[decided])
        assert flattened["confidence"].mean() < plain["confidence"].mean()
        assert flattened["refer"].sum() >= plain["refer"].sum()


def test_a_folds_mean_is_over_the_findings_of_the_whole_study():
    rng = np.random.default_rng(0)
    marks = np.stack([np.arange(100) % 2 == 0, np.arange(100) % 10 == 1], 1).astype(int)
    p = 1 / (1 + np.exp(-marks * [0.2, 4] - rng.normal(size=marks.shape)))
    table = pd.DataFrame(np.hstack([p, marks]), columns=["p_a", "p_b", "label_a", "label_b"])
    target = Findings(["a", "b"])
    of_folds = target.for_parts_of(Predictions(target, table).questions)
    assert score(Predictions(of_folds, table[:20]))["test/macro_auroc"] == pytest.approx(
        roc_auc_score(marks[:20], p[:20])
    )
    assert np.isnan(score(Predictions(of_folds, table[2:11]))["test/macro_auroc"])


def test_19_patients_are_too_few_only_if_they_are_unequal_and_the_warning_says_so():
    def warnings(groups):
        labels = (groups < 19).long()
        known = HeldOut(torch.rand(len(groups), 2).softmax(1), labels, groups)
        novelty = Novelty(ood_scores=dict.fromkeys(["density", "neighbours"], torch.rand(50)))
        calibration = Calibration(novelty=novelty, operating=known).with_options(positive="b", sensitivity=0.95)
        return " ".join(Judge(calibration, Classes(["a", "b"])).cautions())

    assert "operating point" not in warnings(torch.arange(40))
    assert "promise 94% and not 95%; that needs 19. These count as only 18," in warnings(torch.arange(41) % 40)


def test_a_cheap_head_trains_on_its_calibration_images_and_is_calibrated_by_inner_folds(tmp_path):
    scans = write_classes(tmp_path / "scans", {"a": 30, "b": 30})
    options = (
        *(f"model.{name}={value}" for name, value in TINY_BACKBONE.items()),
        "data.image_size=32",
        "model.frozen=all",
    )
    quick = "model=pretrained", "trainer.max_steps=5", "uncertainty.samples=1"
    capsnets_cli("data=folder", f"data.root={scans}", *quick, *options, f"out={tmp_path}/run")
    metrics = read_json(tmp_path / "run/metrics.json")
    assert [metrics[f"{part}/images"] for part in ("train", "val", "calibration", "test")] == [43, 5, 0, 12]
    stored = capsnets.Predictor.load(tmp_path / "run/checkpoints/best.ckpt")
    assert len(stored.calibration.conformal.labels) == len(stored.origin["seen_images"]) == 48
    assert len(stored.origin["trained_images"]) == 43

    last = f"ckpt={tmp_path}/run/checkpoints/last.ckpt"
    capsnets_cli("task=calibrate", last, f"out={tmp_path}/last")
    assert len(capsnets.Predictor.load(tmp_path / "last/checkpoints/best.ckpt").calibration.known.labels) == 5

    learning = capsnets.create_model("pretrained", 1, 2, image_size=32, frozen=1, **TINY_BACKBONE)
    assert capsnets.fit(learning, scans, max_steps=1, samples=1).calibration.out_of_fold is None
