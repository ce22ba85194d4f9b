"""A set gets one grey scale and one plane, which its model keeps."""

import json
from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from datamodules import DataOptions
from datamodules.discover.inputs import Arrays
from datamodules.earlier.readers import reader_for
from datamodules.options import ARRAYS, READING_SETTINGS
from datamodules.pipeline import build_manifest
from datamodules.read.frames import PLANES
from datamodules.read.image import ImageReader, UnreadableImage
from tests.datamodules.read.scans import AXIAL, SAGITTAL, ct, dicom, head, nifti, series

SOFT_TISSUE = 138  # the grey of 40 HU


def read(root, **options):
    return build_manifest(DataOptions(name="folder", root=root, near_copies=False, find_groups=False, **options))


def place(root, number, suffix=".nii"):
    (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
    return root / "ab"[number % 2] / f"scan{number}{suffix}"


def write_set(root, volumes, **geometry):
    for number, voxels in enumerate(volumes):
        nifti(place(root, number), voxels, **geometry)
    return root


def centres(manifest):
    return set(manifest.pictures.images[:, 0, 16, 16].tolist())


def planes_of(manifest):
    return {PLANES[plane] for plane in manifest.pictures.frames.facts["plane"]}


def stored_reader(manifest):
    """Returns the reader that a checkpoint would rebuild."""
    stored = {name: getattr(manifest.reader, name) for name in READING_SETTINGS if name != "read_as"}
    return reader_for(DataOptions(**json.loads(json.dumps(stored))))


@pytest.mark.parametrize(
    "crops",
    [
        [ct(0), ct(1, -850), ct(2, -120), ct(3, 30)],
        [ct(0, -130), ct(1, -100), ct(2, 50), ct(3, 20)],
        [ct(0) + 1024, ct(1, -850) + 1024, ct(2, -120) + 1024, ct(3, 30) + 1024],
        [ct(0), ct(1), ct(2) + 1024, np.where(head() > 0, ct(3) + 1024, -2000).astype(np.int16)],
    ],
    ids=["with and without air", "never air", "offset", "stored both ways"],
)
def test_one_tissue_has_one_grey_in_every_ct(tmp_path, crops):
    manifest = read(write_set(tmp_path, crops))
    assert centres(manifest) == {SOFT_TISSUE}
    assert any("Hounsfield" in note for note in manifest.remarks.notes)


def test_a_crop_of_brain_and_bone_is_ct_and_a_whole_scan_without_air_is_not(tmp_path):
    crop = np.random.default_rng(0).normal(35, 12, (24, 24, 8))
    crop[:5] = np.linspace(100, 1400, 24)[:, None]
    assert read(write_set(tmp_path, [ct(), crop])).reader.grey_scale == "ct"
    with pytest.raises(ValueError, match=r"mixes grey scales.*If all are CT, pass data.grey_scale=ct"):
        read(write_set(tmp_path, [ct(), crop], spacing=(10, 10, 30)))
    assert read(tmp_path, grey_scale="ct").pictures.images[0, 0, 16, 16] == SOFT_TISSUE


def test_resampled_mri_is_not_ct(tmp_path):
    rng = np.random.default_rng(0)
    scans = [ndimage.shift(10_000 * head(seed), rng.random(3)) for seed in range(6)]
    assert min(scan.min() for scan in scans) < -900
    manifest = read(write_set(tmp_path, scans))
    assert manifest.reader.grey_scale == "percentiles"
    assert (manifest.pictures.frames.pixels[:] == 255).mean() < 0.01


def test_a_mixed_set_stops_and_its_cure_works(tmp_path):
    write_set(tmp_path, [ct(0), ct(1), ct(2), 700 * head()])
    with pytest.raises(ValueError, match=r"mixes grey scales.*scan3.nii.*data.grey_scale=percentiles"):
        read(tmp_path)
    assert read(tmp_path, grey_scale="percentiles").pictures.images.std((1, 2, 3)).min() > 30


@pytest.mark.parametrize(
    ("whites", "scale", "limits"),
    [((255, 120), "fixed", [0, 255]), ((3, 1), "fixed", [0, 3]), ((255, 900), "percentiles", [])],
)
def test_scaled_values_keep_their_scale_only_if_all_have_it(tmp_path, whites, scale, limits):
    reader = read(write_set(tmp_path, [np.rint(white * head()).astype(np.int16) for white in whites])).reader
    assert (reader.grey_scale, reader.grey_range) == (scale, limits)


def test_tiny_fractions_are_not_black_and_a_fixed_scale_keeps_brightness(tmp_path):
    write_set(tmp_path, [0.003 * head(), 0.0015 * head()])
    assert read(tmp_path).pictures.images.max((1, 2, 3)).min() > 200
    bright, dim = read(tmp_path, grey_scale="fixed").pictures.images.mean((1, 2, 3))
    assert bright == pytest.approx(2 * dim, rel=0.02)


def test_a_new_scan_is_read_as_the_set_was_or_refused(tmp_path):
    reader = stored_reader(manifest := read(write_set(tmp_path / "set", [ct(0), ct(1)])))
    assert reader == manifest.reader
    assert "axial" in reader.description
    airless = reader.scan(nifti(tmp_path / "new.nii", ct(2, 60), (1, 1, 1)))
    assert airless.picture.getpixel((12, 12))[0] == SOFT_TISSUE
    mri = 9000 * head()
    mri[0, 0, 0] = -950
    with pytest.raises(UnreadableImage, match="Hounsfield"):
        reader.scan(nifti(tmp_path / "mri.nii", mri))


def test_headers_come_before_values(tmp_path):
    tags = {"RescaleSlope": 1, "RescaleIntercept": 0, "WindowCenter": 40.5, "WindowWidth": 101}
    for number in range(2):
        series(place(tmp_path / "ct", number, ""), ct(number, 50).T, Modality="CT", **tags)
        series(place(tmp_path / "mr", number, ""), ct(number).T, Modality="MR", **tags)
    assert read(tmp_path / "mr", sample="series").reader.grey_scale == "percentiles"
    windowed = read(tmp_path / "ct", sample="series")
    assert (windowed.reader.grey_range, centres(windowed)) == ([-10, 90], {128})
    assert centres(read(tmp_path / "ct", sample="series", grey_scale="ct")) == {SOFT_TISSUE}


def test_a_warm_cache_decides_without_reading(tmp_path):
    first = read(write_set(tmp_path, [ct(0), ct(1, 30)]))
    with mock.patch.object(ImageReader, "scan", side_effect=AssertionError):
        second = read(tmp_path)
    assert (second.reader, second.remarks.notes) == (first.reader, first.remarks.notes)


def test_the_number_of_slices_does_not_pick_the_plane(tmp_path):
    scans = [900 * head(0, (slices, 66, 66)) for slices in (32, 46)]
    assert planes_of(read(write_set(tmp_path / "nifti", scans, spacing=(1, 1, 1)))) == {"axial"}
    assert planes_of(read(tmp_path / "nifti", plane="coronal")) == {"coronal"}
    for number, orientation in enumerate([SAGITTAL, SAGITTAL, AXIAL]):
        series(place(tmp_path / "dicom", number, ""), scans[0].astype(np.int16), orientation, step=1)
    assert planes_of(read(tmp_path / "dicom", sample="series")) == {"sagittal"}


def test_thick_slices_are_never_cut_across_by_default(tmp_path):
    nifti(place(tmp_path, 0), 900 * head(0), (1, 1, 4))
    nifti(place(tmp_path, 1), 900 * head(1).T, (4, 1, 1))
    manifest = read(tmp_path)
    assert (manifest.reader.plane, manifest.frame_counts.tolist()) == ("acquired", [8, 8])


@pytest.mark.parametrize(("sides", "planes"), [((64, 64, 66), 3), ((64, 66, 66), 1)])
def test_most_volumes_decide_the_number_of_planes(tmp_path, sides, planes):
    manifest = read(write_set(tmp_path, [900 * head(0, (side, 50, 50)) for side in sides], spacing=(1, 1, 1)))
    assert len(planes_of(manifest)) == manifest.reader.planes == planes
    assert len(set(manifest.frame_counts)) == 1


def test_arrays_and_npz_files_get_one_scale_too(tmp_path):
    crops, labels = np.stack([ct(0).T, ct(1, -850).T, ct(2, 30).T, ct(3, 50).T]), np.arange(4) % 2
    assert centres(build_manifest(DataOptions(name=ARRAYS), Arrays((crops, labels)))) == {SOFT_TISSUE}
    for name, images in ("volumes", crops), ("slices", crops[:, 4]):
        np.savez(tmp_path / f"{name}.npz", train_images=images, train_labels=labels)
        manifest = build_manifest(DataOptions(name="folder", root=tmp_path / f"{name}.npz"))
        assert (centres(manifest), manifest.reader.grey_scale) == ({SOFT_TISSUE}, "ct")


def test_the_window_applies_to_every_deep_image(tmp_path):
    pixels = np.full((24, 24), 1100, np.uint16)
    Image.fromarray(pixels).save(place(tmp_path, 0, ".png"))
    tifffile.imwrite(place(tmp_path, 1, ".tif"), pixels.astype(np.float32))
    dicom(place(tmp_path, 2, ".dcm"), pixels // 2, RescaleSlope=2, RescaleIntercept=0, WindowCenter=5, WindowWidth=9)
    dicom(place(tmp_path, 3, ".dcm"), np.stack([pixels] * 3), WindowCenter=5, WindowWidth=9)
    nifti(place(tmp_path, 4), np.dstack([pixels] * 4))
    window = {"window": [1000, 1255]}
    assert centres(read(tmp_path, **window)) == {100}
    np.savez(arrays := tmp_path / "set.npz", train_images=[pixels] * 2, train_labels=[0, 1])
    assert centres(build_manifest(DataOptions(name="folder", root=arrays, **window))) == {100}
    assert centres(build_manifest(DataOptions(name=ARRAYS, **window), Arrays(([pixels] * 2, [0, 1])))) == {100}


@pytest.mark.parametrize("option", [{"window": [0, 9]}, {"planes": 3}, {"plane": "axial"}, {"grey_scale": "ct"}])
def test_an_option_that_would_do_nothing_is_refused_unless_a_model_brings_it(tmp_path, option):
    for number in range(2):
        Image.new("L", (8, 8), 50 * number).save(place(tmp_path, number, ".png"))
    for options in {"name": "folder", "root": tmp_path}, {"name": "digits"}:
        with pytest.raises(ValueError, match=f"Leave out data.{next(iter(option))}:"):
            build_manifest(DataOptions(**options, **option))
    assert len(build_manifest(DataOptions(**option).for_other_images(name="folder", root=tmp_path))) == 2
