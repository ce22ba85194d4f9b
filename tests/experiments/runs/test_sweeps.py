"""Multiruns, their tables and W&B runs, and the engines that spread them out."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from experiments.config.composing import CONF
from experiments.config.tree import flatten, to_config
from experiments.runs.ledger import add_to_ledger
from experiments.runs.results import find_runs
from experiments.runs.training import choices_of
from experiments.tasks.dashboard import build_workspace
from tests.experiments.runs.test_faults import assert_same_weights, last_step, wait_for_step
from tests.helpers import (
    CNN,
    IMAGE_MODELS,
    ON_BACKBONES,
    QUICK,
    capsnets_cli,
    finish_process,
    read_csv,
    read_json,
    refusal,
    start_process,
    write_classes,
)


def wandb_says(*arguments):
    command = [Path(sys.executable).with_name("wandb"), "leet", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def wandb_run(folder):
    (run,) = wandb_says("runs", folder / "wandb")["runs"]
    return run | {"bytes": Path(run["file"]).read_bytes()}


def uploaded(folder):
    files = [path for path in folder.glob("wandb/offline*/**/*") if path.is_file() and "logs" not in path.parts]
    return b"".join(path.read_bytes() for path in files)


def jobs(sweep):
    return sorted(path.parent for path in sweep.glob("*/run.json"))


def statuses(sweep):
    return [read_json(job / "run.json")["status"] for job in jobs(sweep)]


def cells(folder, table):
    return [row for row in read_csv(folder / "tables.csv") if row["table"] == table]


def test_a_sweep_survives_a_failure_and_repeats_only_what_is_unfinished(tmp_path, capsys):
    sweep = tmp_path / "my-sweep"
    command = "-m", *CNN, "model.dropout=2,0.1", "seed=0,1", "logger=wandb", f"out={sweep}"
    assert "dropout must be" in refusal(*command)
    output = capsys.readouterr()
    assert output.err.count("failed: dropout must be") == 2
    assert "wandb sync" in output.out
    assert sorted(statuses(sweep)) == ["failed", "failed", "finished", "finished"]
    runs = [wandb_run(job) for job in jobs(sweep)]
    assert [run["state"] for run in runs] == statuses(sweep)
    assert len({run["run_id"] for run in runs}) == 4
    assert all(run["tags"] == ["cnn", "digits"] and b"my-sweep" not in run["bytes"] for run in runs)
    assert len({re.search(rb"sweep-[0-9a-f]{8}", run["bytes"])[0] for run in runs}) == 1

    finished = [job for job, status in zip(jobs(sweep), statuses(sweep), strict=True) if status == "finished"]
    summary = json.dumps(
        wandb_says("summary", "--keys", "test/accuracy,val/nll,figures/*", wandb_run(finished[0])["file"])
    )
    assert all(
        key in summary for key in ("test/accuracy", "val/nll", "figures/confusion", "figures/reliability", "dropout")
    )
    assert b"tables/accuracy" in wandb_run(sweep)["bytes"]
    accuracies = [100 * read_json(job / "metrics.json")["test/accuracy"] for job in finished]
    (cell,) = cells(sweep, "accuracy")
    assert (float(cell["mean"]), cell["seeds"]) == (pytest.approx(sum(accuracies) / 2), "2")
    assert float(cell["spread"]) == pytest.approx(abs(accuracies[0] - accuracies[1]) / 2**0.5)

    stamps = [(job / "checkpoints/last.ckpt").stat().st_mtime_ns for job in finished]
    record = read_json(finished[1] / "run.json")
    (finished[1] / "run.json").write_text(json.dumps(record | {"status": "running"}))
    (finished[1] / "metrics.json").unlink()
    capsnets_cli("-m", *CNN, "recipe.lr=0.01,0.02", "seed=0,1", f"out={sweep}")
    assert [(job / "checkpoints/last.ckpt").stat().st_mtime_ns for job in finished] == stamps
    assert statuses(sweep).count("finished") == 4
    errors = [float(row["mean"]) for row in cells(sweep, "error")]
    assert errors == sorted(errors)
    assert sorted((row["model"], row["seeds"]) for row in cells(sweep, "accuracy")) == [
        ("cnn (recipe.lr=0.01)", "2"),
        ("cnn (recipe.lr=0.02)", "2"),
    ]


@pytest.mark.parametrize("allowed", [False, True])
def test_users_images_and_names_reach_wandb_only_on_request(trained, pictures, tmp_path, allowed):
    options = f"ckpt={trained}/checkpoints/best.ckpt", "logger=wandb", f"logger.images={allowed}"
    capsnets_cli("task=explain", *options, f"input={pictures}/left/patient-7.png", f"out={tmp_path}")
    assert (b"patient-7" in uploaded(tmp_path)) == allowed
    assert any(tmp_path.glob("wandb/**/*.png")) == allowed


def test_a_run_sends_no_row_of_its_tables(trained, tmp_path):
    options = f"ckpt={trained}/checkpoints/best.ckpt", "eval.images=6", "eval.robustness_images=0", "ood=[]"
    capsnets_cli("task=eval", *options, "eval.by=[path]", "logger=wandb", f"out={tmp_path}")
    assert "patient-" in (tmp_path / "metrics.json").read_text()
    assert b"test/accuracy" in uploaded(tmp_path)
    assert b"patient-" not in uploaded(tmp_path)


def test_checkpoints_become_artifacts_on_request(tmp_path):
    capsnets_cli(*CNN, "logger=wandb", "logger.checkpoints=true", f"out={tmp_path}")
    run = wandb_run(tmp_path)
    assert f"model-{run['run_id']}".encode() in run["bytes"]


def write_measured(root, target):
    folder = write_classes(root / target, {"scans": 60})
    rows = (
        f"{file.name},{at % 3 if target == 'grades' else 1.5 * at}" for at, file in enumerate(folder.rglob("*.png"))
    )
    (folder / "labels.csv").write_text("\n".join(["file,label", *rows]))
    return folder


def test_the_dashboard_shows_metrics_that_runs_have(trained, tmp_path):
    runs = [trained]
    for target in "number", "grades":
        options = f"data.target={target}", "trainer.max_steps=2", f"out={tmp_path / target}"
        capsnets_cli("model=cnn", "data=folder", f"data.root={write_measured(tmp_path / 'scans', target)}", *options)
        runs.append(tmp_path / target)
    known = {key for run in runs for key in (*read_json(run / "metrics.json"), *read_csv(run / "metrics.csv")[0])}
    panels = [panel for section in build_workspace("team", "project").sections for panel in section.panels]
    titles = {panel.title for panel in panels if "/" in (getattr(panel, "title", None) or "")}
    assert {"test/accuracy", "val/nll"} <= titles <= known


def variant(trained, folder, fingerprint="same", metrics=None, **changes):
    """A copy of a run's records, as if it had had other settings."""
    shutil.copytree(trained, folder, ignore=shutil.ignore_patterns("checkpoints"))
    config = OmegaConf.load(folder / "config.yaml")
    for key, value in ({"model.widths": [32, 4, 8, 8]} | changes).items():
        OmegaConf.update(config, key, value)
    OmegaConf.save(config, folder / "config.yaml")
    (folder / "run.json").write_text(
        json.dumps(read_json(folder / "run.json") | {"id": folder.name, "data": fingerprint})
    )
    (folder / "metrics.json").write_text(json.dumps(read_json(folder / "metrics.json") | (metrics or {})))


