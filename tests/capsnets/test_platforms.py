"""Slurm jobs, notebooks, Windows, and what a GPU is given."""

import importlib
import os
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torchmetrics import Metric

import capsnets
from capsnets.training.features import FeatureCache
from capsnets.training.module import ClassifierModule
from capsnets.training.strategy import has_idle_parameters
from datamodules import DataOptions, ImageDataModule
from datamodules.load import memory
from tests.helpers import TINY_BACKBONE

IMAGES = np.random.default_rng(0).integers(256, size=(40, 16, 16), dtype=np.uint8), np.arange(40) % 2


@pytest.fixture
def data():
    return ImageDataModule(DataOptions(image_size=32), data=IMAGES)


def test_fit_works_in_a_slurm_job_and_on_two_devices_of_a_notebook(monkeypatch):
    class Count(Metric):  # No other process can import this, as with a class of a notebook.
        def __init__(self):
            super().__init__()
            self.add_state("count", torch.zeros(()), dist_reduce_fx="sum")

        def update(self, probabilities, labels):
            self.count += len(labels)

        def compute(self):
            return self.count

    for name, value in {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "batch", "SLURM_JOB_ID": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    seen, weights = [], []
    note = LambdaCallback(
        on_validation_end=lambda trainer, _: seen.append((trainer.world_size, trainer.callback_metrics["val/count"]))
    )
    for devices in 1, 2:
        settings = {"devices": devices, "accelerator": "cpu", "batch_size": 4, "max_steps": 2, "samples": 2}
        predictor = capsnets.fit("cnn", IMAGES, metrics={"count": Count()}, callbacks=[note], **settings)
        assert predictor.is_calibrated
        assert predictor.origin["global_step"] == 2
        weights.append(next(predictor.models[0].parameters()))
    images = len(predictor.training_data.leads_in("val"))
    assert seen == [(1, images), (2, images)]
    assert not torch.equal(*weights)
    assert not torch.distributed.is_initialized()


def test_the_probe_for_idle_parameters_needs_no_gpu_kernel(data):
    model = capsnets.create_model("vmg", num_classes=2, widths=(4, 2, 2, 2), decoder=True, backend="triton")
    idle_decoder = capsnets.Recipe.for_model("vmg", reconstruction=0.0)
    assert has_idle_parameters(ClassifierModule(model, idle_decoder), data.subset("train"))
    assert not has_idle_parameters(ClassifierModule(model), data.subset("train"))
    assert model.head.backend == "triton"


@pytest.mark.parametrize("name", ["training.signals", "kernels.cpu.threads", "kernels.cpu.memory"])
def test_a_module_loads_without_what_windows_lacks(name, monkeypatch):
    importlib.import_module(f"capsnets.{name}")  # Its libraries look at the platform, and not at these names.
    monkeypatch.delattr(signal, "SIGUSR2", raising=False)
    monkeypatch.delattr(os, "register_at_fork", raising=False)
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.SIG_DFL)  # A shell's background job ignores SIGINT.
    spec = importlib.util.find_spec(f"capsnets.{name}")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert name != "training.signals" or module.HeldSignals().handlers.keys() == {signal.SIGINT, signal.SIGTERM}


def test_predictions_turn_tf32_off_and_take_batches_that_suit_the_device(data, monkeypatch):
    model, seen = capsnets.create_model("cnn", num_classes=2), []
    convolutions = torch.backends.cudnn.conv
    model.stem.register_forward_pre_hook(lambda _, inputs: seen.append((len(inputs[0]), convolutions.fp32_precision)))
    predictor, many = capsnets.Predictor(model, samples=1), data.subset("train").select(np.arange(200) % 8)
    predictor.draw_all(many)
    monkeypatch.setattr("datamodules.load.subset.device_memory", lambda _: memory.Memory(0, 16 * 2**30))
    predictor.draw_all(many)
    assert seen == [(size, "ieee") for size in (64, 64, 64, 8, 200)]
    assert convolutions.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("free", [2**10, 2**30])
def test_cached_features_stay_on_the_device_if_they_fit(data, free, monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda _: memory.Memory(free, free))
    model = capsnets.create_model("pretrained", num_classes=2, image_size=32, frozen="all", **TINY_BACKBONE)
    cache, train = FeatureCache(model.stem, data.options), data.subset("train")
    cache.fill(model, train)
    first = cache.of_filled(model, train.take(np.arange(4)), np.zeros(4, int))
    with mock.patch.object(cache, "_found", wraps=cache._found) as from_host:
        assert torch.equal(cache.of_filled(model, train.take(np.array([3, 1])), np.zeros(2, int)), first[[3, 1]])
    assert from_host.called == (free == 2**10)
