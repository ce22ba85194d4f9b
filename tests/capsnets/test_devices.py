"""Training, prediction and explanation on a simulated second device, against the same on the CPU.

The one test runs every `check_` function in a process of its own. To run some by hand:
pytest tests/capsnets/test_devices.py -o python_functions=check_ -k NAME
"""

import copy
import shutil
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback

import capsnets
from capsnets import explain
from tests import simulated_device
from tests.helpers import IMAGE_MODELS, ROOT, capsnets_cli, read_json, small_options, write_classes

CAPSULES = "model=vmg_plus", "model.widths=[4,4,4,4,4,16,2]"
METHODS = "relevance_path", "edges", "intensity", "integrated_gradients", "integrated_gradients_blur"
METHODS += "grad_cam", "occlusion"


def test_the_work_runs_on_a_second_device(tmp_path):
    options = "-q", "--tb=short", "-o", "python_functions=check_", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/in"
    result = subprocess.run([sys.executable, "-m", "pytest", __file__, *options], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


@pytest.fixture(scope="module")
def device():
    with mock.patch("matplotlib.figure.Figure.draw"):  # drawing would take most of the time
        yield simulated_device.install()


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("scans"), {"left": 16, "right": 16})


def on_device(*overrides):
    """A command, which must run its network on the device."""
    simulated_device.operations.clear()
    capsnets_cli(*overrides)
    assert simulated_device.operations["convolution"]


def training(scans):
    data = "data=folder", f"data.root={scans}", "data.image_size=16", "data.batch_size=4", "data.val_fraction=0.3"
    return *data, "trainer.max_steps=4", "uncertainty.samples=2"


@pytest.fixture(scope="module")
def run(device, scans, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    on_device(*training(scans), *CAPSULES, f"out={out}")
    assert simulated_device.operations["convolution_backward"]
    return out


def batch(count):
    return torch.rand(count, 1, 32, 32), torch.arange(count) % 2


def check_the_device_refuses_what_cuda_refuses(device):
    here, there = torch.ones(3), torch.ones(3, device=device)
    places = torch.tensor([0, 2], device=device)
    for mistake in lambda: here + there, lambda: here[places], lambda: torch.cat([here, there]):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device=device, generator=torch.Generator())
    for conversion in there.numpy, lambda: np.asarray(there):
        with pytest.raises(TypeError, match="to numpy"):
            conversion()
    assert (there[places.cpu()] * torch.tensor(2)).tolist() == [2, 2]
    assert torch.rand(3, device=device, generator=torch.Generator(device)).device == device


@pytest.mark.parametrize("name", IMAGE_MODELS)
def check_fit_leaves_each_model_on_the_device_with_the_cpus_answers(name, device, tmp_path):
    model = capsnets.create_model(name, num_classes=2, image_size=32, **small_options(name))
    predictor = capsnets.fit(model, batch(12), max_steps=1, samples=2)
    assert {parameter.device for parameter in predictor.models[0].parameters()} == {device}
    predictor.save(tmp_path / "model.ckpt")
    on_cpu = capsnets.Predictor.load(tmp_path / "model.ckpt", backend="reference")
    on_cpu.models[0].cpu()
    images = batch(2)[0]
    torch.testing.assert_close(predictor(images).probabilities, on_cpu(images).probabilities, atol=1e-3, rtol=0)


