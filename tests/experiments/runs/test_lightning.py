"""Lightning's loggers, callbacks, arguments and launchers, through the command line."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from lightning import Callback

from capsnets.formats.checkpoint import read_checkpoint
from experiments.config.schema import LoggerSettings
from experiments.runs import wandb_run
from tests.experiments.runs.test_faults import assert_same_weights, last_step
from tests.helpers import CNN, ROOT, capsnets_cli, finish_process, read_csv, read_json, refusal, start_process


class StopOnce(Callback):
    """Sends its process a signal at a step, unless a resumed run is past it."""

    def __init__(self, step, number=int(signal.SIGTERM)):
        self.step = step
        self.number = number

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.step:
            signal.raise_signal(self.number)


def stop_at(step, *more):
    return (
        "+callbacks.stop._target_=tests.experiments.runs.test_lightning.StopOnce",
        f"+callbacks.stop.step={step}",
        *more,
    )


def test_lightnings_own_loggers_get_the_curves(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rates = "+callbacks.rates._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    command = *CNN, "recipe.schedule=cosine"
    capsnets_cli(*command, "logger=tensorboard", rates, "+trainer.log_every_n_steps=1", f"out={tmp_path}/board")
    events = EventAccumulator(str(tmp_path / "board/tensorboard")).Reload()
    (row,) = read_csv(tmp_path / "board/metrics.csv")
    assert events.Scalars("val/nll")[0].value == pytest.approx(float(row["val/nll"]))
    assert events.Scalars("final/test/nll")[0].value == pytest.approx(
        read_json(tmp_path / "board/metrics.json")["test/nll"]
    )
    assert events.Scalars("lr-MuonAdamW/pg1")[1].value == pytest.approx(0.01, rel=0.02)
    assert "figures/confusion" in events.Tags()["images"]

    capsnets_cli(*command, f"out={tmp_path}/csv")
    assert read_csv(tmp_path / "csv/logs/version_0/metrics.csv")[0]["val/nll"] == row["val/nll"]


def test_early_stopping_keeps_its_count_across_a_resume(tmp_path):
    # No gain is as large as min_delta, so it stops after its patience.
    options = *CNN[:-1], "callbacks=early_stopping", "callbacks.early_stopping.patience=3"
    options += "+callbacks.early_stopping.min_delta=100", "trainer.max_epochs=20"
    capsnets_cli(*options, f"out={tmp_path}/whole")
    assert [row["step"] for row in read_csv(tmp_path / "whole/metrics.csv")] == ["3", "6", "9", "12"]
    with pytest.raises(SystemExit, match="143"):
        capsnets_cli(*options, *stop_at(7), f"out={tmp_path}/broken")
    capsnets_cli(f"resume={tmp_path}/broken")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def test_accumulation_and_other_trainer_arguments_resume_exactly(tmp_path):
    options = *CNN[:-1], "data.batch_size=8", "trainer.max_epochs=2", "trainer.accumulate_grad_batches=4"
    options += ("+trainer.limit_train_batches=10",)
    capsnets_cli(*options, f"out={tmp_path}/whole")
    assert (last_step(tmp_path / "whole"), read_json(tmp_path / "whole/metrics.json")["images_seen"]) == (6, 160)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR2)):
        capsnets_cli(*options, *stop_at(13, f"+callbacks.stop.number={int(signal.SIGUSR2)}"), f"out={tmp_path}/broken")
    assert last_step(tmp_path / "broken") == 4
    capsnets_cli(f"resume={tmp_path}/broken")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("+trainer.limit_train_batch=2", "Did you mean trainer.limit_train_batches"),
        ("trainer.val_check_interval=2", "write +trainer.val_check_interval"),
        ("+callbacks.mine._target_=builtins.print", "must be a Lightning callback"),
        ("+callbacks.mine._target_=no.such.Thing", "cannot be imported"),
        ("trainer.num_nodes=2", "torchrun or srun"),
    ],
)
def test_a_wrong_trainer_setting_is_refused_before_the_run(tmp_path, override, said):
    assert said in refusal(*CNN, override, f"out={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_a_small_training_set_is_not_validated_after_every_epoch(tmp_path):
    sizes = "data.train_size=32", "data.batch_size=16", "trainer.max_epochs=7"
    capsnets_cli(*CNN[:-1], *sizes, f"out={tmp_path}")
    assert [row["step"] for row in read_csv(tmp_path / "metrics.csv")] == ["4", "8", "12", "14"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_nodes_under_torchrun_or_srun_train_alike(tmp_path):
    command = *CNN, "data.batch_size=8", "logger=csv", "trainer.threads=1", "trainer.num_nodes=2"
    port = free_port()
    nodes = []
    for node in 0, 1:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        arguments = [*launcher, ROOT / "run.py", *command, f"out={tmp_path}/torchrun{node}"]
        nodes.append(subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    assert [finish_process(node)[0] for node in nodes] == [0, 0]

    slurm = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_LOCALID": "0", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "1"}
    slurm |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [slurm | {"SLURM_PROCID": str(node), "SLURM_NODEID": str(node)} for node in (0, 1)]
    nodes = [start_process(*command, f"out={tmp_path}/srun{n}", env=os.environ | own) for n, own in enumerate(ranks)]
    results = [finish_process(node) for node in nodes]
    assert [code for code, _ in results] == [0, 0], results
    assert "destroy_process_group" not in str(results)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["srun0", "torchrun0"]
    assert read_json(tmp_path / "torchrun0/metrics.json")["images_seen"] == 3 * 2 * 8
    assert_same_weights(tmp_path / "torchrun0", tmp_path / "srun0")
    capsnets_cli(*command[:-1], f"out={tmp_path}/alone")
    weights = [read_checkpoint(tmp_path / name / "checkpoints/last.ckpt")["state_dict"] for name in ("alone", "srun0")]
    assert not torch.equal(*(own["model.hidden.1.0.weight"] for own in weights))


@pytest.fixture
def own_server(tmp_path, monkeypatch):
    """A login to a self-hosted W&B, which is a socket here that no test should reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        host = f"127.0.0.1:{server.getsockname()[1]}"
        (tmp_path / "config").mkdir()
        (tmp_path / "config/settings").write_text(f"[default]\nbase_url = http://{host}\n")
        (tmp_path / "netrc").write_text(f"machine {host}\n  login user\n  password local-{'a' * 40}\n")
        yield server
    wandb_run.import_wandb().teardown()


def test_a_self_hosted_login_counts(own_server):
    assert wandb_run.wanted_mode(LoggerSettings()) == "online"
    assert wandb_run.is_logged_in()


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_own_mode_holds_for_a_user_who_is_logged_in(own_server, tmp_path, mode):
    subprocess.run([sys.executable, "-m", "wandb", mode], check=True, capture_output=True)
    capsnets_cli(*CNN, "logger=wandb", "out=run")
    assert [path.name[:7] for path in tmp_path.glob("run/wandb/*run-*")] == ["offline"] * (mode == "offline")
    assert "wandb online" in refusal("task=dashboard", "logger=wandb")
    with pytest.raises(BlockingIOError):
        own_server.accept()
