"""Online W&B, against a stand-in server that each test starts on loopback."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from lightning import Callback

from experiments.runs.wandb_run import _without_paths, import_wandb
from tests.experiments.runs.test_lightning import stop_at
from tests.experiments.runs.test_sweeps import variant
from tests.helpers import CNN, capsnets_cli, read_json
from tests.wandb_server import WandbServer

ONLINE = *CNN[:-1], "logger=wandb", "trainer.max_epochs=2", "trainer.sparse_validation=false"
SERVERS = []


@pytest.fixture
def server(monkeypatch):
    SERVERS[:] = [server := WandbServer()]
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(socket, "gethostname", lambda: "ward-7-workstation")
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)  # Drawing would take most of the time.
    import_wandb().teardown()
    yield server
    import_wandb().teardown()
    server.shutdown()
    server.server_close()


def logged(server, run, key):
    return [row[key] for _, row in sorted(server.history[run].items()) if key in row]


def test_a_sweep_resumes_its_runs_and_sends_its_tables_but_no_host_or_path(server, tmp_path):
    sweep = tmp_path / "Jane_Doe" / "sweep"
    command = "-m", *ONLINE, *stop_at(4), f"out={sweep}", f"data.cache_dir={tmp_path}/Jane_Doe/cache"
    with pytest.raises(SystemExit, match="143"):
        capsnets_cli(*command)
    (run,) = server.runs
    assert server.exit_codes == {run: 1}
    capsnets_cli(*command)
    (tables,) = server.runs.keys() - {run}
    assert server.exit_codes == {run: 0, tables: 0}
    assert len(logged(server, run, "val/nll")) == 2
    assert logged(server, run, "_step") == list(range(len(server.history[run])))
    (table,) = logged(server, tables, "tables/accuracy")
    header, (row,) = (json.loads(server.files[f"/{tables}/{table['path']}"])[key] for key in ("columns", "data"))
    (metrics,) = map(read_json, sweep.glob("*/metrics.json"))
    assert (header[-1], row[-1]) == ("Parameters", f"{metrics['params']:,}")
    assert row[1].startswith(f"{100 * metrics['test/accuracy']:.2f}")
    for private in "Jane_Doe", "ward-7", tmp_path.name, str(Path.cwd()), sys.prefix:
        assert private.encode() not in server.received


def test_no_kind_of_path_is_left_in_an_uploaded_configuration():
    kept = {"model": {"weights": "published"}, "ood": ["noise"], "callbacks": {"stop": {"monitor": "val/nll"}}}
    assert _without_paths(kept) == kept
    private = dict.fromkeys(("out", "init", "resume"), "Doe") | {"ckpt": ["Doe.ckpt"], "ood": ["scans\\Doe"]}
    private |= {"model": {"weights": "Doe.pt", "atlas": "/a/Doe"}, "callbacks": {"save": {"dirpath": "Doe"}}}
    assert "Doe" not in str(_without_paths(private | {"eval": {"compare": "Doe.ckpt"}}))


def test_a_path_in_the_name_of_a_row_stays_in_the_folder(server, trained, tmp_path):
    for name in "Doe", "Roe":
        variant(trained, tmp_path / name, **{"model.atlas": f"/scans/Jane_{name}.pt"})
    capsnets_cli("task=report", f"input={tmp_path}", "logger=wandb", f"out={tmp_path}/report")
    assert b"atlas=path 2" in server.received
    assert b"Jane_" not in server.received
    assert "/scans/Jane_Roe.pt" in (tmp_path / "report/report.html").read_text()


class Outage(Callback):
    def on_train_end(self, *_):
        SERVERS[0].is_down = True


def test_an_outage_costs_neither_the_job_nor_its_tables(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    monkeypatch.setattr("wandb.Api._HTTP_TIMEOUT", 1)
    capsnets_cli(*ONLINE, f"+callbacks.outage._target_={__name__}.Outage", f"out={tmp_path}")
    record = read_json(tmp_path / "run.json")
    assert record["status"] == "finished"
    assert "test/accuracy" in read_json(tmp_path / "metrics.json")
    assert not server.exit_codes

    command = capsys.readouterr().err.partition("To upload the rest: ")[2].splitlines()[0]
    server.is_down = False
    monkeypatch.delenv("WANDB_FINISH_TIMEOUT")
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True, capture_output=True, timeout=120)
    assert server.exit_codes == {record["id"]: 0}
    assert len(logged(server, record["id"], "val/nll")) == 2
    assert any(name.endswith(".table.json") for name in server.files)
    assert b"test/accuracy" in server.received


def test_a_second_dashboard_replaces_the_first(server, tmp_path):
    for _ in range(2):
        capsnets_cli("task=dashboard", "logger=wandb", f"out={tmp_path}")
    (view,) = server.views.values()
    assert (view["entityName"], view["projectName"]) == ("team", "capsnets")
    assert "tables/paired" in view["spec"]
    assert server.received.count(b"mutation UpsertView2") == 2
