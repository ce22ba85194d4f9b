"""A planted spot is found again on the scan's own grid, in its mask's frames and in a crop."""

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from datamodules import DataOptions
from datamodules.earlier.readers import reader_for
from datamodules.read.decoded import decode_once
from datamodules.read.guiding_masks import decode_masks
from datamodules.read.image import ImageReader, UnreadableImage
from datamodules.read.label_maps import Box
from datamodules.read.overlay import grey_volume, heat_volume, mask_volume
from datamodules.read.unread import UnreadScan
from tests.datamodules.read.scans import AXIAL, SAGITTAL, dicom, nifti

SHAPE, SPOT = (40, 28, 12), np.s_[26:32, 6:10, 7:9]
AFFINE = np.array([[-1.0, 0, 0, 31], [0, 2, 0, -50], [0, 0, 5, 7], [0, 0, 0, 1]])
TURNS = [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]], [[1, 1], [2, -1], [0, -1]]]


def planted(shape=SHAPE, spot=SPOT):
    mask = np.zeros(shape, np.uint8)
    mask[spot] = 1
    return 50 + 200 * mask, mask


def save(path, voxels, turn=TURNS[0], affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(voxels, affine).as_reoriented(np.array(turn)), path)
    return path


def heat_of(reader, scan):
    """A model whose heat is the brightness of the spot."""
    squares = np.stack([square.max(0) for square in reader.squares(scan, 64)]).astype(float)
    return heat_volume(scan, (squares - 50).clip(0), reader.resize)


def centre(image):
    """Returns the place of the hottest voxels in millimetres."""
    values = image.get_fdata()
    return nibabel.affines.apply_affine(image.affine, np.argwhere(values > 0.75 * values.max()).mean(0))


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"resize": "stretch"},
        {"plane": "sagittal"},
        {"field_of_view": 90.0},
        {"field_of_view": 30.0},
        {"read_as": 5},
    ],
    ids=str,
)
def test_heat_and_masks_follow_the_frames(tmp_path, turn, options):
    voxels, mask = planted()
    path, reader = save(tmp_path / "scan.nii.gz", voxels, turn), reader_for(DataOptions(**options))
    masks, stored = [save(tmp_path / "mask.nii", mask, TURNS[1])], nibabel.load(path)
    for crop in False, "read_as" not in options:
        scan = reader.scan(path, masks=masks, crop=crop)
        heat = heat_of(reader, scan)
        assert heat.shape == stored.shape
        np.testing.assert_allclose(heat.affine, stored.affine)
        np.testing.assert_array_equal(heat.get_fdata() > 100, stored.get_fdata() > 100)
        np.testing.assert_array_equal(mask_volume(scan).get_fdata(), stored.get_fdata() > 100)
        np.testing.assert_array_equal(grey_volume(scan).get_fdata(), stored.get_fdata())
        inside, squares = reader.mask_squares(scan, 64), np.concatenate(list(reader.squares(scan, 64)))
        assert squares[inside > 250].min() > 240
        assert squares[inside == 0].max() < 55
        assert (scan.sizes, scan.unit) == ({1: 480}, "mm3")


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize(
    ("shape", "spot"), [((30, 30, 30), np.s_[10:14, 15:19, 16:20]), ((70, 66, 160), np.s_[9:14, 40:45, 100:105])]
)
def test_three_planes_and_slabs_meet_at_the_spot(tmp_path, turn, shape, spot):
    path = save(tmp_path / "scan.nii", planted(shape, spot)[0], turn, np.eye(4))
    scan = (reader := ImageReader()).scan(path)
    assert min(frame.slices for frame in scan.frames) > 1
    np.testing.assert_allclose(centre(heat_of(reader, scan)), centre(nibabel.load(path)), atol=1)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_other_formats_get_the_grid_that_itk_gives_them(tmp_path, suffix):
    voxels, mask = planted()
    original = save(tmp_path / "scan.nii", voxels, TURNS[1])
    SimpleITK.WriteImage(SimpleITK.ReadImage(original), path := tmp_path / f"scan{suffix}")
    part = SimpleITK.ReadImage(save(tmp_path / "mask.nii", mask))[20:36, 2:12, 5:]  # as 3D Slicer saves a segment
    SimpleITK.WriteImage(part, tmp_path / f"mask{suffix}")
    scan = (reader := ImageReader()).scan(path, masks=[tmp_path / f"mask{suffix}"])
    for image in heat_of(reader, scan), mask_volume(scan):
        np.testing.assert_allclose(image.affine, nibabel.load(original).affine, atol=1e-4)
        np.testing.assert_allclose(centre(image), centre(nibabel.load(original)), atol=0.5)