@pytest.fixture(scope="module")
def report(trained, tmp_path_factory):
    runs, mnist = tmp_path_factory.mktemp("runs"), {"data.name": "mnist"}
    for seed, accuracy in (0, 0.9), (1, 0.8):
        variant(trained, runs / f"a{seed}", metrics={"test/accuracy": accuracy}, seed=seed, **mnist)
    variant(trained, runs / "b", metrics={"test/accuracy": 0.5}, **mnist | {"model.iterations": 1})
    for name in "one", "two":
        variant(trained, runs / name, name, {"test/accuracy": 0.7}, **{"data.root": "/x/50% <i>_$é肺|&\\{"})
    variant(trained, runs / "damaged", seed=5, **mnist)
    (runs / "damaged/metrics.json").write_text("{")
    capsnets_cli("task=report", f"input={runs}", f"out={runs}/report")
    return runs / "report"


def test_tables_keep_unlike_runs_apart_and_label_the_papers_figures(report):
    table = (report / "tables.md").read_text().split("## Table 3: test accuracy (%)")[1].split("##")[0]
    assert "| vmg | 70.00 (n=1) | 70.00 (n=1) | 85.00 ± 7.07 (n=2) | 98.96 |" in table
    assert "| vmg (iterations=1) |  |  | 50.00 (n=1) |  |" in table
    assert "| mnist | mnist, paper's |" in table
    assert "100 epochs" in table
    assert "<i>" not in (report / "report.html").read_text()
    assert list(read_csv(report / "runs.csv")[0])[:8] == [
        *("experiment", "model", "data", "seed", "params", "images_seen", "train_seconds", "test_accuracy")
    ]


