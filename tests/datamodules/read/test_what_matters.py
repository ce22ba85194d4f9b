"""What a diagnosis rests on survives reading: a set's detail, contrast, uptake and size."""

import tracemalloc

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from datamodules import DataOptions
from datamodules.discover.inputs import Precedent
from datamodules.earlier.readers import reader_for
from datamodules.load.stream import read_sample
from datamodules.pipeline import build_manifest
from datamodules.read.decoded import decode_once
from datamodules.read.image import ImageReader, UnreadableImage
from datamodules.read.unread import as_scan
from datamodules.read.volumes import channel_count
from tests.datamodules.read.scans import PET, ct, dicom, head, nifti, series
from tests.datamodules.read.test_showing import place, read, stored_reader, write_set


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width), dtype=np.uint8))


def square(reader, image, size=48):
    scan = reader.scan(image) if hasattr(image, "suffix") else as_scan(image, reader)
    return np.stack(list(reader.squares(scan, size))).astype(int)


def write_pictures(root, shapes):
    for number, shape in enumerate(shapes):
        noise(*shape, number).save(place(root, number, ".png"))
    return root


@pytest.mark.parametrize(("mode", "stored"), [("pad", (16, 12)), ("stretch", (16, 16))])
def test_a_sharper_export_looks_as_its_small_copy_does(tmp_path, mode, stored):
    manifest = read(write_pictures(tmp_path / "set", [stored] * 2), image_size=48, resize=mode)
    reader, sharp = stored_reader(manifest), noise(64, 48)
    sharp.save(path := tmp_path / "sharp.png")
    expected = square(ImageReader(resize=mode), sharp.resize(stored, Image.Resampling.LANCZOS))
    for image in path, sharp, np.asarray(sharp), np.asarray(sharp) / 255:
        np.testing.assert_array_equal(square(reader, image), expected)
    np.testing.assert_array_equal(square(reader, expected[0].astype(np.uint8)), expected)  # as a loader gives it
    assert square(reader, noise(48, 48)).std() < 0.5 * np.std(noise(48, 48))


def test_a_set_that_was_squashed_to_squares_gets_no_margins_in_new_images(tmp_path):
    manifest = read(write_pictures(tmp_path, [(16, 16)] * 20), image_size=48)
    sharp = noise(64, 48)
    expected = square(ImageReader(), sharp.resize((16, 16), Image.Resampling.LANCZOS))
    np.testing.assert_array_equal(square(stored_reader(manifest), sharp), expected)
    for options in {"resize": "pad"}, {"read_as": 6}:
        padded = read(tmp_path, image_size=48, **options)
        assert padded.reader.resize == "pad"
        np.testing.assert_array_equal(padded.pictures.images, manifest.pictures.images)
    for number in range(20):
        noise(16, 10, number).crop((0, -3, 16, 13)).save(place(tmp_path, number, ".png"))
    assert read(tmp_path).reader.resize == "pad"


def test_training_pictures_keep_their_pixels_but_for_a_few_far_sharper_ones(tmp_path):
    write_pictures(tmp_path, [(14 + number % 4, 12) for number in range(19)] + [(68, 48)])
    manifest, earlier = (read(tmp_path, image_size=48, read_as=version) for version in (None, 6))
    assert (manifest.reader.detail, list(earlier.reader.detail)) == ([17, 17], [])
    changed = (manifest.pictures.images != earlier.pictures.images).any((1, 2, 3))
    assert [manifest.paths[row].name for row in np.flatnonzero(changed)] == ["scan19.png"]
    for path, pixels in zip(manifest.paths, manifest.pictures.images, strict=True):
        np.testing.assert_array_equal(square(stored_reader(manifest), path)[0], pixels)
    assert not read(tmp_path, image_size=8).reader.detail


def test_finer_voxels_are_brought_down_too(tmp_path):
    reader = read(write_set(tmp_path / "set", [900 * head(0), 900 * head(1)]), image_size=48).reader
    fine = nifti(tmp_path / "fine.nii", 900 * head(0, (96, 96, 8)), (0.25, 0.25, 4))
    steps = [np.abs(np.diff(square(one, fine)[4, 0, 16:32, 16:32])).mean() for one in (reader, ImageReader())]
    assert steps[0] < 0.5 * steps[1]


