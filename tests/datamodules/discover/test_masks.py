"""Label maps are known by their values and by the scans that they fit, under any name."""

import zlib

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from datamodules import DataOptions
from datamodules.discover.contents import survey
from datamodules.discover.inputs import labelled_input
from datamodules.discover.listing import FileRow
from datamodules.discover.series import join_series
from datamodules.pipeline import build_split_manifest
from tests.datamodules.read.scans import series

CASES = [(["benign", "normal"][n % 2], n) for n in range(1, 13)]


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 3:
        nibabel.save(nibabel.Nifti1Image(values.astype(np.int16), np.diag([1.0, 1, 4, 1])), path)
    else:
        Image.fromarray(values.astype(np.uint8)).save(path)
    return path


def shape_for(path, side):
    return (side, side, 6) if ".nii" in path.name else (side, side)


def write_scan(path, side=48):
    """Tissue lies in the middle of a large black background."""
    shape = shape_for(path, side)
    tissue = gaussian_filter(np.random.default_rng(zlib.crc32(str(path.parts[-3:]).encode())).normal(size=shape), 0.7)
    values = np.zeros(shape)
    values[8:-8, 8:-8] = (120 + 40 * tissue / tissue.std()).clip(1, 255)[8:-8, 8:-8]
    return save(path, values)


def write_map(path, n, labels=(255,), side=48):
    values = np.zeros(shape_for(path, side))
    for at, label in enumerate(labels):
        values[5 + n + 9 * at : 14 + n + 9 * at, 7 : 22 + n] = label
    return save(path, values)


@pytest.mark.parametrize(
    ("scans", "mask", "labels"),
    [
        (["{c}/X{n}/X{n}_t1.nii.gz", "{c}/X{n}/X{n}_flair.nii.gz"], "{c}/X{n}/X{n}_seg.nii.gz", (1, 2, 4)),
        (["{c}/{n}/t1.nii", "{c}/{n}/t2.nii"], "{c}/{n}/Umriss.nii", (1,)),
        (["{c}/{name}/imaging.nii.gz"], "{c}/{name}/aggregated.nii.gz", (1, 2)),
        (["imagesTr/la_{n:03}_0000.nii.gz", "imagesTr/la_{n:03}_0001.nii.gz"], "labelsTr/la_{n:03}.nii.gz", (1,)),
        (["{c}/volume-{n}.nii"], "{c}/tumour-{n:03}.nii", (1,)),
        (["{c}/{n}_0.nii", "{c}/{n}_1.nii"], "{c}/{n}_2.nii", (1,)),
        (["Images/{c}/{n}.png"], "Contours/{c}/{n}.png", (1,)),
        (["{c}/{name}.png"], "drawn/{name}.bmp", (255,)),
        (["{c}/{n}.jpg"], "{c}/{n}_expert.jpg", (255,)),
        (["{c}/{n}.jpg"], "{c}/outlines/{n}.jpg", (128, 255)),
        (["{c}/p{n}_{m}.png"], "{c}/p{n}_{m}_roi1.png", (60, 120, 180)),
        (["{c}/img_{n:03}.png"], "{c}/rater2_{n:03}.png", (255,)),
        (["{c}/{n}.png"], "truth/{n}/lesion.png", (255,)),
        (["Task1-2_Input/ISIC_{n:07}.jpg"], "Task1_Truth/ISIC_{n:07}_border.png", (255,)),
    ],
)
def test_a_mask_is_recorded_with_its_scans(tmp_path, scans, mask, labels):
    expected = {}
    for c, n in CASES:
        fields = {"c": c, "n": n, "m": 13 - n, "name": "Ko" + "bdfgklmnprstv"[n] + "ic"}
        path = write_map(tmp_path / mask.format(**fields), n, labels if c == "benign" else ())
        expected |= {write_scan(tmp_path / scan.format(**fields)): [path] for scan in scans}
    contents = survey(tmp_path)
    assert (set(contents.images), contents.masks) == (set(expected), expected)


