"""A run of format 6 keeps each slice and each sequence as a sample of its own."""

import json
import shutil

import numpy as np
import pandas as pd

from tests.capsnets.formats.test_stored_format5 import STORED, hashed
from tests.datamodules.read.scans import nifti, series
from tests.helpers import capsnets_cli, read_json

RUN = STORED / "v6-exams/run"


def write_exams(root):
    """Half of the patients have two DICOM series, and the others two NIfTI sequences with a mask."""
    for patient in range(20):
        folder = root / ("ill" if patient % 2 else "well") / f"P{patient:02}"
        for number, name in enumerate(["t1", "t2"], 1):
            voxels = hashed(f"{patient} {name}", 16, 16, 3).astype(np.uint16) * 2
            voxels[4:10, 4:10] += 500 * (patient % 2)
            header = {"PatientID": folder.name, "SeriesInstanceUID": f"1.2.{patient + 1}.{number}", "Modality": "MR"}
            if patient < 10:
                series(folder / name, voxels.T, SeriesDescription=name, **header)
            else:
                nifti(folder / f"{name}.nii.gz", voxels.astype(np.int16))
                nifti(folder / "seg.nii.gz", np.pad(np.ones((6, 6, 3), np.uint8), [(4, 6), (4, 6), (0, 0)]))
    return root


def by_file(path, columns):
    table = pd.read_csv(path)
    return table.set_index(table["path"].str.extract(r"((?:ill|well)/.*)")[0])[columns].sort_index()


def test_it_resumes_with_its_split_and_predicts_as_it_did(tmp_path):
    scans, run = write_exams(tmp_path / "scans"), shutil.copytree(RUN, tmp_path / "run")
    capsnets_cli("task=predict", f"ckpt={run}/checkpoints/best.ckpt", f"input={scans}", f"out={tmp_path}/new")
    (run / "run.json").write_text(json.dumps(read_json(run / "run.json") | {"status": "interrupted"}))
    capsnets_cli(f"resume={run}", f"data.root={scans}")
    for found, stored, columns in [
        (tmp_path / "new/predictions.csv", RUN.parent / "predictions.csv", ["p_ill"]),
        (run / "predictions.csv", RUN / "predictions.csv", ["p_ill"]),
        (run / "splits.csv", RUN / "splits.csv", ["split"]),
    ]:
        pd.testing.assert_frame_equal(by_file(found, columns), by_file(stored, columns), atol=2e-3)