def test_blood_stands_out_from_brain_with_any_header_or_none(tmp_path):
    voxels = np.where(head(shape=(32, 32, 8)) > 0, 32, -1000).astype(np.int16)
    voxels[10:16, 10:22] = 65
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": 0}
    for number in range(2):
        nifti(place(tmp_path / "nifti", number), voxels)
        series(place(tmp_path / "same", number, ""), voxels.T, WindowCenter=40, WindowWidth=80, **tags)
        series(place(tmp_path / "differ", number, ""), voxels.T, WindowCenter=35 + number, WindowWidth=80, **tags)
    for name in "nifti", "same", "differ":
        pixels = read(tmp_path / name, sample=None if name == "nifti" else "series").pictures.images
        assert np.ptp(pixels[0, :, 16, 11:21], axis=1).max() > 100


def pet(suv, seed=0):
    voxels = np.where(head(shape=(48, 48, 32)) > 0, np.random.default_rng(seed).normal(1, 0.1, (48, 48, 32)), 0)
    voxels[22:25, 22:25, 15:17] = suv
    return voxels


@pytest.mark.parametrize("kind", ["suv", "becquerels", "dicom"])
def test_lesions_of_different_uptake_have_different_greys(tmp_path, kind):
    for number, suv in enumerate([3, 15]):
        if kind == "dicom":
            series(place(tmp_path, number, ""), (100 * pet(suv)).T.astype(np.uint16), **PET)
        else:
            nifti(place(tmp_path, number), pet(suv) * (1 if kind == "suv" else 3000 * (number + 1)))
    manifest = read(tmp_path, image_size=48, sample="series" if kind == "dicom" else None)
    pixels = manifest.pictures.images[:, 0].astype(int)
    (faint, hot), tissue = pixels.max((1, 2)), np.median(pixels[:, 16:32, 16:32], (1, 2))
    assert tissue[0] == pytest.approx(tissue[1], abs=1)
    assert min(tissue[0], faint - tissue[0], hot - faint) > 50
    assert hot < 255
    assert stored_reader(manifest) == manifest.reader


def test_a_pet_header_gives_the_suv_also_of_one_slice(tmp_path):
    files = series(tmp_path / "series", (200 * pet(3)).T.astype(np.uint16), **PET)
    assert ImageReader().scan(files[0], files).evidence.values.to_uptake == pytest.approx(0.01 / 20)
    slices = (dicom(tmp_path / "slice.dcm", (100 * pet(suv)[..., 15]).astype(np.uint16), **PET) for suv in (3, 15))
    assert [ImageReader().decode(path).getextrema()[1] for path in slices] == [103, 206]


@pytest.mark.parametrize("start", [300, 304, 308])
@pytest.mark.parametrize("contrast", [80, -80])
def test_a_thin_spot_keeps_its_contrast_in_a_slab_and_an_edge_stays_a_mean(tmp_path, start, contrast):
    voxels = np.random.default_rng(0).normal(120, 5, (24, 24, 640))
    voxels[4:8, 4:8, start : start + 4] += contrast
    voxels[12:, :, start:] += 60
    path = nifti(tmp_path / "long.nii", voxels.astype(np.uint8), (0.7, 0.7, 0.5))
    frames, means = (np.stack([f.pixels for f in one.scan(path).frames]) - 119.5 for one in readers(plane="axial"))
    assert (frames[:, -8:-4, -8:-4].mean((1, 2)) / contrast).max() > 0.95
    assert (means[:, -8:-4, -8:-4].mean((1, 2)) / contrast).max() < 0.45
    assert np.abs(frames - means)[:, :, :12].mean() < 0.2


def readers(**options):
    return ImageReader(**options), reader_for(DataOptions(read_as=6, **options))


def test_thin_slices_become_slabs_of_five_millimetres_without_the_blank_ones(tmp_path):
    voxels = np.pad(900 * head(shape=(66, 66, 120)), [(0, 0), (0, 0), (0, 40)])
    scan = ImageReader().scan(nifti(tmp_path / "brain.nii", voxels, (1, 1, 1)))
    assert [frame.slices for frame in scan.frames] == [5] * 24
    np.testing.assert_allclose(scan.positions, (np.arange(8, 32) + 0.5) / 32)


def ball(side, spacing, at=0.0):
    """Returns a scan with a bright square of 12 mm, `at` so many millimetres from its middle."""
    offsets = (np.arange(side) - (side - 1) / 2) * spacing - at
    is_inside = np.abs(offsets) < 6
    return np.dstack([50 + 200 * np.outer(is_inside, is_inside)] * 3).astype(np.uint8)


