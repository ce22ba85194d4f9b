"""Stored runs of findings with covariates, of volumes, and of a stopped study keep their answers."""

import hashlib
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.capsnets.formats.test_stored_folder import write_oblong_scans
from tests.helpers import ROOT, capsnets_cli, read_json

STORED = ROOT / "tests/stored"


def hashed(name, *shape):
    """Bytes that no library's release changes."""
    return np.frombuffer(hashlib.shake_256(name.encode()).digest(int(np.prod(shape))), np.uint8).reshape(shape)


def write_findings(root):
    """Both eyes of 60 patients, with three findings, an age and a sex."""
    root.mkdir(parents=True)
    rows = []
    for patient in range(60):
        marks = hashed(f"marks {patient}", 3) < 110
        for side in "left", "right":
            pixels = hashed(f"{patient} {side}", 24, 24) // 3
            for finding in np.flatnonzero(marks):
                pixels[8 * finding : 8 * finding + 6, 4:20] += 120
            Image.fromarray(pixels).save(root / f"{patient}_{side}.png")
        age = "" if patient == 7 else 40 + 20 * marks[0] + patient % 17
        rows.append([f"{patient}_left.png", f"{patient}_right.png", age, "FM"[patient % 2], *marks.astype(int)])
    titles = "left image", "right image", "Patient Age", "sex", "spot", "band", "scar"
    pd.DataFrame(rows, columns=titles).to_csv(root / "patients.csv", index=False)
    return root


def write_volumes(root):
    """Volumes of which format 5 gave each its own grey scale and plane."""
    for patient in range(30):
        (folder := root / ("ill" if patient % 2 else "well")).mkdir(parents=True, exist_ok=True)
        shape = [(24, 24, 6), (6, 24, 24), (12, 12, 12)][patient % 3]
        voxels = hashed(f"volume {patient}", *shape).astype(np.int16) * 2
        voxels[2:6, 2:6, 2:5] += 900 * (patient % 2)
        voxels[0, 0, 0] = -1000 if patient % 5 == 0 else 0
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / f"P{patient:03}.nii.gz")
    return root


WRITERS = {"findings": write_findings, "volumes": write_volumes}


def assert_same_answers(path, stored):
    tables = [pd.read_csv(file) for file in (path, stored)]
    found, expected = (table.set_index(table["path"].map(lambda p: Path(p).name)).sort_index() for table in tables)
    assert list(found.index) == list(expected.index)
    probabilities = [title for title in expected if title.startswith("p_")]
    np.testing.assert_allclose(found[probabilities], expected[probabilities], atol=2e-3)
    for title in "prediction", "prediction_set", "refer":
        assert (found[title] == expected[title]).mean() > 0.95, title  # other CPUs round differently at a threshold


@pytest.mark.parametrize("kind", WRITERS)
def test_a_stored_model_predicts_and_scores_as_it_did(kind, tmp_path):
    scans, stored = WRITERS[kind](tmp_path / "scans"), STORED / f"v5-{kind}"
    checkpoint = f"ckpt={stored}/run/checkpoints/best.ckpt"
    capsnets_cli("task=predict", checkpoint, f"input={scans}", f"out={tmp_path}/predicted")
    assert_same_answers(tmp_path / "predicted/predictions.csv", stored / "predictions.csv")
    capsnets_cli("task=eval", checkpoint, f"data.root={scans}", "eval.robustness_images=0", f"out={tmp_path}/scored")
    assert_same_answers(tmp_path / "scored/predictions.csv", stored / "run/predictions.csv")


@pytest.mark.parametrize("kind", WRITERS)
def test_a_stored_run_resumes_with_its_split_its_batches_and_its_calibration(kind, tmp_path):
    scans, stored = WRITERS[kind](tmp_path / "scans"), STORED / f"v5-{kind}/run"
    run = shutil.copytree(stored, tmp_path / "run")
    (run / "run.json").write_text(json.dumps(read_json(run / "run.json") | {"status": "interrupted"}))
    capsnets_cli(f"resume={run}", f"data.root={scans}")
    assert_same_answers(run / "predictions.csv", stored / "predictions.csv")
    assert read_json(run / "metrics.json")["batch_size"] == read_json(stored / "metrics.json")["batch_size"]


def test_a_study_that_was_stopped_half_way_ends_as_it_would_have(tmp_path):
    scans, stored = write_oblong_scans(tmp_path / "scans"), STORED / "v5-study"
    study = shutil.copytree(stored / "stopped", tmp_path / "study")
    capsnets_cli(f"resume={study}", f"data.root={scans}")
    assert_same_answers(study / "predictions.csv", stored / "predictions.csv")
    assert_same_answers(study / "group_predictions.csv", stored / "group_predictions.csv")
    capsnets_cli("task=predict", f"ckpt={study}/checkpoints/best.ckpt", f"input={scans}", f"out={tmp_path}/final")
    assert_same_answers(tmp_path / "final/predictions.csv", stored / "final-predictions.csv")
