"""Which validation picks the checkpoint."""

import pytest
import torch
from sklearn.metrics import roc_auc_score

from capsnets.questions.scorer import Scorer, basic_scores
from capsnets.training.progress import BestWeights
from tests.helpers import QUICK, capsnets_cli, read_csv, read_json


def test_the_auroc_is_the_mean_over_the_classes_that_are_there():
    probabilities = torch.randn(50, 4).softmax(1)
    labels = torch.arange(50) % 3
    expected = sum(roc_auc_score(labels == label, probabilities[:, label]) for label in range(3)) / 3
    assert basic_scores(probabilities, labels, "abcd")["auroc"] == pytest.approx(expected)


def test_one_class_has_no_auroc_to_monitor():
    scores = basic_scores(torch.rand(5, 2).softmax(1), torch.zeros(5, dtype=torch.long), "ab")
    with pytest.raises(ValueError, match="all of one class"):
        BestWeights("auroc").score({f"val/{name}": value for name, value in scores.items()})


def test_the_best_auroc_picks_the_checkpoint(tmp_path, monkeypatch):
    aurocs = iter([0.6, 0.9, 0.7, 0.5])
    real = Scorer.scores
    monkeypatch.setattr(Scorer, "scores", lambda self: real(self) | {"macro_auroc": next(aurocs, 0.5)})
    capsnets_cli("model=cnn", *QUICK[1:], "trainer.max_epochs=4", "trainer.monitor=auroc", f"out={tmp_path}")
    assert read_json(tmp_path / "metrics.json")["best_step"] == int(read_csv(tmp_path / "metrics.csv")[1]["step"])