@pytest.mark.parametrize("orientation", [AXIAL, SAGITTAL])
def test_a_series_gets_its_patients_coordinates_and_takes_every_kind_of_mask(tmp_path, orientation):
    voxels, mask = planted()
    along, down = np.reshape(orientation, (2, 3))
    corner, step = np.array([-20, 30, 100]), 5 * np.cross(along, down) + 0.5 * down  # with a tilted gantry
    order = np.roll(np.arange(12), 2)[::-1]
    geometry = {"ImageOrientationPatient": orientation, "PixelSpacing": [2, 1]}
    files, pictures = [], []
    for k in order:
        position = (corner + k * step).tolist()
        files.append(dicom(tmp_path / f"{k}.dcm", voxels[..., k].T, **geometry, ImagePositionPatient=position))
        pictures.append(tmp_path / f"{k}.png")
        Image.fromarray(255 * mask[..., k].T).save(pictures[-1])
    scan = (reader := ImageReader()).scan(files[0], files)
    expected = (corner + 28.5 * along + 2 * 7.5 * down + 7.5 * step) * [-1, -1, 1]
    np.testing.assert_allclose(centre(heat := heat_of(reader, scan)), expected, atol=0.5)
    first, last = np.flatnonzero(np.isin(order, [7, 8]))
    for masks in (
        pictures,
        [Box(26, 6, 32, 10, first, last)],
        [save(tmp_path / "mask.nii", mask, TURNS[1], heat.affine)],
    ):
        np.testing.assert_array_equal(reader.scan(files[0], files, masks=masks).labels, mask)


def test_a_mask_without_its_header_lies_on_the_voxels_and_one_of_another_scan_is_refused(tmp_path):
    voxels, mask = planted()
    path = save(tmp_path / "scan.nii", voxels)
    np.save(tmp_path / "mask.npy", mask)
    tifffile.imwrite(tmp_path / "mask.tif", mask.T)
    for file in save(tmp_path / "mask.nii", mask, affine=np.eye(4)), tmp_path / "mask.npy", tmp_path / "mask.tif":
        np.testing.assert_array_equal(ImageReader().scan(path, masks=[file]).labels, mask)
    with pytest.raises(UnreadableImage, match=r"its mask other\.nii cannot be used: it is 40x28x9"):
        ImageReader().scan(path, masks=[nifti(tmp_path / "other.nii", mask[..., :9], (3, 3, 9))])
    with pytest.raises(UnreadableImage, match="box is empty or lies outside"):
        ImageReader().scan(path, masks=[Box(50, 0, 60, 5)])
    with pytest.raises(UnreadableImage, match="no mask"):
        ImageReader().scan(path, crop=True)


@pytest.mark.parametrize("name", ["mask.png", "mask.jpg", "red.png", "box"])
def test_a_pictures_mask_is_measured_and_cropped_to(tmp_path, name):
    pixels, mask = planted((80, 120), np.s_[16:32, 72:104])
    path = dicom(tmp_path / "scan.dcm", pixels, PixelSpacing=[1, 0.5])
    if name != "box":
        Image.fromarray(255 * (np.dstack([mask, 0 * mask, 0 * mask]) if name == "red.png" else mask)).save(
            tmp_path / name
        )
    scan = ImageReader().scan(path, masks=[Box(72, 16, 104, 32) if name == "box" else tmp_path / name], crop=True)
    assert (list(scan.sizes.values()), scan.unit, scan.picture.size) == ([256], "mm2", (46, 46))
    np.testing.assert_array_equal(np.asarray(scan.picture) > 150, scan.labels.T > 0)
    assert heat_volume(scan, np.ones((1, 4, 4))) is None


def test_the_cache_keeps_masks_sizes_and_positions(tmp_path):
    voxels, mask = planted()
    path, masks = save(tmp_path / "scan.nii", voxels), [save(tmp_path / "mask.nii", 3 * mask)]

    def scans(reader):
        return [(reader.scan(path), 0), (reader.scan(path, masks=masks), 0)]

    pictures, _, _, reader, *_ = decode_once(options := DataOptions(root=tmp_path), ImageReader(), "", scans)
    guiding = decode_masks({1: UnreadScan("", path, masks=masks)}, pictures, reader, options)
    plain, marked = (pictures.frame_ids(np.array([row])) for row in range(2))
    assert pictures.sizes == [None, ("mm3", {3: 480})]
    assert np.isnan(guiding.of_frames(plain)).all()
    np.testing.assert_allclose(
        50 + 200 * guiding.of_frames(marked)[..., 8:24], pictures.pixels(marked)[:, 0, :, 8:24], atol=2
    )
    np.testing.assert_allclose(pictures.positions(marked), (np.arange(12) + 0.5) / 12)
