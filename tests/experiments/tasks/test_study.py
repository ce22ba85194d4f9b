"""Studies, external validation and searches, led by the commands of docs/study.md."""

import contextlib
import itertools
import json
import logging
import os
import re
import shlex
import shutil
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from sklearn import metrics as reference

import capsnets
from capsnets.evaluation import read_predictions
from capsnets.formats.checkpoint import read_checkpoint
from datamodules import DataOptions, ImageDataModule
from datamodules.split.folds import leave_one_out_folds, stratified_folds
from datamodules.tables import row_table
from tests.experiments.runs.test_lightning import stop_at
from tests.experiments.runs.test_sweeps import uploaded
from tests.experiments.tasks.test_tasks import page_text
from tests.helpers import (
    ROOT,
    TINY_BACKBONE,
    capsnets_cli,
    finish_process,
    patch_picture,
    read_csv,
    read_json,
    refusal,
    start_process,
)

GUIDE = (ROOT / "docs/study.md").read_text()
LIGHT = "uncertainty.samples=2", "data.image_size=32", "data.batch_size=8", "data.val_fraction=0.3"
SMALL = {  # what makes each of the guide's commands quick, by its folder
    "study": (*LIGHT, "study.folds=2", "trainer.max_steps=80", *(f"model.{k}={v}" for k, v in TINY_BACKBONE.items())),
    "tuned": (*LIGHT, "search.trials=2", "study.folds=2", "trainer.max_steps=4", "model.widths=[4,4,4,4]"),
    "external": ("eval.robustness_images=4",),
}
TINY = "data=folder", "model=cnn", "model.widths=[2,2,2,2]", *LIGHT


