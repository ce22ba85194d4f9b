"""DICOM series as they are exported, and frames that are shown as single pictures are."""

import shutil

import numpy as np
import pytest

from datamodules.read.image import ImageReader, UnreadableImage
from datamodules.tables import file_table
from tests.datamodules.read.scans import AXIAL, SAGITTAL, dicom, frame_groups, head, series
from tests.datamodules.read.test_showing import place, read

SLICES = (900 * head(shape=(9, 24, 24))).astype(np.int16)


def frames_of(path, files=()):
    return np.stack([frame.pixels for frame in ImageReader().scan(path, files).frames])


def test_duplicates_and_an_odd_picture_are_left_out_and_named(tmp_path):
    clean = [series(place(tmp_path, number, ""), SLICES, SeriesInstanceUID=f"1.{number}") for number in range(5)]
    for file in clean[0]:
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    odd = [
        (SLICES[4], {"ImageOrientationPatient": SAGITTAL}),
        (SLICES[4, :9], {}),
        (SLICES[4], {"ImageType": "DERIVED"}),
    ]
    for number, (pixels, difference) in enumerate(odd, 1):
        tags = {"ImagePositionPatient": [0, 0, 8], "ImageOrientationPatient": AXIAL} | difference
        dicom(clean[number][0].with_stem("4a"), pixels, SeriesInstanceUID=f"1.{number}", **tags)
    manifest = read(tmp_path, sample="series")
    assert len(set(manifest.pictures.digests)) == 1
    assert file_table(manifest)["role"].value_counts().to_dict() == {"sample": 45, "duplicate": 9, "odd picture": 3}
    for row in range(5):
        places = manifest.frame_places(row, manifest.pictures.frame_facts(row))
        assert [place["path"].split("/")[-1][0] for place in places] == list("876543210")


def test_angled_blocks_keep_every_slice_in_order(tmp_path):
    files = []
    for at, pixels in enumerate(SLICES):
        angle = np.radians([-5, 4, 25][at // 3])
        orientation = [1, 0, 0, 0, round(np.cos(angle), 6), round(np.sin(angle), 6)]
        tags = {"ImagePositionPatient": [0, 0, 4 * at + 20 * (at // 3)], "ImageOrientationPatient": orientation}
        files.append(dicom(tmp_path / f"{at}.dcm", pixels, **tags))
    straight = series(tmp_path / "straight", SLICES)
    np.testing.assert_array_equal(frames_of(files[0], files[::-1]), frames_of(straight[0], straight))


def test_a_series_of_two_planes_is_refused_and_the_cure_works(tmp_path):
    axial, sagittal = series(tmp_path / "a", SLICES), series(tmp_path / "b", SLICES[:3], SAGITTAL)
    with pytest.raises(UnreadableImage, match="keep those of one plane"):
        frames_of(axial[0], axial + sagittal)
    assert len(frames_of(sagittal[0], sagittal)) == 3


@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize(
    "inversion",
    [{}, {"PresentationLUTShape": "INVERSE"}, {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}],
)
def test_frames_are_shown_as_single_pictures_are(tmp_path, inversion, has_positions):
    pages = np.where(SLICES > 0, SLICES, -2000).astype(np.int16)
    tags = {"Modality": "CT", "PixelPaddingValue": -2000, "WindowCenter": 200, "WindowWidth": 900, **inversion}
    rescales = [{"RescaleSlope": 1 + at / 8, "RescaleIntercept": -50 * at} for at in range(len(pages))]
    groups = {"PixelValueTransformationSequence": rescales}
    if has_positions:
        groups["PlanePositionSequence"] = [{"ImagePositionPatient": [0, 0, -4 * at]} for at in range(len(pages))]
        groups["PlaneOrientationSequence"] = [{"ImageOrientationPatient": AXIAL}] * len(pages)
    frames = frames_of(dicom(tmp_path / "all", pages, PerFrameFunctionalGroupsSequence=frame_groups(**groups), **tags))
    for frame, page, rescale in zip(frames, pages, rescales, strict=True):
        np.testing.assert_array_equal(frame, ImageReader().decode(dicom(tmp_path / "one", page, **rescale, **tags)))


def test_padding_takes_no_part_in_a_stretch(tmp_path):
    padded = series(tmp_path / "a", np.where(SLICES > 0, SLICES, -30000).astype(np.int16), PixelPaddingValue=-30000)
    frames = frames_of(padded[0], padded)[::-1]
    assert not frames[SLICES == 0].any()
    assert frames[SLICES > 0].mean() == pytest.approx(128, abs=5)


@pytest.mark.parametrize("pixels", [SLICES[4], SLICES], ids=["one frame", "a clip"])
@pytest.mark.parametrize("keyword", ["PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio"])
def test_oblong_pixels_become_square(tmp_path, pixels, keyword):
    assert ImageReader().scan(dicom(tmp_path / "a.dcm", pixels, **{keyword: [2, 1]})).picture.size == (24, 48)