def test_a_millimetre_is_as_many_pixels_in_every_scan_and_a_larger_scan_loses_nothing(tmp_path):
    for number, (side, spacing) in enumerate([(48, 1), (48, 0.5), (20, 2)]):
        nifti(place(tmp_path / "set", number), ball(side, spacing), (spacing, spacing, 8))
    manifest = read(tmp_path / "set", image_size=48)
    assert (manifest.pictures.images > 150).sum((1, 2, 3)) == pytest.approx([144] * 3, abs=4)
    reader = stored_reader(manifest)
    tiles = square(reader, nifti(tmp_path / "large.nii", ball(80, 1, at=33), (1, 1, 8)))
    assert (len(tiles), (tiles > 150).sum((1, 2, 3)).max()) == (12, 144)
    in_air = square(reader, nifti(tmp_path / "air.nii", np.pad(ball(40, 1), [(0, 50), (50, 0), (0, 0)]), (1, 1, 8)))
    assert (in_air > 150).sum((1, 2, 3)).tolist() == [144] * 3
    tiny = square(reader, nifti(tmp_path / "tiny.nii", ball(48, 1), (0.01, 0.01, 8)))
    assert (tiny[0] > 25).sum() == 144


def test_one_very_large_scan_does_not_shrink_the_others(tmp_path):
    write_set(tmp_path, [ball(24, 1)] * 19 + [ball(80, 1)])
    manifest = read(tmp_path)
    assert manifest.reader.field_of_view == 24
    assert any("not shown to scale" in warning for warning in manifest.remarks.warnings)


@pytest.mark.parametrize("kind", ["nifti", "vector"])
def test_each_channel_is_a_sequence_with_its_own_grey_scale(tmp_path, kind):
    channels = np.stack([ct(), 9000 * head(), 100 * head(1)], -1).astype(np.float32)
    if kind == "nifti":
        path = nifti(tmp_path / "scan.nii.gz", channels)
    else:
        image = SimpleITK.GetImageFromArray(channels[::-1, ::-1].transpose(2, 1, 0, 3), isVector=True)
        image.SetSpacing((1, 1, 4))
        SimpleITK.WriteImage(image, path := tmp_path / "scan.nrrd")
    assert channel_count(path) == 3

    def scans(reader):
        return [(reader.scan(path, sequence=name, channel=at), 0) for at, name in enumerate(["ct", "t1", "t2"])]

    reader = decode_once(DataOptions(root=tmp_path), ImageReader(), "", scans).reader
    assert reader.sequence_scales == {"ct": ["ct"], "t1": ["percentiles"], "t2": ["percentiles"]}
    for at, (scan, _) in enumerate(scans(reader)):
        assert scan.picture == ImageReader().scan(nifti(tmp_path / "one.nii", channels[..., at])).picture
    with pytest.raises(UnreadableImage, match="Hounsfield"):
        reader.scan(path, sequence="ct", channel=1)
    with pytest.raises(UnreadableImage, match="3 of the 4 channels"):
        reader.scan(path, channel=3)
    assert channel_count(nifti(tmp_path / "time.nii", np.zeros((8, 8, 8, 20)))) == 1


def test_a_prediction_says_once_that_it_stretched_by_a_guess(tmp_path, caplog):
    def warnings(reader, shapes):
        caplog.clear()
        new = write_pictures(tmp_path / f"new{len(shapes)}", shapes)
        manifest = build_manifest(DataOptions(), new, Precedent(reader))
        assert not any(read_sample(manifest, lead, 1, 16).error for lead in manifest.leads.tolist())
        return caplog.text.count("data.resize=pad")

    squares = write_pictures(tmp_path / "set", [(16, 16)] * 20)
    guessed, asked = (stored_reader(read(squares, resize=mode)) for mode in (None, "stretch"))
    assert [warnings(reader, [(30, 20)] * 3) for reader in (guessed, asked)] == [1, 0]
    assert warnings(guessed, [(30, 30)] * 2) == 0


def test_square_dicom_files_were_never_squashed(tmp_path):
    for number in range(20):
        dicom(place(tmp_path, number, ".dcm"), np.asarray(noise(16, 16, number)))
    assert read(tmp_path).reader.resize == "pad"


def test_three_colours_take_no_more_memory_than_one_and_no_scan_outlives_its_turn(tmp_path):
    def peak(count, **options):
        for number in range(count):
            nifti(place(tmp_path, number), ct(number, shape=shape), (1, 1, 0.2))
        tracemalloc.start()
        try:
            assert read(tmp_path, image_size=8, **options).reader.ct_colours == (not options)
            return tracemalloc.get_traced_memory()[1] / np.prod(shape)
        finally:
            tracemalloc.stop()

    shape = 128, 128, 640
    assert peak(1, grey_scale="ct") + 0.8 > peak(2)  # Each further volume of greys would add 1.
