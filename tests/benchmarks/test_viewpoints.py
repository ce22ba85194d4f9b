"""Networks are compared on new views where they are equally good on familiar ones."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from benchmarks import viewpoints

# Accuracy on familiar and on new views, by step. Step 1000 sorts before 200 as text.
STAGES = {
    "cnn": {100: (0.5, 0.3), 200: (0.7, 0.5), 1000: (0.8, 0.6)},
    "vmg": {100: (0.6, 0.5), 200: (0.81, 0.7), 1000: (0.95, 0.9)},
    "uniform": {100: (0.79, 0.4), 200: (0.94, 0.8), 1000: (0.99, 0.95)},
}


def predictions(checkpoint, column, views):
    accuracy = STAGES[checkpoint.parent.name][int(checkpoint.stem.partition("=")[2])][views == "new"]
    is_right = np.arange(100) < round(100 * accuracy)
    images = {"path": np.arange(100).astype(str), "label": "a", "group": np.arange(100) % 25}
    return pd.DataFrame(images | {"p_a": 0.1 + 0.8 * is_right, "p_b": 0.9 - 0.8 * is_right, "is_right": is_right})


def run(folder, model, **departures):
    folder.mkdir()
    for step in STAGES[folder.name]:
        (folder / f"stage-step={step}.ckpt").touch()
    facts = {"data": "smallnorb_azimuth", "config": {"seed": 0}, "departures": departures}
    return SimpleNamespace(folder=folder, label=folder.name, model=model, **facts)


def test_the_better_network_is_stopped_where_it_matches_its_control(tmp_path, monkeypatch):
    monkeypatch.setattr(viewpoints, "_predictions", predictions)
    runs = [run(tmp_path / "cnn", "cnn"), run(tmp_path / "vmg", "vmg")]
    runs.append(run(tmp_path / "uniform", "vmg", **{"model.uniform_coupling": "true"}))
    rows = pd.DataFrame(viewpoints.comparisons(runs))
    steps = rows[["model", "model_step", "control", "control_step"]].to_numpy().tolist()
    assert steps == [["vmg", "200", "cnn", "1000"], ["vmg", "1000", "uniform", "200"]]
    assert rows["difference"].tolist() == pytest.approx([0.1, 0.1])
