"""Exports and public layouts as they come, with all that lies beside their scans."""

import json

import numpy as np
import pandas as pd
import pytest

import capsnets
from capsnets.formats.tables import write_table
from datamodules.load.module import ImageDataModule
from datamodules.options import DataOptions
from datamodules.tables import splits_table
from tests.datamodules.discover.test_mask_uses import SHAPE, lesion, split
from tests.datamodules.discover.test_sequences import CLASSES, read, samples_of, write_series, write_volumes
from tests.datamodules.read.scans import SAGITTAL, head, nifti


def folders_of(manifest):
    return {(manifest.sequence_name(row), path.parent.name) for row, path in enumerate(manifest.paths)}


def test_localisers_are_no_sequence_and_a_header_tells_the_scan_with_contrast(tmp_path):
    for patient in range(4):
        write_series(tmp_path, patient, "SURVEY")
        write_series(tmp_path, patient, "sT1W_3D_TFE", number=2)
        write_series(tmp_path, patient, "sT1W_3D_TFE", number=3, ContrastBolusAgent="Gadovist")
    assert folders_of(read(tmp_path)) == {("t1", "SE2"), ("t1ce", "SE3")}


def test_each_exam_keeps_its_original_series_of_a_plane_whatever_that_is_called(tmp_path):
    for patient in range(6):
        first, second = ("Thorax 1.0", "Thorax 5.0") if patient % 3 else ("LUNG", "STD")
        write_series(tmp_path, patient, f"T2 {first}", 5)
        write_series(tmp_path, patient, f"T2 {second}", 6, number=2, ImageType=["DERIVED", "SECONDARY"])
        write_series(tmp_path, patient, "T2 other", number=3, orientation=SAGITTAL)
    assert folders_of(read(tmp_path)) == {("t2 axial", "SE1"), ("t2 sagittal", "SE3")}


def test_bids_is_read_without_its_time_series_and_derivatives(tmp_path):
    for patient in range(6):
        name = f"sub-{patient:02}"
        for at, end in enumerate(["run-1_T1w", "run-2_T1w", "FLAIR"]):
            nifti(tmp_path / name / "anat" / f"{name}_{end}.nii", 500 * head(10 * patient + at))
        nifti(tmp_path / name / "func" / f"{name}_task-rest_bold.nii", np.stack([head(patient)] * 9, -1))
        nifti(tmp_path / "derivatives" / name / "anat" / f"{name}_desc-preproc_T1w.nii", head(patient + 70))
    table = pd.DataFrame({"participant_id": [f"sub-{patient:02}" for patient in range(6)], "label": CLASSES * 3})
    table.to_csv(tmp_path / "participants.tsv", sep="\t", index=False)
    manifest = read(tmp_path)
    assert samples_of(manifest) == [["flair", "t1"]] * 6
    assert {path.stem[7:] for path in manifest.paths} == {"FLAIR", "run-2_T1w"}
    assert len(manifest.remarks.left_out) == 18


def test_names_that_all_patients_share_are_sequences_but_sides_are_not(tmp_path):
    phases = read(write_volumes(tmp_path / "phases", "{id}/{name}", ["pre", "art", "late"]))
    assert samples_of(phases) == [["arterial", "late", "pre"]] * 6
    assert len(read(write_volumes(tmp_path / "sides", "{id}/{name}", ["left", "right"])).leads) == 12


def write_channels(root, order, is_one_file, has_names=True):
    for patient in range(16):
        volumes = [900 * head(10 * patient + len(name), (12, 12, 4)) for name in order]
        ends = [""] if is_one_file else [f"_{number:04}" for number in range(len(order))]
        for end, voxels in zip(ends, [np.stack(volumes, -1)] if is_one_file else volumes, strict=True):
            nifti(root / "imagesTr" / f"case_{patient:02}{end}.nii", voxels)
    table = pd.DataFrame({"case": [f"case_{patient:02}" for patient in range(16)], "label": CLASSES * 8})
    table.to_csv(root / "labels.csv", index=False)
    if has_names:
        key = "modality" if is_one_file else "channel_names"
        (root / "dataset.json").write_text(json.dumps({key: dict(enumerate(order))}))
    return root


