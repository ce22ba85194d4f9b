"""Series, sequences and stacks of pictures become samples, in training and in prediction alike."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import capsnets
from capsnets.formats.tables import write_table
from datamodules.load.module import ImageDataModule
from datamodules.load.stream import as_batch, read_sample
from datamodules.load.subset import Subset
from datamodules.options import DataOptions
from datamodules.pipeline import build_split_manifest
from datamodules.sequence_names import naming_of
from datamodules.tables import splits_table
from tests.datamodules.read.scans import SAGITTAL, dicom, head, nifti, series

CLASSES = "ill", "well"


def read(root, **options):
    return ImageDataModule(DataOptions(name="folder", root=root, image_size=16, **options)).read()


def samples_of(manifest):
    return [[manifest.sequence_name(row) for row in rows] for rows in manifest.members.values()]


def write_volumes(root, form, names, patients=range(6)):
    for patient in patients:
        for at, name in enumerate(names):
            path = form.format(id=f"P{patient:02}", name=name, number=patient + at)
            nifti(root / CLASSES[patient % 2] / f"{path}.nii.gz", 500 * head(10 * patient + at, (12, 12, 4)))
    return root


def write_series(root, patient, description, slices=4, number=1, **header):
    voxels = (500 * head(10 * patient + number, (12, 12, slices + 2))).astype(np.uint16).T[1:-1]
    ids = {"PatientID": f"id{patient}", "StudyInstanceUID": f"1.2.{patient + 1}", "Modality": "MR"}
    folder = root / CLASSES[patient % 2] / f"P{patient:02}" / f"SE{number}"
    return series(folder, voxels, SeriesDescription=description, SeriesNumber=number, **ids | header)


def write_pacs(root, patients=range(6)):
    for patient in patients:
        write_series(root, patient, ["Ax T1 SE", "t1_se_tra", "T1W_TSE"][patient % 3])
        write_series(root, patient, ["AX T2 FLAIR", "t2_tirm_tra_dark-fluid"][patient % 2], number=2)
        write_series(root, patient, "3-plane localizer", number=3)
        if patient == 0:
            write_series(root, patient, "ep2d_perf", number=4)
    return root


def write_slices(root, is_continuous=True, patients=6):
    axes = np.meshgrid(*[np.linspace(-1, 1, 24)] * 2)
    for patient in range(patients):
        (folder := root / CLASSES[patient % 2] / f"patient_{patient:02}").mkdir(parents=True)
        rng = np.random.default_rng(patient)
        for number, place in enumerate(np.linspace(-0.7, 0.7, 12), 1):
            place = place if is_continuous else rng.uniform(-0.7, 0.7)
            pixels = 200 * np.exp(-8 * ((axes[0] - place) ** 2 + axes[1] ** 2)) + 40 * rng.random((24, 24))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"scan_{number}.tif")
    return root


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("t1", ["T1", "t1n", "T1w", "t1_mprage_sag", "Ax T1 PRE", "T1 non contrast"]),
        ("t1ce", ["t1ce", "T1c", "T1Gd", "AX T1 +C", "t1_se_tra_post", "T1wCE", "ce-gad_T1w"]),
        ("flair", ["FLAIR", "t2f", "Ax T2 FLAIR", "t2_tirm_tra_dark-fluid"]),
        ("adc", ["ADC", "ep2d_diff_3scan_trace_ADC"]),
        ("", ["t10", "sedated", "pt1"]),
    ],
)
def test_the_usual_spellings_are_one_sequence(name, spellings):
    assert {naming_of(spelling, is_volume=True).usual for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("form", "names", "expected"),
    [
        ("{id}/{id}_{name}", ["flair", "t1", "t1ce", "t2"], ["flair", "t1", "t1ce", "t2"]),
        ("{id}-000-{name}", ["t1n", "t1c", "t2f"], ["flair", "t1", "t1ce"]),
        ("{id}_{name}", ["0000", "0001"], ["channel 0", "channel 1"]),
        ("{name}/{id}", ["T1", "T2"], ["t1", "t2"]),
        ("{id}/{id}_{name}", ["ED", "ES"], ["ed", "es"]),
        ("{id}/{name}_{number}", ["t1_mprage_sag", "t2_tse_tra"], ["t1", "t2"]),
        ("sub-{id}/anat/sub-{id}_{name}", ["acq-fast_T1w", "FLAIR"], ["flair", "t1"]),
    ],
)
def test_the_sequences_of_a_patient_are_one_sample(tmp_path, form, names, expected):
    assert samples_of(read(write_volumes(tmp_path, form, names))) == [expected] * 6


def test_channels_along_the_fourth_axis_are_sequences(tmp_path):
    for patient in range(6):
        voxels = np.stack([head(patient, (12, 12, 4)), 900 * head(patient + 9, (12, 12, 4))], -1)
        nifti(tmp_path / CLASSES[patient % 2] / f"P{patient}.nii.gz", voxels)
    both, second = read(tmp_path), read(tmp_path, sequences=["1"])
    assert samples_of(both) == [["channel 0", "channel 1"]] * 6
    assert np.array_equal(second.pictures.digests, both.pictures.digests[1::2])
    assert len(set(both.pictures.digests)) == 12


def test_sequences_are_chosen_by_name_and_other_words_need_asking_for(tmp_path):
    root = write_volumes(tmp_path / "usual", "{id}_{name}", ["t1", "t1ce", "t2"])
    assert samples_of(read(root, sequences=["T2", "T1w"])) == [["t1", "t2"]] * 6
    assert len(read(root, sample="none").leads) == 18
    with pytest.raises(ValueError, match=r"No scan fits 'adc'.*t1 \(6\), t1ce \(6\), t2 \(6\)"):
        read(root, sequences=["adc"])
    root = write_volumes(tmp_path / "other", "{id}_{name}", ["rest", "stress"])
    assert len(read(root).leads) == 12
    assert samples_of(read(root, sequences=["rest", "stress"])) == [["rest", "stress"]] * 6
    with pytest.raises(ValueError, match=r"Leave data.sequences out"):
        ImageDataModule(DataOptions(sequences=["t1"])).read()


def test_sequences_that_are_the_classes_or_other_patients_stay_apart(tmp_path):
    rows = []
    for number in range(6):
        for name in "t1", "t2":
            nifti(tmp_path / name / f"{number}.nii", 500 * head(len(rows), (12, 12, 4)))
            rows.append({"file": f"{name}/{number}.nii", "label": CLASSES[number % 2], "patient": f"P{len(rows)}"})
    assert len(read(tmp_path).leads) == 12
    pd.DataFrame(rows).to_csv(tmp_path / "labels.csv", index=False)
    assert len(read(tmp_path).leads) == 12


def test_a_sequence_may_be_missing_unless_that_gives_the_label_away(tmp_path):
    options = DataOptions(name="folder", root=write_volumes(tmp_path, "{id}_{name}", ["t1", "t2"], range(30)))
    (tmp_path / "ill/P00_t2.nii.gz").unlink()
    assert sorted(samples_of(build_split_manifest(options)))[:2] == [["t1"], ["t1", "t2"]]
    for patient in range(2, 28, 2):
        (tmp_path / f"ill/P{patient:02}_t2.nii.gz").unlink()
    with pytest.raises(ValueError, match=r"Having the sequence t2 gives the label away.*data.sequences=\[t1\]"):
        build_split_manifest(options)


def test_a_pacs_export_is_read_by_series_and_lists_them(tmp_path):
    write_series(write_pacs(tmp_path), 1, "T1 repeat", slices=5, number=5)
    manifest = read(tmp_path)
    assert samples_of(manifest) == [["flair", "t1"]] * 6
    assert sorted(manifest.frame_counts[manifest.leads]) == [8] * 5 + [9]
    left_out = pd.DataFrame(manifest.remarks.left_out)["reason"].value_counts().to_dict()
    assert left_out == {"scout view": 24, "other sequence": 8}
    found = capsnets.inspect(tmp_path, sequences="perf")
    assert found.sequences.set_index("name")["patients"].to_dict() == {"flair": 6, "t1": 6, "ep2d perf": 1}
    assert set(found.manifest["sequence"]) == {"perf", ""}
    assert len(read(tmp_path, sample="series").leads) == 14


def test_one_contrast_in_two_planes_is_two_sequences(tmp_path):
    for patient in range(6):
        write_series(tmp_path, patient, ["T2 TSE", "t2w"][patient % 2])
        write_series(tmp_path, patient, ["T2 TSE", "t2w"][patient % 2], number=2, orientation=SAGITTAL)
    assert samples_of(read(tmp_path)) == [["t2 axial", "t2 sagittal"]] * 6


def test_series_with_nothing_in_common_ask_for_a_choice(tmp_path):
    for patient in range(6):
        for number, word in enumerate(["early", "late"]):
            write_series(tmp_path, patient, f"protocol {patient} {word}", number=number)
    with pytest.raises(ValueError, match="Choose by a part of their names"):
        read(tmp_path)
    assert samples_of(read(tmp_path, sequences=["early", "late"])) == [["early", "late"]] * 6


def test_labels_of_single_slices_and_key_slices_keep_their_slices(tmp_path):
    files = [file for patient in range(6) for file in write_series(tmp_path, patient, f"protocol {patient}")]
    assert len(read(tmp_path).leads) == 6
    table = pd.DataFrame({"file": files, "label": ["ill", "well", "well", "well"] * 6})
    table.to_csv(tmp_path / "labels.csv", index=False)
    assert len(read(tmp_path).leads) == 24
    for file in tmp_path / "labels.csv", *files[1::4]:
        file.unlink()
    assert len(read(tmp_path).leads) == 18


def test_two_views_of_each_side_are_one_sample(tmp_path):
    for patient in range(6):
        for at, (side, view) in enumerate([("L", "CC"), ("L", "MLO"), ("R", "CC"), ("R", "MLO")]):
            pixels = (500 * head(4 * patient + at)[..., 4]).astype(np.uint16)
            header = {"PatientID": f"id{patient}", "ImageLaterality": side, "ViewPosition": view}
            dicom(tmp_path / CLASSES[patient % 2] / f"P{patient}/{at}.dcm", pixels, **header)
    assert samples_of(read(tmp_path)) == [["cc", "mlo"]] * 12


def test_numbered_pictures_are_a_stack_only_if_neighbours_look_alike(tmp_path):
    manifest = read(write_slices(tmp_path / "slices"))
    for rows in manifest.members.values():
        assert [manifest.paths[row].stem for row in rows] == [f"scan_{number}" for number in range(1, 13)]
    assert np.allclose(Subset.of(manifest, None).take(slice(1)).positions, (np.arange(12) + 0.5) / 12)
    assert not read(tmp_path / "slices", sample="none").has_frames
    assert not read(tmp_path / "slices", read_as=6).has_frames
    assert not read(write_slices(tmp_path / "photographs", is_continuous=False)).has_frames


@pytest.mark.parametrize("write", [write_pacs, write_slices])
def test_a_runs_table_gives_the_same_samples_again(tmp_path, write):
    root = write(tmp_path / "scans", range(16) if write is write_pacs else True, *[16] * (write is write_slices))
    first = build_split_manifest(options := DataOptions(name="folder", root=root, image_size=16))
    write_table(tmp_path / "splits.csv", splits_table(first))
    again = build_split_manifest(options.with_splits_file(tmp_path / "splits.csv"))
    assert (again.fingerprint, again.sequences) == (first.fingerprint, first.sequences)
    batches = [Subset.of(manifest, "test").take(slice(None)) for manifest in (first, again)]
    for name in "sequences", "positions", "pixels":
        assert np.array_equal(*(getattr(batch, name) for batch in batches))


def test_a_model_numbers_new_scans_by_its_own_list(tmp_path):
    root = write_volumes(tmp_path / "scans", "{id}/{id}_{name}", ["t1", "t2", "flair"], range(16))
    data = ImageDataModule(DataOptions(image_size=16, sequences=["T2", "T1"]), data=root)
    capsnets.fit("cnn", data, max_steps=1).save(tmp_path / "model.ckpt")
    predictor = capsnets.Predictor.load(tmp_path / "model.ckpt")
    tested = capsnets.evaluate(predictor, data).predictions.set_index("sample")
    predicted = predictor.predict(root).set_index("sample")
    assert len(predicted) == 16
    assert np.allclose(predicted.loc[tested.index, "p_ill"], tested["p_ill"], atol=1e-5)

    write_series(tmp_path / "new", 0, "Ax T2 FSE")
    write_series(tmp_path / "new", 0, "T1 +C", number=2)
    manifest, (lead,) = predictor.find_samples(tmp_path / "new")
    batch = as_batch([read_sample(manifest, lead, *predictor.input)])
    assert batch.sequences.tolist() == [1] * 4
    assert batch.keeping([np.array([0, 3])]).positions.tolist() == [0.125, 0.875]
    with pytest.raises(ValueError, match="The model takes the sequences t1, t2, and these scans have: flair"):
        predictor.predict(root / "ill/P00/P00_flair.nii.gz")


def test_numbered_pictures_of_several_patients_never_become_one_sample(tmp_path):
    root = write_slices(tmp_path / "scans", patients=16)
    predictor = capsnets.fit("cnn", ImageDataModule(DataOptions(image_size=16), data=root), max_steps=1)
    patients = [[folder / f"scan_{number}.tif" for number in range(1, 13)] for folder in sorted(root.glob("ill/*"))]

    def export(folder, files):
        (folder := tmp_path / folder).mkdir(parents=True)
        for number, file in enumerate(files):
            shutil.copy(file, folder / f"IMG_{number:04}.tif")
        return folder

    three = [file for files in patients[:3] for file in files]
    unrelated = [patients[at][number] for at, number in enumerate([0, 11, 3, 8, 1, 10, 2, 7])]
    for name, files, why in ("new", three[:14], "id"), ("day2", three, "up to 36"), ("day3", unrelated, "look alike"):
        with pytest.raises(ValueError, match=f"may be of several patients: .*{why}"):
            predictor.predict(export(name, files))
    for name in CLASSES:
        export(f"site/{name}", three)
    with pytest.raises(ValueError, match="may be of several patients"):
        capsnets.evaluate(predictor, tmp_path / "site")

    expected = predictor.predict(root / "ill")["p_ill"][:3].tolist()
    assert predictor.predict(export("P7", patients[0]))["p_ill"].tolist() == pytest.approx(expected[:1], abs=1e-5)
    for name, files in zip(["Adams", "Baker", "Clark"], patients, strict=False):
        export(f"named/{name}", files)
    table = pd.DataFrame({"file": sorted((tmp_path / "day2").iterdir()), "patient": np.repeat(["a", "b", "c"], 12)})
    for new in tmp_path / "named", table:
        assert predictor.predict(new)["p_ill"].tolist() == pytest.approx(expected, abs=1e-5)
