"""A new kind of target is one file. This toy one trains, calibrates, scores and reports."""

import numpy as np
import pytest
import torch

import capsnets
import experiments
from capsnets.evaluation import read_predictions
from capsnets.targets import Classes
from capsnets.targets.base import ScoreTable
from tests.helpers import capsnets_cli, read_json, write_classes


class Steps(Classes):
    """The classes are steps of a ladder, and an answer is the worse the further off it is."""

    kind = "steps"
    wording = Classes.wording._replace(noun="step", plural="steps", task="climb")
    sections = ("confusion",)
    referral_tables = (ScoreTable("overshoot", "Answers that overshoot", {"Too high": "test/too_high"}),)
    steps_trained = 0

    def losses(self, weights, logits, activations, labels, margin):
        Steps.steps_trained += 1
        distances = (torch.arange(len(self.names)) - labels[:, None]).abs()
        return super().losses(weights, logits, activations, labels, margin) + (logits.softmax(1) * distances).sum(1)

    def fit_scales(self, logits, labels, background):
        return max(2.0, super().fit_scales(logits, labels, background)[0]), None

    @property
    def columns(self):
        return [*super().columns, "height"]

    def join_tables(self, tables):
        return tables[0].assign(height=tables[0][super().columns].to_numpy() @ np.arange(len(self.names)))

    def further_scores(self, questions, table, split):
        answers = questions[""]
        gaps = answers.predicted - answers.labels
        scores = {f"too_high/{name}": (gaps > 0)[answers.labels == k].mean() for k, name in enumerate(self.names)}
        scores["steps_off"] = np.abs(gaps).mean()
        return super().further_scores(questions, table, split) | {f"{split}/{k}": float(v) for k, v in scores.items()}


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("ladder"), {"a": 30, "b": 30, "c": 30})


def test_it_trains_calibrates_scores_and_reports(ladder, tmp_path):
    Steps.steps_trained = 0
    capsnets.fit("cnn", ladder, target="steps", max_steps=40, samples=2).save(tmp_path / "steps.ckpt")
    predictor = capsnets.Predictor.load(tmp_path / "steps.ckpt")
    assert Steps.steps_trained == 40
    assert isinstance(predictor.target, Steps)
    assert predictor.calibration.temperature >= 2

    result = capsnets.evaluate(
        predictor, write_classes(tmp_path / "new", {"a": 9, "b": 9, "c": 9}, seed=1), same_patients=False
    )
    assert result.metrics["test/steps_off"] < 0.2
    assert result.predictions.groupby("label")["height"].mean().is_monotonic_increasing
    page = experiments.report(result, tmp_path / "report").read_text()
    assert "trained to climb a, b and c" in page
    assert "Too high" in page
    assert "Single class" not in page


def test_it_works_in_a_study_from_the_command_line(ladder, tmp_path):
    study = "task=study", "model=cnn", "study.folds=2", "trainer.max_steps=3", "uncertainty.samples=2"
    capsnets_cli(*study, "data=folder", f"data.root={ladder}", "data.target=steps", f"out={tmp_path}")
    table = read_predictions(tmp_path / "predictions.csv")
    steps_off = (table["prediction"].map("abc".index) - table["label"].map("abc".index)).abs().mean()
    assert read_json(tmp_path / "metrics.json")["test/steps_off"] == pytest.approx(steps_off)
    assert "Each step" in (tmp_path / "report.html").read_text()


def test_a_kind_that_the_labels_cannot_have_is_refused(ladder):
    with pytest.raises(ValueError, match="gives findings"):
        capsnets.fit("cnn", ladder, target="findings")
