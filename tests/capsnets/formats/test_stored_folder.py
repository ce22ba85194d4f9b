"""Stored runs of oblong images in a folder keep their answers, their splits and their way of reading images."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.helpers import ROOT, capsnets_cli, read_json

STORED = ROOT / "tests/stored/v2-oblong"
PROBABILITIES = ["p_benign", "p_malignant"]


def write_oblong_scans(root):
    """Three views of each of 20 patients, wide or tall, and mirrored copies of six views under other patients' names.

    The stored runs were trained on exactly these pixels. They come from a hash, which no library's release changes.
    """
    for patient in range(1, 21):
        is_malignant = patient % 5 < 2
        (folder := root / ("malignant" if is_malignant else "benign")).mkdir(parents=True, exist_ok=True)
        for view in range(3):
            name = f"P{patient:03}_{view}.png"
            height, width = (64, 40) if patient % 4 == 0 else (32, 72)
            noise = np.frombuffer(hashlib.shake_256(name.encode()).digest(height * width), np.uint8)
            tissue = noise[: height * width // 64].reshape(height // 8, -1).repeat(8, 0).repeat(8, 1)
            pixels = tissue // 3 + noise.reshape(height, width) // 16
            top, left, side = noise[-1] % (height - 20), noise[-2] % (width - 20), 20 if is_malignant else 6
            pixels[top : top + side, left : left + side] += 150
            Image.fromarray(pixels).save(folder / name)
            if view == 0 and patient <= 6:
                Image.fromarray(pixels[:, ::-1]).save(folder / f"P{patient + 20:03}_0.png")
    return root


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_oblong_scans(tmp_path_factory.mktemp("oblong") / "scans")


def by_name(path):
    table = pd.read_csv(path)
    return table.set_index(table["path"].map(lambda path: Path(path).name).rename("name")).sort_index()


def split_of(path):
    return by_name(path)["split"].to_dict()


def assert_same_answers(table, stored, tolerance=2e-3):
    assert list(table.index) == list(stored.index)
    np.testing.assert_allclose(table[PROBABILITIES], stored[PROBABILITIES], atol=tolerance)


def assert_same_weights(path, stored):
    """To the bit on the kind of CPU that wrote them; others round differently."""
    torch.testing.assert_close(torch.load(path)["state_dict"], torch.load(stored)["state_dict"], atol=2e-3, rtol=2e-3)


def test_predict_gives_the_stored_probabilities(scans, tmp_path):
    capsnets_cli("task=predict", f"ckpt={STORED}/run/checkpoints/best.ckpt", f"input={scans}", f"out={tmp_path}")
    assert_same_answers(by_name(tmp_path / "predictions.csv"), by_name(STORED / "predictions.csv"))


@pytest.mark.parametrize("alone", [False, True], ids=["in its folder", "alone"])
def test_eval_scores_the_stored_test_rows(alone, scans, tmp_path):
    checkpoint = shutil.copytree(STORED / "run", tmp_path / "run") / "checkpoints/best.ckpt"
    if alone:
        checkpoint = shutil.copy(checkpoint, tmp_path)
        shutil.rmtree(tmp_path / "run")
    light = "ood=[]", "eval.robustness_images=2"
    capsnets_cli("task=eval", f"ckpt={checkpoint}", f"data.root={scans}", *light, f"out={tmp_path}/eval")
    table, stored = by_name(tmp_path / "eval/predictions.csv"), by_name(STORED / "run/predictions.csv")
    assert_same_answers(table, stored)
    for column in "label", "prediction":
        assert list(table[column]) == list(stored[column])
    metrics, before = read_json(tmp_path / "eval/metrics.json"), read_json(STORED / "run/metrics.json")
    for key in "test/accuracy", "test/nll", "conformal/coverage":
        assert metrics[key] == pytest.approx(before[key], abs=2e-3)


def test_a_stopped_run_keeps_its_split_and_ends_like_the_unbroken_one(scans, tmp_path):
    run = shutil.copytree(STORED / "stopped", tmp_path / "run")
    capsnets_cli(f"resume={run}", f"data.root={scans}")
    assert split_of(run / "splits.csv") == split_of(STORED / "run/splits.csv")
    assert_same_weights(run / "checkpoints/last.ckpt", STORED / "run/checkpoints/last.ckpt")
    assert_same_answers(by_name(run / "predictions.csv"), by_name(STORED / "run/predictions.csv"), 0.01)


def test_a_stopped_study_keeps_its_folds_and_ends_like_the_unbroken_one(scans, tmp_path):
    study = shutil.copytree(STORED / "study-stopped", tmp_path / "study")
    finished = study / "folds/cnn-fold1/checkpoints/best.ckpt"
    before = finished.read_bytes()
    capsnets_cli(f"resume={study}", f"data.root={scans}")
    assert finished.read_bytes() == before
    for run, table in ("cnn-fold2", "folds/fold2.csv"), ("all-images", "splits.csv"):
        assert split_of(study / "folds" / run / "splits.csv") == split_of(STORED / "study-stopped" / table)
    table, unbroken = by_name(study / "predictions.csv"), by_name(STORED / "study-predictions.csv")
    assert list(table["fold"]) == list(unbroken["fold"])
    assert_same_answers(table, unbroken, 0.01)