def test_a_kept_csv_gains_new_runs_and_renews_repeated_ones(trained, tmp_path):
    kept = tmp_path / "results (all)" / "runs.csv"
    for name, seed, accuracy in ("a", 0, 0.1), ("b", 1, 0.2), ("c", 0, 0.3):
        metrics = {"test/accuracy": accuracy, f"only/{name}": 1}
        variant(trained, tmp_path / name, metrics=metrics, seed=seed, **{"model.iterations": 4, "recipe.nll": seed + 1})
        capsnets_cli("task=report", f"input={tmp_path / name}", f"runs_csv={kept}", f"out={tmp_path}/report-{name}")
    assert [(row["model"], row["variant"], row["test_accuracy"], row["only_b"]) for row in read_csv(kept)] == [
        ("vmg", "iterations=4, recipe.nll=2", "0.2", "1"),
        ("vmg", "iterations=4", "0.3", ""),
    ]
    kept.write_text("path,label\n")
    assert "is not a runs.csv" in refusal("task=report", f"input={trained}", f"runs_csv={kept}", f"out={tmp_path}/no")
    assert kept.read_text() == "path,label\n"


def test_reports_that_add_to_one_csv_at_once_lose_and_double_nothing(trained, tmp_path):
    for seed in range(6):
        variant(trained, tmp_path / str(seed), seed=seed, name="=formula")
    runs = [find_runs(tmp_path / str(seed)) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda own: add_to_ledger(tmp_path / "kept.csv", own), runs * 2))
    rows = read_csv(tmp_path / "kept.csv")
    assert sorted((row["experiment"], row["seed"]) for row in rows) == [("'=formula", str(seed)) for seed in range(6)]