def write_scans(root):
    """Two views of each of 48 patients. One image has the wrong label."""
    rng = np.random.default_rng(0)
    root.mkdir()
    rows = []
    for number in range(96):
        patient = number // 2
        label = int(patient % 3 == 0)
        Image.fromarray(patch_picture(rng, label if number != 2 else 1)).save(root / f"{number:04}.png")
        site = ["north", "south <i>", "=east"][patient // 16]
        rows.append([f"{number:04}.png", ["benign", "malignant"][label], f"P{patient}", site, "FM"[patient % 2]])
    pd.DataFrame(rows, columns=["file", "diagnosis", "patient", "site", "sex"]).to_csv(root / "labels.csv", index=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("guide")
    write_scans(home / "scans")
    rng = np.random.default_rng(1)
    for name, label, count in ("Benign", 0, 20), ("cancer", 1, 20), ("cyst", 3, 5):
        (folder := home / "other_hospital" / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(patch_picture(rng, label)).save(folder / f"{number}.png")
    shutil.copy(home / "scans/0004.png", home / "other_hospital/Benign/again.png")
    Image.open(home / "scans/0008.png").resize((80, 80)).save(home / "other_hospital/Benign/enlarged.png")
    return home


@pytest.fixture(scope="module")
def outputs(home):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).replace("\\\n", " ")
    with contextlib.chdir(home):
        for _, _, task, *overrides in map(shlex.split, blocks.splitlines()):
            capsnets_cli(task, *overrides, *SMALL.get(overrides[-1].rpartition("/")[2], ()))
    return home / "outputs"


def test_a_study_tests_each_image_once_on_folds_that_all_models_share(outputs):
    table = read_predictions(outputs / "study/predictions.csv")
    assert table.groupby("model", sort=False).size().to_dict() == {"vmg_pretrained": 96, "pretrained": 96, "cnn": 96}
    assert table.groupby("path")["fold"].nunique().tolist() == [1] * 96
    assert table.groupby("group")["fold"].nunique().tolist() == [1] * 48
    for run in (outputs / "study/folds").glob("*-fold1"):
        split = pd.read_csv(run / "splits.csv")
        assert set(split["path"][split["split"] == "test"]) == set(table["path"][table["fold"] == "1"])
        assert split.groupby("group")["split"].nunique().max() == 1
        assert set(split["split"]) == {"train", "val", "test"}

    metrics = read_json(outputs / "study/metrics.json")
    first, _, cnn = (own for _, own in table.groupby("model", sort=False))
    auroc = reference.roc_auc_score(first["label"] == "malignant", first["p_malignant"])
    assert (metrics["test/auroc/malignant"], metrics["test/groups"]) == (pytest.approx(auroc), 48)
    accuracies = [reference.accuracy_score(own["label"], own["prediction"]) for own in (first, cnn)]
    assert metrics["models/cnn/test/accuracy"] == pytest.approx(accuracies[1])
    assert accuracies[1] > 0.9
    assert metrics["difference/vmg_pretrained/cnn/accuracy"] == pytest.approx(accuracies[0] - accuracies[1])
    assert (metrics["by/site/north/images"], metrics["by/sex/F/groups"]) == (32, 24)
    assert read_csv(outputs / "study/suspect_labels.csv")[0]["path"].endswith("0002.png")


def test_a_studys_report_is_the_users_own(outputs):
    study = outputs / "study"
    text = page_text(study)
    assert all(said in text for said in ("The models on scans", "site = south <i>", "0002.png", "Holm"))
    assert not re.search(r"Table \d|paper's|GTX", text + (study / "tables.tex").read_text())
    methods = (study / "methods.txt").read_text()
    assert all(said in methods for said in ("96 images", "48 patients", "2-fold", "test_resnet", "640 image"))
    accuracy = read_json(study / "metrics.json")["models/cnn/test/accuracy"]
    assert read_csv(study / "tables/comparison.csv")[2]["Accuracy"].startswith(f"{accuracy:.1%} (")
    assert r"south \textless{}i\textgreater{}" in (study / "tables.tex").read_text()
    for name in "roc", "precision_recall", "reliability", "confusion", "flow":
        assert (study / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "<image" not in (study / f"figures/{name}.svg").read_text()
    assert "test" not in {row["split"] for row in read_csv(study / "splits.csv")}


def test_a_finished_study_stores_each_weight_once_and_its_final_model_stands_alone(outputs, tmp_path):
    study = shutil.copytree(outputs / "study", tmp_path / "study")
    assert {file.name for file in (*study.rglob("*.ckpt"), *outputs.glob("tuned/**/*.ckpt"))} == {"best.ckpt"}
    assert not list(outputs.glob("tuned/**/trials/**/*.ckpt"))
    fold = study / "folds/vmg_pretrained-fold2/checkpoints/best.ckpt"
    capsnets.Predictor.load(fold).save(whole := tmp_path / "fold.ckpt")
    assert fold.stat().st_size < whole.stat().st_size / 3
    final = shutil.move(study / "checkpoints/best.ckpt", tmp_path)
    with pytest.raises(ValueError, match="Put the study's files back"):
        read_checkpoint(fold)
    shutil.rmtree(study)
    member = read_checkpoint(final)["other_members"][0]
    torch.testing.assert_close(read_checkpoint(whole)["state_dict"], member["state_dict"], atol=0, rtol=0)


def test_a_study_prints_its_result_and_resumes_after_its_folds_were_thinned(home, tmp_path, capsys, monkeypatch):
    def warn(*_):
        logging.getLogger("capsnets").warning(f"Only {next(counts)} images are left.")

    counts = itertools.count()
    monkeypatch.setattr("experiments.runs.training.RunTraining.write_data", warn)
    options = "study.folds=2", "study.final=refit", "trainer.max_steps=2", f"out={tmp_path}"
    capsnets_cli("task=study", *TINY, f"data.root={home}/scans", *options)
    out, err = capsys.readouterr()
    assert (next(counts), err.count("images are left")) == (3, 1)
    assert "Report: " in out
    assert not re.search("Job|Epoch|Checkpoint:|Columns not used", out)
    assert out.startswith("scans: 96 images. Classes: benign (64), malignant (32).\nThe images are grouped by")
    assert out.splitlines()[2].startswith("Cross-validating cnn in 3 fits.")
    assert "Columns not used for training: site, sex." in page_text(tmp_path)
    before = read_csv(tmp_path / "predictions.csv")
    (tmp_path / "run.json").write_text(json.dumps(read_json(tmp_path / "run.json") | {"status": "interrupted"}))
    capsnets_cli(f"resume={tmp_path}")
    assert "3 of the study's 3 runs are already finished" in capsys.readouterr().out
    assert read_csv(tmp_path / "predictions.csv") == before


def test_the_guides_python_runs(outputs, capsys):
    with contextlib.chdir(outputs.parent):
        exec(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1])
    assert "p_corrected" in capsys.readouterr().out


def test_predict_decides_at_the_stored_operating_point(outputs):
    threshold = read_json(outputs / "screening/metrics.json")["operating_point/threshold"]
    calibration = capsnets.Predictor.load(outputs / "screening/checkpoints/best.ckpt").calibration
    folds = read_predictions(outputs / "study/predictions.csv").query("model == 'vmg_pretrained'")
    assert len(calibration.operating.labels) == len(calibration.conformal.scores) == len(folds) == 96
    known = calibration.operating
    assert threshold <= known.probabilities[known.labels == 1, 1].min()  # 16 patients are fewer than 19
    table = read_predictions(outputs / "triage/predictions.csv")
    assert ((table["prediction"] == "malignant") == (table["p_malignant"] >= threshold)).all()
    assert table["threshold"].tolist() == pytest.approx([threshold] * len(table))
    text = page_text(outputs / "triage")
    assert all(said in text for said in (f"threshold in use {threshold:.1%}", "rests on 16 patients"))


def test_external_validation_maps_names_counts_unseen_classes_and_finds_training_images(outputs):
    metrics = read_json(outputs / "external/metrics.json")
    table = read_predictions(outputs / "external/predictions.csv")
    assert table["label"].value_counts().to_dict() == {"benign": 20, "malignant": 20, "cyst": 5}
    assert (metrics["test/images"], metrics["unseen/cyst/images"], metrics["excluded_as_leaks"]) == (40, 5, 2)
    known = table[table["label"] != "cyst"]
    assert metrics["test/accuracy"] == pytest.approx((known["label"] == known["prediction"]).mean())
    assert metrics["temperature"] == read_json(outputs / "screening/metrics.json")["temperature"]
    excluded = pd.read_csv(outputs / "external/splits.csv").query("split == 'excluded'")
    assert sorted(map(os.path.basename, excluded["path"])) == ["again.png", "enlarged.png"]
    assert "excluded as leaks" in page_text(outputs / "external")


def test_internal_and_external_scores_use_one_threshold(outputs):
    metrics = read_json(outputs / "external/metrics.json")
    folds = read_predictions(outputs / "study/predictions.csv").query("model == 'vmg_pretrained'")
    is_right = (folds["p_malignant"] >= metrics["operating_point/threshold"]) == (folds["label"] == "malignant")
    assert metrics["internal/accuracy"] == pytest.approx(is_right.mean())
    assert metrics["internal/sensitivity/malignant"] == 1
    assert metrics["internal/macro_auroc"] == read_json(outputs / "study/metrics.json")["test/macro_auroc"]


def test_external_images_may_be_of_one_class_and_in_a_table(outputs, home, tmp_path):
    (tmp_path / "list.csv").write_text("scan,finding\n" + "".join(f"cancer/{n}.png,malignant\n" for n in range(6)))
    options = "task=eval", f"ckpt={outputs}/study/folds/cnn-fold1/checkpoints/best.ckpt"
    where = f"input={tmp_path}/list.csv", f"data.root={home}/other_hospital", "data.columns.label=finding"
    capsnets_cli(*options, *where, f"out={tmp_path}/out")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert (metrics["test/images"], metrics["test/sensitivity/malignant"], metrics["test/macro_auroc"]) == (6, 1, None)
    assert not any(key.startswith("robustness/") for key in metrics)
    other = f"input={home}/other_hospital", "data.exclude_classes=[Benign]"
    assert "eval.class_map={cancer:benign}" in refusal(*options, *other, f"out={tmp_path}/no")


def test_recalibrating_writes_a_new_checkpoint_with_the_same_weights(outputs):
    before, after = (
        read_checkpoint(outputs / name / "checkpoints/best.ckpt") for name in ("screening", "recalibrated")
    )
    torch.testing.assert_close(before["state_dict"], after["state_dict"], atol=0, rtol=0)
    assert after["calibration"]["temperature"] != before["calibration"]["temperature"]
    assert (len(after["calibration"]["known"]["labels"]), after["calibration"]["options"]["sensitivity"]) == (40, 0.95)


def test_a_study_tunes_within_each_fold(outputs):
    for run in sorted((outputs / "tuned/folds").glob("cnn-fold*")):
        trials = pd.read_csv(run / "trials.csv")
        assert len(trials) == 2
        assert read_checkpoint(run / "checkpoints/best.ckpt")["recipe"]["lr"] == trials["recipe.lr"][0]
    assert run.name == "cnn-fold2"
    assert "tuned on that fold's validation images alone, in 2 trials" in (outputs / "tuned/methods.txt").read_text()
    assert len(read_predictions(outputs / "tuned/predictions.csv")) == 96


def test_a_search_ranks_on_validation_images_and_tests_its_winner(home, tmp_path):
    # Most of these rates are too low to learn anything, so a later trial is sure to lag.
    rates = "search.space.recipe.lr=[choice,1e-9,1e-8,1e-7,0.01,0.011,0.012,0.013,0.014,0.015]"
    options = rates, "search.trials=9", "trainer.max_epochs=4", "trainer.monitor=nll", "model.widths=[8,8,8,8]"
    capsnets_cli("task=search", *TINY, f"data.root={home}/scans", *options, f"out={tmp_path}")
    trials = pd.read_csv(tmp_path / "trials.csv")
    finished = trials[trials["outcome"] == "finished"]
    assert len(trials) == 9
    assert finished["val/nll"].is_monotonic_increasing
    assert trials["steps"][trials["outcome"] == "pruned"].max() < finished["steps"].min()
    best = yaml.safe_load((tmp_path / "best.yaml").read_text())
    assert best == {"recipe": {"lr": trials["recipe.lr"][0]}}
    assert read_checkpoint(tmp_path / "checkpoints/best.ckpt")["recipe"]["lr"] == best["recipe"]["lr"] >= 0.01
    assert [path.parent for path in tmp_path.rglob("predictions.csv")] == [tmp_path]


def test_a_stopped_search_goes_on_with_the_same_trials(home, tmp_path):
    command = "task=search", *TINY, f"data.root={home}/scans", "search.trials=2", "trainer.max_steps=6"
    capsnets_cli(*command, f"out={tmp_path}/whole")
    for _ in range(2):  # once in each trial
        with pytest.raises(SystemExit, match="143"):
            capsnets_cli(*command, *stop_at(3), f"out={tmp_path}/broken")
    capsnets_cli(f"resume={tmp_path}/broken")
    for name in "trials.csv", "predictions.csv":
        assert read_csv(tmp_path / "whole" / name) == read_csv(tmp_path / "broken" / name)


def test_a_search_tries_each_choice_once_and_ends_when_none_is_left(home, tmp_path):
    space = "search.space.model.dropout=[choice,0.1,0.2,0.3]", "search.space.data.batch_size=[int,4,5]"
    options = "search.trials=9", "search.prune=false", "trainer.max_steps=1", f"out={tmp_path}"
    capsnets_cli("task=search", *TINY, f"data.root={home}/scans", *space, *options)
    trials = pd.read_csv(tmp_path / "trials.csv")
    tried = sorted(zip(trials["model.dropout"], trials["data.batch_size"], strict=True))
    assert tried == [(dropout, size) for dropout in (0.1, 0.2, 0.3) for size in (4, 5)]
    assert read_json(tmp_path / "run.json")["status"] == "finished"


def test_a_study_under_joblib_saves_when_it_is_stopped_and_goes_on_under_submitit(home, tmp_path):
    command = "task=study", *TINY, f"data.root={home}/scans", "study.folds=2", "trainer.max_steps=200", "logger=csv"
    command += "+trainer.check_val_every_n_epoch=10", "trainer.threads=1"
    process = start_process("-m", *command, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"out={tmp_path}/study")
    while len(list(tmp_path.glob("study/folds/*/metrics.csv"))) < 1:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)
    process.terminate()
    code, output = finish_process(process)
    assert (code, f"resume={tmp_path}/study\n" in output) == (143, True), output
    statuses = [read_json(file)["status"] for file in tmp_path.glob("study/**/run.json")]
    assert set(statuses) == {"interrupted"}
    assert any(0 < read_checkpoint(file)["global_step"] < 200 for file in tmp_path.glob("study/folds/*/*/last.ckpt"))

    code, output = finish_process(start_process(f"resume={tmp_path}/study", "hydra/launcher=submitit_local"))
    assert code == 0, output
    assert [row["images_seen"] for row in read_csv(tmp_path / "study/folds.csv")] == ["1600"] * 2
    assert not (ROOT / "multirun").exists()


def test_a_repeated_study_of_a_named_set_logs_its_table_to_wandb(tmp_path):
    options = "study.folds=2", "study.repeats=2", "trainer.max_steps=1", "data.exclude_classes=[2,3,4,5,6,7,8,9]"
    capsnets_cli("task=study", *TINY[1:], *options, "logger=wandb", f"out={tmp_path}")
    metrics = read_json(tmp_path / "metrics.json")
    assert (metrics["test/images"], len(read_csv(tmp_path / "predictions.csv"))) == (360, 720)
    assert b"tables/comparison" in uploaded(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["task=study", "study.folds=60"], "Lower study.folds"),
        (["task=study", "study.leave_out=diagnosis"], "no column 'diagnosis'"),
        (["task=study", "study.leave_out=label"], "is left to train on"),
        (["task=study", "eval.by=[age]"], "Choose from path"),
        (["task=study", "study.models=[cnn,vgm]"], "no model=vgm"),
        (["task=study", "study.models=[cnn]", "model.iterations=2"], "None of study.models has"),
        (["task=search", "search.space.data.split_seed=[int,0,9]"], "cannot be searched"),
        (["task=search", "search.space.recipe.lr=[1,2]"], "[log,LOW,HIGH]"),
        (["task=search", "search.space.model.dropout=[uniform,0,2]"], "dropout must be"),
        (["uncertainty.positive=malign", "uncertainty.sensitivity=0.9"], "Did you mean malignant"),
    ],
)
def test_a_wrong_plan_is_refused_before_any_training(home, tmp_path, overrides, said):
    assert said in refusal(*TINY, f"data.root={home}/scans", *overrides, f"out={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_folds_repeat_differently_and_can_leave_out_a_site(home):
    data = ImageDataModule(DataOptions(name="folder", root=home / "scans"))
    tested = np.array([fold.split == "test" for fold in stratified_folds(data.read(), 4, repeats=2)]).reshape(2, 4, 96)
    assert (tested.sum(1) == 1).all()
    assert not any(np.array_equal(tested[0, 0], other) for other in tested[1])
    assert (tested[..., data.read().labels.values == 1].sum(2) == 8).all()
    for fold in leave_one_out_folds(data.read(), "site"):
        assert ((fold.split == "test") == (row_table(data.read())["site"] == fold.name)).all()
    groups = data.read().groups
    of_two_sites = replace(data.read(), groups=[*groups[:95], groups[0]])
    assert next(leave_one_out_folds(of_two_sites, "site")).split[:2].tolist() == ["unused"] * 2


def test_unequal_patients_get_other_folds_in_each_repeat_and_stay_stratified():
    rng = np.random.default_rng(0)
    patients = np.arange(60).repeat(rng.permutation(60) + 1)
    labels = (patients % 3 == 0).astype(int)
    images = rng.integers(256, size=(len(patients), 8, 8), dtype=np.uint8)
    data = ImageDataModule(DataOptions(near_copies=False), data=(images, labels), groups=patients)
    tested = np.array([fold.split == "test" for fold in stratified_folds(data.read(), 5, repeats=2)]).reshape(2, 5, -1)
    first, second = tested.argmax(1)[:, np.unique(patients, return_index=True)[1]]
    assert reference.adjusted_rand_score(first, second) < 0.1
    assert np.abs(tested @ labels / labels.sum() - 0.2).max() < 0.04
    assert np.abs(tested.mean(2) - 0.2).max() < 0.03
    splits = [row_table(data.with_options(split_seed=seed).split())["split"] == "test" for seed in range(3)]
    assert max((splits[0] & splits[1]).mean(), (splits[1] & splits[2]).mean()) < 0.1
