"""The pipeline from Python: `fit`, `evaluate`, and the module under a user's own Trainer."""

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

import capsnets
import experiments
from capsnets import ClassifierModule, Predictor
from capsnets.devices import choose_device
from capsnets.formats.checkpoint import read_checkpoint
from capsnets.layers import ClassCapsules, PrimaryCapsules
from capsnets.routing import VMGRouting
from datamodules import Augmentation, DataOptions, ImageDataModule, read_image
from datamodules.columns import FITTED
from tests.capsnets.models.test_models import small
from tests.helpers import QUICK, capsnets_cli, patch_picture, read_csv, read_json

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def arrays(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    return np.stack([patch_picture(rng, label) for label in labels]), np.array(["a", "b", "c"])[labels]


def digits():
    augment = Augmentation(shift=1, rotate=8, scale=0.08)
    return ImageDataModule(DataOptions(train_size=96, test_fraction=0.05, val_fraction=0.05, augment=augment), seed=3)


def test_three_doors_give_the_same_weights_and_two_the_same_scores(tmp_path):
    capsnets_cli(*QUICK, "seed=3", "trainer.max_steps=3", f"out={tmp_path}/run")
    by_command = capsnets.load(tmp_path / "run/checkpoints/best.ckpt").state_dict()

    def network():
        torch.manual_seed(3)
        return capsnets.create_model("vmg", widths=[8, 2, 4, 4])

    predictor = capsnets.fit(network(), digits(), max_steps=3, samples=4)
    module = ClassifierModule(network())
    Trainer(max_steps=3, enable_checkpointing=False, **QUIET).fit(module, datamodule=digits())
    for model in predictor.models[0], module.model:
        torch.testing.assert_close(model.state_dict(), by_command, atol=0, rtol=0)
    assert not torch.equal(by_command["head.matrices.mean"], network().head.matrices.mean)

    result = capsnets.evaluate(predictor, digits())
    stored = read_json(tmp_path / "run/metrics.json")
    measured = {key: value for key, value in result.metrics.items() if value == value}
    assert measured == pytest.approx({key: stored[key] for key in measured})
    rows = read_csv(tmp_path / "run/predictions.csv")
    assert list(result.predictions.columns) == list(rows[0])
    assert result.predictions["prediction"].tolist() == [row["prediction"] for row in rows]


@pytest.fixture(scope="module")
def fitted():
    return capsnets.fit("cnn", arrays(120), groups=np.arange(120) // 2, max_epochs=6, batch_size=16, samples=3)


def test_fit_and_evaluate_on_arrays(fitted):
    images, labels = arrays(30, seed=1)
    with pytest.raises(ValueError, match="may number their patients alike"):
        capsnets.evaluate(fitted, (images, labels), groups=np.arange(30) // 3)
    result = capsnets.evaluate(fitted, (images, labels), groups=np.arange(30) // 3, same_patients=False)
    assert result.metrics["test/accuracy"] == (result.predictions["prediction"] == labels).mean() > 0.9
    assert (result.metrics["test/images"], result.metrics["test/groups"]) == (30, 10)
    assert len(fitted.calibration.known.labels) == 24


def test_a_saved_predictor_gives_one_answer_through_every_door(fitted, pictures, tmp_path):
    fitted.save(path := tmp_path / "model.ckpt")
    file = pictures / "left/patient-0.png"
    image = read_image(file)[None] / 255
    expected = fitted(image).probabilities
    assert torch.equal(Predictor.load(path)(image).probabilities, expected)
    (row,) = experiments.predict(path, file)
    assert [row[f"p_{name}"] for name in "abc"] == pytest.approx(expected[0].tolist(), abs=1e-6)
    experiments.explain(path, file, out=tmp_path / "why")
    assert np.load(tmp_path / "why/explanations.npz")["probabilities"] == pytest.approx(expected.numpy(), abs=1e-6)

    module = ClassifierModule.load_from_checkpoint(path)
    for loader in DataLoader(image), DataLoader(TensorDataset(image, torch.zeros(1))):
        (logits,) = Trainer(**QUIET).predict(module, loader)
        torch.testing.assert_close(logits.softmax(1), expected)


def test_a_dataset_keeps_each_group_on_one_side():
    groups = np.arange(200) // 4
    images = TensorDataset(torch.rand(200, 1, 8, 8), torch.arange(200) // 4 % 2)
    manifest = capsnets.fit("cnn", images, groups=groups, max_steps=1, samples=1).training_data
    sides = [set(groups[manifest.leads_in(part)]) for part in FITTED]
    assert [len(side) for side in sides] == pytest.approx([40, 5, 5], abs=1)  # two classes share each part
    assert len(set().union(*sides)) == 50


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ((np.zeros((4, 8, 8)), [0, 1]), "4 images and 2 labels"),
        ((np.full((20, 8, 8), 300.0), [0, 1] * 10), "floats from 0 to 1"),
        ("folder", "no file or folder"),
        (3, "must be a folder, a table"),
        (np.zeros((9, 8, 8)), "have no labels"),
    ],
)
def test_fit_names_what_is_wrong_with_the_data(data, said):
    with pytest.raises(ValueError, match=said):
        capsnets.fit("cnn", data, max_steps=1)


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_users_own_optimiser_keeps_its_rates(scheduled):
    class Own(ClassifierModule):
        def configure_optimizers(self):
            groups = [{"params": self.model.stem.parameters(), "lr": 0.5}, {"params": self.model.head.parameters()}]
            optimizer = torch.optim.SGD(groups, lr=0.125)
            halving = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
            return {"optimizer": optimizer} | ({"lr_scheduler": halving} if scheduled else {})

    trainer = Trainer(max_steps=2, enable_checkpointing=False, **QUIET)
    trainer.fit(Own(small("cnn")), DataLoader(TensorDataset(torch.rand(8, 1, 32, 32), torch.arange(8)), 4))
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == (
        [0.125, 1 / 32] if scheduled else [0.5, 0.125]
    )


def test_mixed_precision_with_clipping_clips(tmp_path):
    moved = []
    for limit in 1e-12, 1e6:
        model = small("cnn")
        before = model.head[-1].weight.clone()
        recipe = capsnets.Recipe(weight_decay=0)
        capsnets.fit(
            model, digits(), recipe=recipe, max_steps=2, precision="bf16-mixed", gradient_clip_val=limit, samples=1
        )
        moved.append((model.head[-1].weight - before).abs().max())
    assert moved[0] < moved[1] / 100  # Adam's epsilon swallows a gradient that small
    capsnets_cli(
        *QUICK, "trainer.precision=bf16-mixed", "trainer.gradient_clip_val=1", "trainer.max_steps=2", f"out={tmp_path}"
    )
    assert read_checkpoint(tmp_path / "checkpoints/last.ckpt")["global_step"] == 2


def test_a_routing_that_overrides_fit_is_not_bypassed_by_the_kernel():
    class Counted(VMGRouting):
        calls = 0

        def fit(self, *arguments):
            Counted.calls += 1
            return super().fit(*arguments)

    capsules = PrimaryCapsules(4, 2)(torch.rand(2, 4, 3, 3))
    ClassCapsules(2, 3, Counted)(capsules)
    assert Counted.calls == 1
    with pytest.raises(ValueError, match="their own `fit`"):
        ClassCapsules(2, 3, Counted, backend="numba")(capsules)


def test_a_gpu_too_old_for_the_wheel_gives_way_to_the_cpu(monkeypatch, caplog):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert choose_device("auto") == torch.device("cpu")
    assert "may be too old" in caplog.text
    with pytest.raises(ValueError, match="trainer=cpu"):
        choose_device("gpu")
