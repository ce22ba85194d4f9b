"""Volumes as users store them are read alike, and damaged or stale ones never pass as good."""

import gzip
import shutil
from contextlib import suppress

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile

from datamodules.read.files import find_images
from datamodules.read.image import ImageReader, UnreadableImage
from datamodules.read.volumes import is_volume_file, read_volume, volume_shape
from tests.datamodules.read.scans import head, nifti
from tests.datamodules.read.test_showing import place, read

VOXELS = (900 * head(shape=(24, 24, 7))).astype(np.int16)
AFFINE = np.diag([-1.0, -1, -4, 1])


def frames_of(path):
    return np.stack([frame.pixels for frame in ImageReader().scan(path).frames])


def with_nibabel(kind):
    return lambda path, voxels=VOXELS: nibabel.save(kind(voxels, AFFINE), path)


def with_itk(path, voxels=VOXELS, compress=False):
    image = SimpleITK.GetImageFromArray(voxels.T)
    image.SetSpacing([1, 1, 4])
    image.SetDirection(np.diag([1.0, 1, -1]).ravel())
    SimpleITK.WriteImage(image, path, compress)


def packed(path):
    with_itk(path, compress=True)


WRITERS = {
    "pair.img": with_nibabel(nibabel.Nifti1Pair),
    "pair.img.gz": with_nibabel(nibabel.Nifti1Pair),
    "spm.img": with_nibabel(nibabel.Spm2AnalyzeImage),
    "second.nii.gz": with_nibabel(nibabel.Nifti2Image),
    "first.npy": lambda path: np.save(path, VOXELS.T),
    "last.npy": lambda path: np.save(path, VOXELS.transpose(1, 0, 2)),
    **dict.fromkeys(["a.mha", "a.mhd", "a.nrrd", "a.nhdr"], with_itk),
    **dict.fromkeys(["z.mha", "z.mhd", "z.nrrd", "z.nhdr"], packed),
}


@pytest.mark.parametrize("spell", [str.lower, str.upper])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_one_scan_with_the_same_frames(tmp_path, name, spell):
    expected = frames_of(nifti(tmp_path / "plain.nii", VOXELS, affine=AFFINE))
    (folder := tmp_path / "scan").mkdir()
    WRITERS[name](folder / name)
    for file in [file for file in folder.iterdir() if "raw" not in file.name]:
        file.rename(file.with_name(spell(file.name)))
    (path,) = find_images(folder)
    assert is_volume_file(path)
    assert volume_shape(path) == VOXELS.shape
    np.testing.assert_array_equal(read_volume(path).voxels, VOXELS)
    np.testing.assert_array_equal(frames_of(path), expected)


def test_analyze_pairs_are_read_from_a_zip_and_half_a_pair_is_reported(tmp_path):
    for number in range(4):
        with_nibabel(nibabel.AnalyzeImage)(place(tmp_path / "set", number, ".img"), (VOXELS + number)[..., None])
    assert len(read(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"))) == 4
    for half in "a/scan0.hdr", "b/scan1.img":
        (tmp_path / "set" / half).unlink()
    with pytest.raises(ValueError, match=r"(?s)2 of 4.*scan0.img: its header is missing.*scan1.hdr: one file of"):
        read(tmp_path / "set")


def test_arrays_of_labels_and_features_are_no_scans(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(40))
    np.save(tmp_path / "features.npy", np.ones((40, 128)))
    assert list(find_images(tmp_path)) == []


def test_nan_is_a_black_background(tmp_path):
    brain = np.where(head() > 0, head() - 0.5, np.nan)
    frames = frames_of(nifti(tmp_path / "map.nii", brain, affine=AFFINE))
    assert not frames[np.isnan(brain.T)].any()
    assert np.corrcoef(frames[head().T > 0], brain.T[head().T > 0])[0, 1] > 0.999


def test_a_nifti_without_orientation_is_read_as_its_converted_copy_is(tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, None), bare := place(tmp_path, 0))
    SimpleITK.WriteImage(SimpleITK.ReadImage(bare), copy := place(tmp_path, 1, ".mha"))
    np.testing.assert_array_equal(frames_of(bare), frames_of(copy))
    assert "1 of 2 volumes state no orientation" in read(tmp_path).remarks.warnings[0]


@pytest.mark.parametrize("name", ["second.nii.gz", "pair.img.gz", "z.mha", "z.nrrd"])
def test_a_flipped_bit_is_noticed(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for position in rng.integers(600, len(whole) - 10, 20):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with suppress(UnreadableImage):  # A flip may happen to encode the same voxels.
            np.testing.assert_array_equal(read_volume(path).voxels, VOXELS)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mha", "a.nrrd", "a.npy"])
def test_a_header_that_claims_gigabytes_is_refused_before_they_are_allocated(tmp_path, name):
    header = nibabel.Nifti1Header()
    header.set_data_shape([1024] * 3)
    header.set_data_dtype(np.float64)
    array = b"{'descr': '<f8', 'fortran_order': False, 'shape': (1024, 1024, 1024)}".ljust(118)
    contents = {
        "a.nii": header.binaryblock + bytes(99),
        "a.nii.gz": gzip.compress(header.binaryblock + bytes(99)),
        "a.mha": b"NDims = 3\nDimSize = 1024 1024 1024\nElementType = MET_DOUBLE\nElementDataFile = LOCAL\n12345678",
        "a.nrrd": b"NRRD0004\ntype: double\ndimension: 3\nsizes: 1024 1024 1024\nendian: little\nencoding: raw\n\n123",
        "a.npy": b"\x93NUMPY\x01\x00\x76\x00" + array + bytes(99),
    }
    (tmp_path / name).write_bytes(contents[name])
    with pytest.raises(UnreadableImage, match="cut short"):
        frames_of(tmp_path / name)


@pytest.mark.parametrize(("header", "voxels"), [(".mhd", ".raw"), (".nhdr", ".raw")])
def test_the_cache_notices_changed_voxels_beside_a_header(tmp_path, header, voxels):
    for number in range(2):
        with_itk(place(tmp_path, number, header), VOXELS + number)
    before = read(tmp_path).pictures.images[0].copy()
    place(tmp_path, 0, voxels).write_bytes(VOXELS[::-1].T.tobytes())
    np.testing.assert_allclose(read(tmp_path).pictures.images[0], before[..., ::-1], atol=1)
    place(tmp_path, 0, voxels).unlink()
    with pytest.raises(ValueError, match="holds its voxels is missing"):
        read(tmp_path)


def test_an_imagej_stack_with_one_directory_keeps_all_its_slices(tmp_path):
    pages = VOXELS.T.astype(np.uint16)
    tifffile.imwrite(tmp_path / "plain.tif", pages)
    tifffile.imwrite(path := tmp_path / "large.tif", pages, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(frames_of(path), frames_of(tmp_path / "plain.tif"))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(UnreadableImage, match="cut short"):
        frames_of(path)


@pytest.mark.parametrize("second", [VOXELS.T, VOXELS[:20, :20, 3]])
def test_an_ome_tiff_of_several_images_is_refused(tmp_path, second):
    with tifffile.TiffWriter(tmp_path / "wells.ome.tif") as tiff:
        tiff.write(VOXELS.T)
        tiff.write(second)
    with pytest.raises(UnreadableImage, match="2 images"):
        frames_of(tmp_path / "wells.ome.tif")
