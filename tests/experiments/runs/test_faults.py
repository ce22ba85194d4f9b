"""Real processes, killed, signalled and starved of disk."""

import resource
import signal
import time

import pytest
import torch

import capsnets
from capsnets.formats.checkpoint import read_checkpoint
from capsnets.training.module import ClassifierModule
from tests.helpers import QUICK, capsnets_cli, finish_process, read_csv, read_json, refusal, start_process

RUN = *QUICK, "data.batch_size=8", "trainer.max_epochs=12", "trainer.checkpoint_seconds=0"


def last_step(folder):
    last = folder / "checkpoints/last.ckpt"
    return read_checkpoint(last)["global_step"] if last.exists() else 0


def wait_for_step(process, folder, step):
    """Reading the checkpoint over and over also shows that it is whole at every moment."""
    while last_step(folder) < step:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def assert_same_weights(first, second):
    for name in "last.ckpt", "best.ckpt":
        weights = [read_checkpoint(folder / "checkpoints" / name)["state_dict"] for folder in (first, second)]
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_run_broken_in_every_way_ends_like_an_unbroken_one(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    capsnets_cli(*RUN, f"out={whole}")

    command = [*RUN, "trainer.threads=1", f"out={broken}"]
    for number, status in (signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130):
        process = start_process(*command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        wait_for_step(process, broken, last_step(broken) + 7)
        process.send_signal(number)
        code, output = finish_process(process)
        assert code == status, output
        assert number == signal.SIGKILL or f"Stopped at step {last_step(broken)}. Go on with resume=" in output
        command = [f"resume={broken}"]

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    step = last_step(broken)
    code, output = finish_process(start_process(*command, "logger=csv", preexec_fn=small_disk))
    assert (code, last_step(broken)) == (1, step)
    assert "ckpt: File too large. Free some space" in output

    capsnets_cli(*command)
    assert_same_weights(whole, broken)
    assert read_csv(whole / "metrics.csv") == read_csv(broken / "metrics.csv")
    assert read_json(whole / "metrics.json")["test/nll"] == read_json(broken / "metrics.json")["test/nll"]
    attempts = [path.name.rpartition("-")[2] for path in (broken / "wandb").glob("offline-run-*")]
    assert attempts == [read_json(broken / "run.json")["id"]] * 3


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_best(tmp_path, monkeypatch):
    healthy = ClassifierModule.loss

    def poisoned(module, *arguments):
        loss, logits = healthy(module, *arguments)
        return loss * (torch.nan if module.global_step == 14 else 1), logits

    monkeypatch.setattr(ClassifierModule, "loss", poisoned)
    assert "loss is not finite at step 15" in refusal(*RUN, f"out={tmp_path}")
    assert capsnets.load(tmp_path / "checkpoints/best.ckpt")(torch.rand(1, 1, 32, 32)).isfinite().all()
    assert (last_step(tmp_path), read_json(tmp_path / "run.json")["status"]) == (14, "failed")


def test_resuming_refuses_changed_images(tmp_path, monkeypatch):
    from tests.helpers import write_classes

    root = write_classes(tmp_path / "set", {"a": 8, "b": 8})
    with monkeypatch.context() as patch:
        patch.setattr("capsnets.training.calibrating.fit_calibration", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit, match="143"):
            capsnets_cli("model=cnn", "data=folder", f"data.root={root}", "trainer.max_steps=2", f"out={tmp_path}/run")
    (root / "a/patient-0.png").rename(tmp_path / "aside.png")
    assert "images have changed" in refusal(f"resume={tmp_path}/run")
    (tmp_path / "aside.png").rename(root / "a/patient-0.png")
    capsnets_cli(f"resume={tmp_path}/run")
    assert read_json(tmp_path / "run/run.json")["status"] == "finished"
