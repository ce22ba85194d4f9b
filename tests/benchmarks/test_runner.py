"""Running, recording and comparing benchmarks."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from benchmarks import inputs, logistic, runs, scoring
from benchmarks.__main__ import main
from benchmarks.catalogue import BENCHMARKS, LOGISTIC, MAIN, Benchmark
from benchmarks.records import read_differences, read_runs, stale
from capsnets.predictions import Predictions
from tests.helpers import capsnets_cli, read_json, write_classes

TINY = (
    "model.backbone=test_resnet model.weights=random model.frozen=all model.parts=0 recipe.views=0 data.image_size=32"
)
TINY += " trainer.max_steps=2 uncertainty.samples=2"


@pytest.fixture
def started(monkeypatch):
    """The commands that the runner starts. They run in this process, since starting Python takes seconds."""
    commands = []

    def start(command, **_):
        commands.append(command)
        if command[1] == "run.py":
            capsnets_cli(*command[2:])
        else:
            monkeypatch.setattr(sys, "argv", command[2:])
            logistic.main()
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(runs, "_commit", lambda: "0123456")
    monkeypatch.setattr(runs, "run_process", start)
    monkeypatch.setitem(BENCHMARKS, "tiny", Benchmark(f"data=folder data.root={{data}} {TINY}", (MAIN, LOGISTIC)))
    return commands


def test_a_run_is_recorded_once_and_paired_with_the_linear_model(tmp_path, started):
    data = write_classes(tmp_path / "data", {"left": 30, "right": 30})
    options = ["--data", str(data), "--out", str(tmp_path / "out"), "--results", str(tmp_path), "--seeds", "0"]
    main(["run", "tiny", *options, "--models", LOGISTIC, "--empty-cache"])  # It needs the main model's split.
    main(["run", "tiny", "data.cache_gb=1", *options])
    assert [command[1] for command in started] == ["run.py", "-m"]

    recorded = read_runs(tmp_path).set_index("model", drop=False)
    (folder,) = tmp_path.glob(f"out/tiny/{MAIN}-seed0-*[0-9a-f]/")
    metrics = read_json(folder / "metrics.json")
    assert recorded.loc[MAIN, "macro_auroc"] == pytest.approx(metrics["test/macro_auroc"], abs=1e-5)
    assert recorded[["commit", "cache", "images"]].to_numpy().tolist() == [["0123456", "empty", 12]] * 2
    assert not stale(recorded).any()
    lead = read_differences(tmp_path).set_index("score").loc["accuracy"]
    assert lead["difference"] == pytest.approx(recorded["accuracy"][MAIN] - recorded["accuracy"][LOGISTIC], abs=1e-4)
    assert lead["low"] < lead["difference"] < lead["high"]


def test_a_failed_run_is_not_recorded_and_the_others_go_on(tmp_path, started, monkeypatch):
    monkeypatch.setattr(runs, "run_process", lambda command, **_: subprocess.CompletedProcess(command, 1))
    with pytest.raises(SystemExit, match="digits vmg seed 0, digits cnn seed 0"):
        main(["run", "digits", "--seeds", "0", "--out", str(tmp_path), "--results", str(tmp_path)])
    assert read_runs(tmp_path).empty


@pytest.mark.parametrize("word", ["recipe.lr=0.1", "as_published=true", "nowhere"])
def test_only_the_defaults_can_be_run(word, tmp_path, started, capsys):
    with pytest.raises(SystemExit):
        main(["run", "digits", word, "--out", str(tmp_path)])
    assert word.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
    assert started == []


def test_more_seeds_are_not_more_patients():
    def answers(wrong):
        p = np.where((np.arange(60) % 2 == 1) ^ (np.arange(60) < wrong), 0.9, 0.1)
        table = pd.DataFrame({"path": np.arange(60).astype(str), "label": ["a", "b"] * 30, "p_a": 1 - p, "p_b": p})
        return Predictions.of(table)

    once, thrice = (
        scoring.differences(*(dict.fromkeys(range(seeds), answers(wrong)) for wrong in (2, 12))).iloc[0, 1:].tolist()
        for seeds in (1, 3)
    )
    assert once[0] == pytest.approx(10 / 60)
    assert thrice == pytest.approx(once, abs=0.005)


def test_the_threshold_for_a_new_disease_comes_from_the_known_images(tmp_path):
    for name, scores in ("known", np.arange(100)), ("new", [50, 88, 89, 500]):
        (tmp_path / name).mkdir()
        table = pd.DataFrame({"ood_score": scores, "p_a": 0.5, "p_b": 0.5, "refer": name == "new"})
        table.to_csv(tmp_path / name / "predictions.csv")
    found = scoring.of_new_disease(tmp_path / "new", tmp_path / "known")
    assert found == {"images": 4, "strangest": 0.5, "referred": 1, "known/referred": 0}


def test_every_third_case_was_used_for_choices():
    table = pd.DataFrame({"path": ["/case3/case001.jpg", "/a/case009.jpg", "/a/case010.jpg"]})
    assert inputs.was_not_used_for_choices(table).tolist() == [True, False, True]


def test_the_linear_model_is_tuned_to_the_signal():
    random = np.random.default_rng(0)
    x, new = random.normal(size=(2, 120, 20))
    patients = np.arange(120) // 2
    learned = logistic.classify(x[None], x[:, 0] > 0, patients, new)[:, 1]
    of_noise = logistic.classify(x[None], random.random(120) > 0.5, patients, new)[:, 1]
    assert ((learned > 0.5) == (new[:, 0] > 0)).mean() > 0.85
    assert of_noise.std() < learned.std() / 3


def test_the_linear_model_takes_views_only_where_they_help():
    random = np.random.default_rng(0)
    x, fresh, new = random.normal(size=(3, 90, 60))
    patients = np.arange(90)
    fresh[:, 0] = x[:, 0]  # This view has the same signal under other noise, and the negative has the wrong answer.
    for fit, labels, truth in (
        (logistic.classify, x[:, 0] > 0, new[:, 0] > 0),
        (logistic.regress, np.exp(x[:, 0]), np.exp(new[:, 0])),
    ):
        alone, helped, misled = (fit(np.stack(views), labels, patients, new) for views in ([x], [x, fresh], [x, -x]))
        assert np.array_equal(misled, alone)
        assert np.abs(helped[:, -1] - truth).mean() < np.abs(alone[:, -1] - truth).mean()