@pytest.mark.parametrize("is_one_file", [False, True])
def test_channels_go_by_their_names_in_dataset_json_and_else_by_those_of_training(tmp_path, is_one_file):
    order = ["T2", "ADC", "FLAIR"]
    root = write_channels(tmp_path / "train", order, is_one_file)
    assert samples_of(read(root, sequences=["1"])) == [["channel 1"]] * 16
    data = ImageDataModule(DataOptions(image_size=16, sequences=["t2", "adc"]), data=root)
    predictor = capsnets.fit("cnn", data, max_steps=1)
    expected = predictor.predict(root)["p_ill"].tolist()
    unnamed = write_channels(tmp_path / "unnamed", order, is_one_file, has_names=False)
    reordered = write_channels(tmp_path / "reordered", order[::-1], not is_one_file)
    for new in unnamed, reordered / "imagesTr":
        assert predictor.predict(new)["p_ill"].tolist() == pytest.approx(expected, abs=1e-6)
    assert samples_of(read(write_channels(tmp_path / "alike", ["zscore"] * 2, is_one_file)))[0][0] == "channel 0"


def test_a_table_may_have_a_column_for_each_sequence_and_one_for_masks(tmp_path):
    names = np.char.add(np.random.default_rng(0).permutation(1000)[:48].astype(str), ".nii").reshape(16, 3)
    for patient, (first, second, mask) in enumerate(names):
        nifti(tmp_path / first, 500 * head(patient, SHAPE))
        nifti(tmp_path / second, 500 * head(patient + 20, SHAPE))
        nifti(tmp_path / mask, lesion(4 + patient % 3))
    pd.DataFrame(names, columns=["T1", "T2", "mask"]).assign(label=CLASSES * 8).to_csv(tmp_path / "a.csv", index=False)
    manifest = split(tmp_path, columns={"path": ["T1", "T2"]}, masks="crop")
    found = {
        (path.name, manifest.sequence_name(row), manifest.masks[path][0].name)
        for row, path in enumerate(manifest.paths)
    }
    assert found == {(files[at], name, files[2]) for files in names for at, name in enumerate(["t1", "t2"])}
    assert {file.reason for file in manifest.remarks.left_out} == {"mask"}


def test_boxes_follow_images_that_were_reduced_after_they_were_drawn(tmp_path):
    for patient in range(16):
        nifti(tmp_path / "scans" / f"P{patient}.nii", 500 * head(patient, SHAPE))
    box = {"width": 96, "height": 48, "xmin": 8, "ymin": 8, "xmax": 48, "ymax": 20}
    table = pd.DataFrame({"file": [f"P{patient}.nii" for patient in range(16)], "label": CLASSES * 8} | box)
    table.to_csv(tmp_path / "scans/boxes.csv", index=False)
    write_table(tmp_path / "splits.csv", splits_table(first := split(tmp_path / "scans")))
    for manifest in first, split(tmp_path / "scans", csv=tmp_path / "splits.csv"):
        labels = manifest.scan_at(0).read(manifest.reader).labels
        assert labels.sum() == labels[2:12, 4:10].size == labels[2:12, 4:10].sum()


def test_a_scan_that_is_named_as_mri_is_never_shown_as_ct(tmp_path):
    for name, scale in ("t2", "percentiles"), ("scan", "ct_offset"):
        for patient in range(4):
            voxels = np.random.default_rng(patient).normal(300, 25, (32, 32, 3))
            voxels[:2], voxels[10:16, 10:16] = 0, 900
            for other in name, "t1"[: 2 * (name == "t2")]:
                nifti(tmp_path / name / CLASSES[patient % 2] / f"p{patient}_{other}.nii", voxels + len(other))
        assert read(tmp_path / name).reader.for_sequence(name).grey_scale == scale