class StopOnce(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            signal.raise_signal(signal.SIGTERM)


def check_a_stopped_run_ends_like_an_unbroken_one(run, scans, tmp_path):
    stop = f"+callbacks.stop._target_={__name__}.StopOnce"
    with pytest.raises(SystemExit, match="143"):
        capsnets_cli(*training(scans), *CAPSULES, stop, f"out={tmp_path}")
    assert torch.load(tmp_path / "checkpoints/last.ckpt")["global_step"] == 2
    on_device(f"resume={tmp_path}")
    weights = [torch.load(folder / "checkpoints/last.ckpt")["state_dict"] for folder in (run, tmp_path)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def check_predict_gives_the_cpus_table(run, scans, tmp_path):
    command = "task=predict", f"ckpt={run}/checkpoints/best.ckpt", f"input={scans}/left"
    on_device(*command, f"out={tmp_path}/device")
    capsnets_cli(*command, "trainer=cpu", "backend=reference", f"out={tmp_path}/cpu")
    tables = [pd.read_csv(tmp_path / name / "predictions.csv")[["path", "p_left"]] for name in ("device", "cpu")]
    pd.testing.assert_frame_equal(*tables, atol=1e-3)


def check_eval_explain_and_calibrate_run_from_the_command_line(run, scans, tmp_path):
    best = f"ckpt={run}/checkpoints/best.ckpt"
    on_device("task=eval", best, "ood=[noise]", "eval.ood_images=4", "eval.robustness_images=2", f"out={tmp_path}/eval")
    assert read_json(tmp_path / "eval/metrics.json")["test/nll"] == read_json(run / "metrics.json")["test/nll"]

    (marked := tmp_path / "marked").mkdir()
    shutil.copy(scans / "left/patient-0.png", marked / "a.png")
    shutil.copy(scans / "left/patient-1.png", marked / "a_mask.png")
    light = "explain.images=1", "explain.examples=1", "explain.steps=1", "explain.methods=[relevance_path,random]"
    on_device("task=explain", best, f"input={marked}", *light, f"out={tmp_path}/explain")
    assert 0 < read_json(tmp_path / "explain/metrics.json")["explain/mask_share"] < 1

    on_device("task=calibrate", best, f"input={scans}", "uncertainty.coverage=0.8", f"out={tmp_path}/calibrate")
    assert capsnets.Predictor.load(tmp_path / "calibrate/checkpoints/best.ckpt").calibration.options.coverage == 0.8


def check_a_study_answers_for_every_image(device, scans, tmp_path):
    models = "study.models=[cnn]", "model.widths=[2,2,2,2]"
    on_device("task=study", *training(scans), *models, "study.folds=2", f"out={tmp_path}")
    assert pd.read_csv(tmp_path / "predictions.csv")["path"].nunique() == 32
    assert capsnets.Predictor.load(tmp_path / "checkpoints/best.ckpt").is_calibrated


@pytest.mark.parametrize("images_go_too", [False, True], ids=["cpu images", "device images"])
def check_explanations_come_back_on_the_images_device(images_go_too, device):
    on_cpu = capsnets.create_model("vmg_plus", image_size=16, backend="reference", **small_options("vmg_plus"))
    on_cpu(torch.rand(8, 1, 16, 16))  # gives batch normalisation its statistics
    model = copy.deepcopy(on_cpu.eval()).to(device)
    images, classes = torch.rand(1, 1, 16, 16), torch.tensor([0])
    given = images.to(device) if images_go_too else images

    def assert_same(actual, expected):
        assert actual.device == given.device
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-3 * float(expected.abs().max()), rtol=0)

    for method in METHODS:
        assert_same(explain.attribute(model, given, classes, method), explain.attribute(on_cpu, images, 0, method))
    for rule in "weights", "contribution", "agreement", "coupling":
        path, expected = (
            explain.relevance_path(model, given, rule=rule),
            explain.relevance_path(on_cpu, images, rule=rule),
        )
        assert_same(path.heatmap, expected.heatmap)
        assert_same(path.levels["primary"].relevance, expected.levels["primary"].relevance)
    assert_same(explain.diagnose(model, given).presence, explain.diagnose(on_cpu, images).presence)
    for curve in explain.deletion_curve, explain.insertion_curve:
        inputs = expected.heatmap, classes, 2, "blur"
        assert_same(curve(model, given, *inputs), curve(on_cpu, images, *inputs))


def check_calibrate_takes_batches_that_are_on_the_device(device):
    predictor = capsnets.Predictor(capsnets.create_model("cnn", num_classes=2, image_size=32).to(device), samples=2)
    batches = [batch(8) for _ in range(3)]
    predictor.calibrate(*([part] for part in batches))
    expected = predictor(batches[0][0]).probabilities
    predictor.calibrate(*([(images.to(device), labels.to(device))] for images, labels in batches))
    torch.testing.assert_close(predictor(batches[0][0].to(device)).probabilities.cpu(), expected)


def check_fit_and_evaluate_take_arrays_that_are_on_the_device(device):
    predictor = capsnets.fit("cnn", tuple(part.to(device) for part in batch(12)), max_steps=1, samples=2)
    here = batch(12)
    there = tuple(part.to(device) for part in here)
    scores = [capsnets.evaluate(predictor, data).metrics["test/nll"] for data in (there, here)]
    assert scores[0] == scores[1]
