"""A researcher's own model, data set and metrics on the command line."""

import sys

import pandas as pd
import pytest
from hydra.core.config_store import ConfigStore

from capsnets.evaluation import compare_models, read_predictions
from capsnets.models import registry
from datamodules import sets
from experiments.config.composing import compose_with, requeue_at_time_limit
from tests.experiments.runs.test_lightning import stop_at
from tests.helpers import capsnets_cli, read_csv, read_json, refusal

PLUGIN = """
import numpy as np
from torch import nn

from capsnets import register_model
from datamodules import register_set, source_from_arrays


@register_model("tiny", recipe={"image_size": 8})
def tiny(input, num_classes, width=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(input.size**2, width), nn.Linear(width, num_classes))


@register_set("shades", epochs=2)
def shades(options):
    labels = np.arange(120) % 2
    noise = np.random.default_rng(0).integers(200, size=(120, 8, 8))
    images = (noise + 40 * labels[:, None, None]).astype(np.uint8)
    return source_from_arrays(options, [], lambda: [(0, images, labels)], ["dark", "light"])
"""
MINE = "model=tiny", "data=shades", "data.batch_size=8"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """The override, and a function that makes this process forget what the file registered."""
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)  # Drawing would take most of the time.
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/my_networks.py").write_text(PLUGIN)

    def forget():
        groups = ConfigStore.instance().repo
        for table, name in (sys.modules, "my_networks"), (registry._MODELS, "tiny"), (sets._LOADERS, "shades"):
            table.pop(name, None)
        groups.get("model", {}).pop("tiny.yaml", None)
        groups["data"].pop("shades.yaml", None)

    yield f"plugins=['{tmp_path}/my code/my_networks.py']", forget
    forget()


def test_a_plugin_trains_resumes_and_predicts_and_is_imported_only_when_named(plugin, pictures, tmp_path):
    (override, forget), run = plugin, tmp_path / "run"
    metric = "+metrics.recall._target_=torchmetrics.Recall", "+metrics.recall.task=multiclass"
    assert "plugins=" in refusal(*MINE, f"out={run}")
    with pytest.raises(SystemExit, match="143"):
        capsnets_cli(override, *MINE, *metric, *stop_at(3), f"out={run}")
    forget()
    assert "my code/my_networks.py" in refusal(f"resume={run}")
    predict = "task=predict", f"ckpt={run}/checkpoints/best.ckpt", f"input={pictures}/left/patient-0.png"
    assert "tiny" not in registry.list_models()
    capsnets_cli(f"resume={run}", override)
    rows = read_csv(run / "metrics.csv")
    assert [float(row["val/recall"]) for row in rows] == pytest.approx([float(row["val/accuracy"]) for row in rows])
    forget()
    assert "Add plugins=" in refusal(*predict, f"out={tmp_path}/predict")
    capsnets_cli(*predict, override, f"out={tmp_path}/predict")
    assert read_csv(tmp_path / "predict/predictions.csv")[0]["prediction"] in ("dark", "light")

    (tmp_path / "broken.py").write_text("import torch\nundefined\n")
    assert "at its line 2 (NameError" in refusal(f"plugins={tmp_path}/broken.py")
    assert "no plugin file" in refusal("plugins=[absent.py]")


def test_a_sweep_of_a_plugin_pairs_each_model_with_the_one_named_first(plugin, tmp_path):
    capsnets_cli("-m", plugin[0], *MINE, "model.width=1,16", "seed=0,1", f"out={tmp_path}/sweep")
    jobs = sorted(tmp_path.glob("sweep/tiny*"), key=lambda job: read_json(job / "run.json")["job"])
    accuracies = [100 * read_json(job / "metrics.json")["test/accuracy"] for job in jobs]
    (cell,) = (row for row in read_csv(tmp_path / "sweep/tables.csv") if row["table"] == "paired")
    assert (cell["model"], cell["measure"]) == ("tiny (width=16)", "accuracy %, minus that of tiny (width=1)")
    assert float(cell["mean"]) == pytest.approx((sum(accuracies[2:]) - sum(accuracies[:2])) / 2)
    assert float(cell["mean"]) != 0
    tables = [
        read_predictions(jobs[place] / "predictions.csv").assign(model=place // 2, repeat=place % 2)
        for place in (2, 3, 0, 1)
    ]
    expected = compare_models(pd.concat(tables), ["accuracy"]).iloc[0]
    assert [float(cell[end]) for end in ("low", "high")] == pytest.approx([100 * expected.low, 100 * expected.high])
    assert "| 1,074 |" in (tmp_path / "sweep/tables.md").read_text()


def test_a_slurm_job_is_requeued_at_its_time_limit_unless_the_user_says_otherwise():
    requeue_at_time_limit()
    slurm = "hydra/launcher=submitit_slurm"
    assert compose_with([slurm]).hydra.launcher.max_num_timeout > 0
    assert compose_with([slurm, "hydra.launcher.max_num_timeout=0"]).hydra.launcher.max_num_timeout == 0