def test_masks_reach_the_manifest_at_another_size_and_several_to_a_scan(tmp_path):
    for c, n in CASES:
        write_scan(tmp_path / f"{c}/case{n}.png")
        write_map(tmp_path / f"{c}/case{n}_tumor.png", n, side=64)
    other = write_map(tmp_path / "normal/case3_other1.png", 3)
    manifest = build_split_manifest(DataOptions(name="folder", root=tmp_path))
    assert len(manifest) == len(manifest.masks) == 12
    assert set(manifest.masks[other.with_name("case3.png")]) == {other, other.with_name("case3_tumor.png")}


@pytest.mark.parametrize("suffix", ["png", "jpg", "nii.gz"])
def test_shapes_with_no_scans_are_data(tmp_path, suffix):
    for c, n in CASES * 2:
        write_map(tmp_path / f"{c}/{n // 2}.{suffix}", n)
    assert len(build_split_manifest(DataOptions(name="folder", root=tmp_path, near_copies=False))) == 12


def test_a_name_does_not_make_a_mask_of_a_scan_or_of_an_empty_slice(tmp_path):
    paths = [write_scan(tmp_path / f"segmentation/{n}{end}.png") for n in range(6) for end in ("", "_mask")]
    paths += [write_scan(tmp_path / f"stack/p{n}_{i}.png") for n in range(6) for i in (1, 2)]
    paths += [write_map(tmp_path / f"stack/p{n}_0.png", n, ()) for n in range(6)]
    assert set(survey(tmp_path).images) == set(paths)


@pytest.mark.parametrize("suffix", ["png", "nii.gz"])
def test_label_maps_that_fit_no_scan_stop_the_run(tmp_path, suffix):
    for c, n in CASES:
        write_scan(tmp_path / f"{c}/{n}.{suffix}")
        write_map(tmp_path / f"{c}/{100 + n}.{suffix}", n)
    with pytest.raises(ValueError, match=r"label maps, among real scans.*data\.class_level"):
        build_split_manifest(DataOptions(name="folder", root=tmp_path))
    assert len(build_split_manifest(DataOptions(name="folder", root=tmp_path, class_level=1, near_copies=False))) == 24
    for c, n in CASES:
        (tmp_path / f"{c}/{100 + n}.{suffix}").rename(tmp_path / f"{c}/{n}_mask.{suffix}")
    assert len(build_split_manifest(DataOptions(name="folder", root=tmp_path))) == 12


def test_a_mask_whose_slice_is_gone_belongs_to_no_other(tmp_path):
    names = [f"p{n // 4}_{n % 4}" for n in range(12)]
    masks = {write_scan(tmp_path / f"{name}.png"): [write_map(tmp_path / f"{name}_gt.png", 1)] for name in names}
    (gone := tmp_path / "p1_2.png").unlink()
    del masks[gone]
    contents = survey(tmp_path)
    assert (set(contents.images), contents.masks) == (set(masks), masks)


def test_a_dataframes_root_is_that_of_its_scans(tmp_path):
    masks = [write_map(tmp_path / "outlines" / f"{n}.png", n) for _, n in CASES]
    scans = [write_scan(tmp_path / "scans" / f"{n}.png") for _, n in CASES]
    options, _ = labelled_input(DataOptions(), pd.DataFrame({"a": masks, "b": scans, "label": [c for c, _ in CASES]}))
    assert list(build_split_manifest(options).paths) == scans


def test_a_series_has_the_masks_of_all_its_slices(tmp_path):
    files = series(tmp_path / "P1", np.ones((3, 8, 8), np.uint16))
    rows = [FileRow(file, "ill", masks=[file.with_suffix(".png")]) for file in files]
    (joined,) = join_series(rows, DataOptions(sample="series"))
    assert joined.masks == [file.with_suffix(".png") for file in files]


def test_the_number_of_a_class_is_not_that_of_a_patient(tmp_path):
    folders = [tmp_path / str(1 - n % 2) / f"{n:03}" for n in range(8)]
    truth = {write_scan(folder / "1.png"): [write_map(folder / "gt" / "1.png", 3)] for folder in folders}
    assert survey(tmp_path).masks == truth