def test_a_users_tables_are_ranked_on_validation_and_carry_nothing_of_the_paper(trained, tmp_path):
    for rate, val, test in (0.1, 0.6, 0.9), (0.2, 0.8, 0.5):
        variant(
            trained, tmp_path / str(rate), metrics={"val/accuracy": val, "test/accuracy": test}, **{"recipe.lr": rate}
        )
    capsnets_cli("task=report", f"input={tmp_path}", f"out={tmp_path}/report")
    assert [row["mean"] for row in cells(tmp_path / "report", "accuracy")] == ["50.0", "90.0"]
    text = (tmp_path / "report/tables.md").read_text()
    assert "## Test accuracy (%) on pictures" in text
    assert not any(word in text for word in ("Table 3", "paper", "GTX"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_tables_compile(report):
    result = subprocess.run(["pdflatex", "-halt-on-error", "tables.tex"], cwd=report, capture_output=True, input=b"")
    assert result.returncode == 0, result.stdout[-800:]


def test_a_later_eval_joins_its_training_run(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    options = "uncertainty.samples=2", "eval.robustness_images=0"
    capsnets_cli("task=eval", f"ckpt={trained}/checkpoints/best.ckpt", *options, f"out={tmp_path}/eval")
    capsnets_cli("task=report", f"input={tmp_path}", f"out={tmp_path}/report")
    (cell,) = cells(tmp_path / "report", "ood")
    assert float(cell["mean"]) == read_json(tmp_path / "eval/metrics.json")["ood/noise/default/auroc"]
    assert "AUROC against noise" in (tmp_path / "report/tables.md").read_text()


def test_the_smoke_preset_trains_every_model_that_needs_no_download(tmp_path):
    capsnets_cli("experiment=smoke", f"out={tmp_path}")
    trained = [row["model"] for row in cells(tmp_path, "accuracy")]
    assert sorted([*trained, *ON_BACKBONES]) == IMAGE_MODELS


def test_the_shortcut_audit_exposes_a_class_that_shows_in_the_border(tmp_path):
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    for index in range(120):
        pixels = rng.integers(100, size=(32, 32), dtype=np.uint8)
        pixels[:3] += np.uint8(150 * (index % 3 == 0))
        (folder := tmp_path / "set" / str(index % 3 == 0)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    options = "model=cnn", "trainer.max_steps=60", "data.batch_size=8", "explain.images=4", "explain.examples=1"
    capsnets_cli(
        "experiment=shortcut_audit", "data=folder", f"data.root={tmp_path}/set", *options, f"out={tmp_path}/out"
    )
    scores = {
        row["model"]: float(row["mean"]) for row in cells(tmp_path / "out", "shortcuts") if "accuracy" in row["measure"]
    }
    assert scores["cnn"] == scores["cnn (region=border)"] == 100
    assert scores["majority class"] == pytest.approx(200 / 3)
    assert scores["cnn (region=centre)"] < 85


PRESETS = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/[!_]*.yaml"))]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_composes_into_a_valid_job(preset):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        model = ["model=vmg_plus"] * (preset == "ablation=no_capsules")
        config = OmegaConf.to_container(compose("config", [preset, *model, "out=unused"]), resolve=True)
    name = config["model"]["name"] or ("vmg_pretrained" if preset == "data=folder" or "mnist3d" in preset else "vmg")
    assert choices_of(to_config(config)).create_model(1, ["a", "b"], blank=True).spec["name"] == name
    params = (yaml.safe_load((CONF / f"{preset.replace('=', '/')}.yaml").read_text()).get("hydra") or {}).get(
        "sweeper", {}
    )
    for group in {"model", "data"} & params.get("params", {}).keys():
        assert {f"{group}={name}" for name in params["params"][group].split(",")} <= set(PRESETS)


@pytest.mark.parametrize(
    ("data", "recipe"),
    [
        ("fashion_mnist", ["model=vmg_plus", "data=fashion_mnist", "tuned=fashion_mnist"]),
        ("covid", ["experiment=best_covid"]),
    ],
)
def test_a_control_differs_from_the_tuned_recipe_in_one_option(data, recipe):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        tuned, control = (
            flatten(OmegaConf.to_container(compose("config", overrides)))
            for overrides in (recipe, ["experiment=controls", f"data={data}", "ablation=no_capsules"])
        )
    assert {key for key in tuned if tuned[key] != control[key]} | (control.keys() - tuned.keys()) == {
        "name",
        "model.capsules",
    }


@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_other_launchers_run_every_job_and_report_a_failure(tmp_path, launcher):
    code, output = finish_process(
        start_process("-m", *CNN, "model.dropout=2,0.1", *launcher, "logger=csv", f"out={tmp_path}")
    )
    assert code == 1
    assert "dropout must be" in output
    assert sorted(statuses(tmp_path)) == ["failed", "finished"]
    assert len(cells(tmp_path, "accuracy")) == 1


def test_the_slurm_launcher_without_slurm_names_the_cure(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "login node" in refusal("-m", *CNN, "seed=0,1", "hydra/launcher=submitit_slurm", f"out={tmp_path}/sweep")


def test_ddp_trains_a_model_whose_loss_leaves_a_parameter_idle(tmp_path):
    command = "trainer=ddp", "trainer.accelerator=cpu", "trainer.threads=1", "ablation=spread_only", *QUICK
    capsnets_cli(*command, "data.batch_size=8", "trainer.max_steps=3", f"out={tmp_path}")
    assert last_step(tmp_path) == 3


def test_ddp_in_a_sweep_makes_one_run_a_job_resumes_and_tests_like_one_process(tmp_path):
    length = "data.batch_size=8", "trainer.max_epochs=5", "trainer.checkpoint_seconds=0"
    command = "trainer=ddp", "trainer.accelerator=cpu", "trainer.threads=1", *QUICK, *length
    capsnets_cli("-m", *command, "seed=0,1", "logger=wandb", f"out={tmp_path}/sweep")
    assert statuses(tmp_path / "sweep") == ["finished"] * 2
    job = jobs(tmp_path / "sweep")[0]
    assert wandb_run(job)["state"] == "finished"
    together = read_json(job / "metrics.json")
    assert (last_step(job), together["images_seen"]) == (30, 480)

    options = "uncertainty.samples=4", "eval.robustness_images=0"
    capsnets_cli("task=eval", f"ckpt={job}/checkpoints/best.ckpt", *options, f"out={tmp_path}/eval")
    alone = read_json(tmp_path / "eval/metrics.json")
    for key in "test/accuracy", "test/nll", "test/ece", "test/images":
        assert alone[key] == pytest.approx(together[key], abs=1e-6)

    process = start_process(*command, "logger=csv", f"out={tmp_path}/broken")
    wait_for_step(process, tmp_path / "broken", 8)
    process.terminate()
    assert finish_process(process)[0] == 143
    capsnets_cli(f"resume={tmp_path}/broken")
    assert_same_weights(job, tmp_path / "broken")
