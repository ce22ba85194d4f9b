"""A volume gives the same frames however it is stored, and what is ambiguous is refused by its cause."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK
import tifffile
from pydicom import uid

import capsnets
from datamodules.read.frames import MOST_SLABS, Stack
from datamodules.read.image import ImageReader, UnreadableImage
from tests.datamodules.read.test_images import dicom
from tests.helpers import ROOT, capsnets_cli, load_folder, read_csv, refusal

SPACING = 0.5, 1.0, 4.0  # along a row, down a column, and between slices
AFFINE = np.diag([-SPACING[0], -SPACING[1], SPACING[2], 1])


def body(seed=0, slices=6, has_lesion=True):
    """Hounsfield units [slices, rows, columns], from the feet up. The lesion is in slice 1, at the patient's right."""
    values = np.random.default_rng(seed).integers(-100, 0, (slices, 24, 48)).astype(np.int16)
    values[:, :2] = -1000
    values[1, 8:16, 4:20] += 300 * has_lesion
    return values


def write_nifti(path, values, turn=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(values.T, AFFINE)
    nibabel.save(image if turn is None else image.as_reoriented(np.array(turn)), path)
    return path


def write_series(folder, values, patient="a", series=None, heights=None):
    """Neither the names nor the instance numbers follow the positions."""
    folder.mkdir(parents=True, exist_ok=True)
    series, files = series or uid.generate_uid(entropy_srcs=[str(folder)]), []
    for number, place in enumerate(np.random.default_rng(0).permutation(len(values))):
        height = place * SPACING[2] if heights is None else heights[place]
        geometry = {"ImagePositionPatient": [0, 0, float(height)], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        ids = {"PatientID": patient, "SeriesInstanceUID": series, "InstanceNumber": number}
        stored = {"PixelSpacing": [SPACING[1], SPACING[0]], "RescaleSlope": 1, "RescaleIntercept": -1024}
        files.append(folder / f"{series[-4:]}-{number}.dcm")
        dicom((values[place] + 1024).astype(np.uint16), 12, **geometry, **ids, **stored)(files[-1])
    return files


def frames_of(path, series=()):
    return np.stack([frame.pixels for frame in ImageReader().scan(path, series).frames])


def test_every_format_and_orientation_gives_the_same_frames(tmp_path):
    expected = frames_of(write_nifti(tmp_path / "plain.nii", values := body()))
    assert expected.shape == (6, 24, 48, 3)
    assert expected[:, 8:16, 4:20].mean((1, 2, 3)).argmax() == 4  # from the head down, with the right on the left
    turned = write_nifti(tmp_path / "turned.nii.gz", values, [[2, -1], [0, 1], [1, -1]])
    np.testing.assert_array_equal(frames_of(turned), expected)
    image = SimpleITK.GetImageFromArray(values)
    image.SetSpacing(SPACING)
    for suffix in ".nrrd", ".mha", ".mhd":
        SimpleITK.WriteImage(image, path := tmp_path / f"itk{suffix}")
        np.testing.assert_array_equal(frames_of(path), expected)
    files = write_series(tmp_path / "series", values)
    np.testing.assert_array_equal(frames_of(files[0], files), expected)
    assert ImageReader().scan(turned).picture.size in ((24, 24), (48, 48))  # square in millimetres


def test_intensities_are_scaled_for_the_whole_volume(tmp_path):
    values = np.random.default_rng(0).integers(100, 200, (6, 24, 48)).astype(np.int16)
    values[0] *= 10
    frames = frames_of(write_nifti(tmp_path / "mr.nii", values))
    assert frames[-1].mean() > 10 * frames[0].mean()


def test_a_long_volume_becomes_a_bounded_number_of_slabs(tmp_path):
    frames = ImageReader().scan(write_nifti(tmp_path / "long.nii", body(slices=300))).frames
    assert len(frames) == MOST_SLABS
    assert sum(frame.slices for frame in frames) == 300


def test_stacks_and_clips_keep_their_pages(tmp_path):
    pages = np.random.default_rng(0).integers(256, size=(5, 24, 48), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", pages, photometric="minisblack")
    dicom(pages)(tmp_path / "clip.dcm")
    for name in "stack.tif", "clip.dcm":
        np.testing.assert_array_equal(frames_of(tmp_path / name), pages)


@pytest.mark.parametrize(
    ("heights", "cause"), [([0, 4, 8, 16, 20, 24], "a slice is missing"), ([0, 0, 4, 4, 8, 8], "so it is 4-D")]
)
def test_a_broken_series_is_refused(heights, cause, tmp_path):
    files = write_series(tmp_path, body(), heights=heights)
    with pytest.raises(UnreadableImage, match=cause):
        frames_of(files[0], files)


def test_a_4d_file_is_refused(tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.ones((8, 8, 8, 3), np.int16), AFFINE), tmp_path / "bold.nii")
    with pytest.raises(UnreadableImage, match="4-D, with 3 time points"):
        frames_of(tmp_path / "bold.nii")


def test_two_series_in_one_sample_are_refused(tmp_path):
    for number in range(4):
        for series in "1.2.3.1", "1.2.3.2":
            folder = tmp_path / "ab"[number % 2] / f"patient{number}"
            write_series(folder, body(number + int(series[-1]) * 9), f"p{number}", f"{series}.1{number}0{series[-1]}")
    with pytest.raises(ValueError, match="holds 2 DICOM series"):
        load_folder(tmp_path, sample="group")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("volumes")
    for number in range(80):
        label = ["healthy", "lesion"][number % 2]
        write_nifti(root / "data" / label / f"{number}.nii.gz", body(number, 4 + number % 5, number % 2))
    settings = "model=cnn", "model.widths=[8,8,8,16]", "model.pooling=max", "trainer.max_steps=60"
    capsnets_cli("data=folder", f"data.root={root}/data", *settings, "data.batch_size=8", f"out={root}/run")
    return root / "run"


def test_a_volume_has_one_answer_as_nifti_and_as_dicom(run, tmp_path):
    write_nifti(tmp_path / "new/scan.nii", values := body(100))
    files = write_series(tmp_path / "new/series", values)
    capsnets_cli("task=predict", f"ckpt={run}/checkpoints/best.ckpt", f"input={tmp_path}/new", f"out={tmp_path}/out")
    first, second = read_csv(tmp_path / "out/predictions.csv")
    assert first["prediction"] == second["prediction"] == "lesion"
    assert float(first["p_lesion"]) == pytest.approx(float(second["p_lesion"]), abs=1e-6)
    frames = pd.read_csv(tmp_path / "out/frames.csv")
    deciding = frames.loc[frames.groupby("sample")["share"].idxmax()]
    assert deciding["frame"].tolist() == [1, 1]
    assert deciding["path"].iloc[1] == str(files[np.random.default_rng(0).permutation(6).tolist().index(1)])
    assert "Axial slice 1 has the largest share" in (tmp_path / "out/report.html").read_text()


def test_a_checkpoint_keeps_what_was_decided_for_its_set(run):
    reader = capsnets.Predictor.load(run / "checkpoints/best.ckpt").reader
    assert (reader.grey_scale, reader.planes, reader.plane) == ("ct", 1, "axial")


def test_series_are_scored_externally_and_met_volumes_are_left_out(run, tmp_path):
    for number in range(6):
        folder = tmp_path / ["healthy", "lesion"][number % 2] / f"case{number}"
        write_series(folder, body(200 + number, has_lesion=number % 2), f"p{number}")
    met = next(row for row in read_csv(run / "splits.csv") if row["split"] == "train")
    number = int(met["path"].split("/")[-1].split(".")[0])
    write_series(tmp_path / met["label"] / "case9", body(number, 4 + number % 5, number % 2), "p9")
    result = capsnets.evaluate(capsnets.Predictor.load(run / "checkpoints/best.ckpt"), tmp_path)
    assert (result.metrics["test/images"], result.metrics["excluded_as_leaks"]) == (6, 1)
    assert result.metrics["test/macro_auroc"] == 1


def test_a_model_of_single_images_refuses_a_volume(trained, tmp_path):
    volume = write_nifti(tmp_path / "scan.nii", body())
    assert "could not be read" in refusal(
        "task=predict", f"ckpt={trained}/checkpoints/best.ckpt", f"input={volume}", f"out={tmp_path}/out"
    )
    assert "frames" in read_csv(tmp_path / "out/predictions.csv")[0]["error"]


def test_small_cubes_in_memory_are_cut_in_three_planes():
    volumes = np.random.default_rng(0).integers(256, size=(24, 18, 18, 18), dtype=np.uint8)
    predictor = capsnets.fit("cnn", (volumes, np.arange(24) % 2), max_steps=2)
    frames = predictor.predict(volumes[:2], per="frame")
    assert set(frames["plane"]) == {"axial", "coronal", "sagittal"}
    assert frames.groupby("sample")["share"].sum().tolist() == pytest.approx([1, 1])


def test_a_crop_is_cut_finely_in_its_middle_and_a_stored_model_keeps_its_frames():
    cube = np.random.default_rng(0).integers(256, size=(28, 28, 28), dtype=np.uint8)
    stored = capsnets.Predictor.load(ROOT / "tests/stored/v4-samples.ckpt")
    assert len(stored.reader.scan_of(Stack(cube)).frames) == 12
    frames = ImageReader().scan_of(Stack(cube)).frames
    assert [frame.slices for frame in frames] == [28, 10] * 3
    assert {frame.number for frame in frames} == {14}
    assert len(ImageReader(planes=3).scan_of(Stack(np.tile(cube, (1, 3, 3)))).frames) == 4 + 2 * 10  # no crop
