"""Any PyTorch module in `fit` and `cross_validate`, and what a validation logs."""

import math

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torchmetrics import classification

import capsnets
import experiments
from capsnets.layers.matrix import RoutedCapsules
from capsnets.models import registry
from capsnets.targets import Classes
from capsnets.training.diagnostics import describe_couplings
from capsnets.training.metrics import TrainingMeans
from tests.helpers import patch_picture, small_options


class Mine(nn.Module):
    """It takes colours, and its `view` fails unless the strides are the usual ones."""

    def __init__(self, logits=2):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 4, stride=4)
        self.head = nn.Linear(4 * 8 * 8, logits)

    def forward(self, images):
        return self.head(self.convolution(images).relu().view(len(images), -1))


@pytest.fixture(scope="module")
def squares():
    rng, labels = np.random.default_rng(0), np.arange(80) % 2
    return np.stack([patch_picture(rng, label) for label in labels]), labels


def recording(rows):
    return [LambdaCallback(on_validation_end=lambda trainer, _: rows.append(dict(trainer.callback_metrics)))]


def test_a_plain_module_is_trained_in_place_calibrated_explained_and_saved(squares, tmp_path, monkeypatch):
    network, rows = Mine(), []
    seen, unseen = zip(*((part[:60], part[60:]) for part in squares), strict=True)
    metrics = {"roc": classification.BinaryAUROC(), "recall": classification.MulticlassRecall(2, average=None)}
    predictor = capsnets.fit(network, seen, max_epochs=6, batch_size=8, metrics=metrics, callbacks=recording(rows))
    assert predictor.is_calibrated
    assert predictor.models[0].network is network
    assert capsnets.evaluate(predictor, unseen).metrics["test/accuracy"] > 0.9
    for row in rows:
        assert float(row["val/roc"]) == pytest.approx(float(row["val/auroc"]))
        assert float(row["val/recall/1"]) == pytest.approx(float(row["val/sensitivity/1"]))
    for method in None, "grad_cam":
        assert predictor.explain(squares[0][:1], method=method).heatmaps[0].shape == (32, 32)

    predictor.save(tmp_path / "mine.ckpt")
    with pytest.raises(ValueError, match=r"register_model\('Mine'\)"):
        capsnets.Predictor.load(tmp_path / "mine.ckpt")
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))
    capsnets.register_model("Mine")(lambda input, num_classes: Mine(num_classes))
    loaded = capsnets.Predictor.load(tmp_path / "mine.ckpt")
    assert torch.equal(loaded(squares[0][:4]).probabilities, predictor(squares[0][:4]).probabilities)


def test_a_study_of_a_plain_module_leaves_it_untrained_and_gets_a_report(squares, tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)  # Drawing would take most of the time.
    network = Mine()
    before = network.head.weight.clone()
    study = capsnets.cross_validate({"mine": network, "cnn": "cnn"}, squares, folds=2, max_steps=2, samples=2)
    assert torch.equal(network.head.weight, before)
    assert set(study.predictions["model"]) == {"mine", "cnn"}
    assert "own PyTorch module, Mine" in experiments.report(study, tmp_path / "study").read_text(encoding="utf-8")


def test_a_plain_module_takes_volumes():
    volumes = np.random.default_rng(0).integers(256, size=(24, 8, 8, 8), dtype=np.uint8)
    assert capsnets.fit(Mine(), (volumes, np.arange(24) % 2), max_steps=1).is_pooled


@pytest.mark.parametrize(
    ("model", "settings", "said"),
    [
        (Mine(1), {}, r"gives \[2, 1\] for 2 images"),
        (Mine, {}, "that is created"),
        (nn.Linear(5, 2), {}, "does not take images of the shape"),
        (Mine(), {"metrics": {"nll": classification.BinaryAUROC()}}, "logged already"),
        (Mine(), {"metrics": {"f1": classification.MulticlassF1Score(5)}}, "does not fit these labels"),
        (Mine(), {"metrics": {"table": classification.MulticlassConfusionMatrix(2)}}, "one number"),
    ],
)
def test_a_module_or_a_metric_that_does_not_fit_is_refused_before_training(squares, model, settings, said):
    with pytest.raises(ValueError, match=said):
        capsnets.fit(model, squares, callbacks=[LambdaCallback(on_train_start=pytest.fail)], **settings)


def test_training_means_weigh_each_batch_by_its_size_across_a_resume():
    target, stopped, resumed = Classes(["a", "b"]), TrainingMeans(), TrainingMeans()
    stopped.update(target, torch.tensor(1.0), torch.eye(2)[[0, 0, 0]], torch.tensor([0, 0, 0]))
    resumed.restore(stopped.totals())
    resumed.update(target, torch.tensor(5.0), torch.eye(2)[[0]], torch.tensor([1]))
    assert resumed.pop(target) == {"loss": 2, "accuracy": 0.75}
    assert resumed.pop(target) == {}


def test_the_figures_of_known_couplings():
    uniform, two_of_four = torch.full((3, 5, 4), 0.25), torch.tensor([0.5, 0.5, 0, 0]).expand(3, 5, 4)
    assert describe_couplings(uniform, uniform) == pytest.approx({"entropy": 1, "dead_parents": 0, "last_change": 0})
    expected = {"entropy": math.log(2) / math.log(4), "dead_parents": 0.5, "last_change": 0.5}
    assert describe_couplings(uniform, two_of_four) == pytest.approx(expected)
    assert describe_couplings(uniform / 9, two_of_four / 9) == pytest.approx(expected)  # in overlapping windows


@pytest.mark.parametrize(("name", "layers"), [("vmg", 3), ("dynamic", 1)])
@pytest.mark.parametrize("is_uniform", [False, True])
def test_each_routed_layer_is_diagnosed_at_validation_alone(squares, name, layers, is_uniform, monkeypatch):
    options = {"uniform_coupling": is_uniform, "backend": "reference", **small_options(name)}
    model, rows, routed = capsnets.create_model(name, num_classes=2, **options), [], []
    route = RoutedCapsules.route
    monkeypatch.setattr(RoutedCapsules, "route", lambda *a, **k: routed.append(a[0].training) or route(*a, **k))
    capsnets.fit(model, tuple(part[:16] for part in squares), max_steps=1, samples=1, callbacks=recording(rows))
    assert sum(routed) == (layers if name == "vmg" else 0)
    entropies, changes = (
        [float(value) for key, value in rows[-1].items() if key.startswith("routing/") and key.endswith(figure)]
        for figure in ("entropy", "last_change")
    )
    assert len(entropies) == len(changes) == layers
    assert all((change > 0) != is_uniform for change in changes)
    assert all(entropy == pytest.approx(1) if is_uniform else 0 < entropy < 1.00001 for entropy in entropies)
