"""smallNORB in its publishers' format, with tiny pictures that show their own view."""

import gzip
import hashlib
import itertools
import struct

import numpy as np
import pytest

from datamodules import DataOptions, ImageDataModule
from datamodules.sets import smallnorb
from datamodules.tables import row_table

INSTANCES = {"training": (4, 6), "testing": (0, 1)}


def matrix(array):
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    sizes = [*array.shape] + [1] * (3 - array.ndim)
    return struct.pack(f"<{2 + len(sizes)}i", magic, array.ndim, *sizes) + array.tobytes()


def published():
    """The left picture's centre has the azimuth in its top half and the elevation below. All else is white."""
    files = {}
    for name in smallnorb.MD5:
        *_, split, part = name.partition(".")[0].split("-")
        views = np.array([*itertools.product(range(5), INSTANCES[split], range(9), range(0, 36, 2), [0])], "<i4")
        pairs = np.full((len(views), 2, 12, 12), 255, np.uint8)
        pairs[:, 0, 2:6, 2:10] = views[:, 3, None, None]
        pairs[:, 0, 6:10, 2:10] = views[:, 2, None, None]
        files[name] = gzip.compress(matrix({"dat": pairs, "cat": views[:, 0], "info": views[:, 1:]}[part]))
    return files


@pytest.fixture
def root(tmp_path):
    (tmp_path / "smallNORB").mkdir()
    for name, content in published().items():
        (tmp_path / "smallNORB" / name.removesuffix(".gz")).write_bytes(gzip.decompress(content))
    return tmp_path


def load(name, root):
    return ImageDataModule(DataOptions(name=name, root=root, image_size=8))


def seen(data, *splits):
    """The azimuths and the elevations in the pictures, in degrees."""
    pixels = np.concatenate([data.read().pictures.images[data.subset(split).leads] for split in splits]).astype(int)
    return set(10 * pixels[:, 0, 0, 0]), set(30 + 5 * pixels[:, 0, -1, -1])


AZIMUTHS, ELEVATIONS = set(range(0, 360, 20)), set(range(30, 75, 5))
FRONT, LOW = {300, 320, 340, 0, 20, 40}, {30, 35, 40}


@pytest.mark.parametrize(
    ("name", "trained", "tested", "images"),
    [
        ("smallnorb", (AZIMUTHS, ELEVATIONS), (AZIMUTHS, ELEVATIONS), 1620),
        ("smallnorb_azimuth", (FRONT, ELEVATIONS), (AZIMUTHS - FRONT, ELEVATIONS), 1080),
        ("smallnorb_elevation", (AZIMUTHS, LOW), (AZIMUTHS, ELEVATIONS - LOW), 1080),
    ],
)
def test_each_set_learns_from_its_views_and_tests_on_other_toys(root, name, trained, tested, images):
    data = load(name, root)
    assert seen(data, "train", "val", "calibration") == trained
    assert seen(data, "test") == tested
    assert data.subset("test").size == images
    toys = row_table(data.split()).groupby("split")["group"].agg(set)
    assert toys["test"] == {f"{kind}-{instance}" for kind in data.classes for instance in (0, 1)}
    assert not toys["test"] & (toys["train"] | toys["val"] | toys["calibration"])
    assert row_table(data.split())["azimuth"].tolist() == [
        str(10 * int(image[0, 0, 0])) for image in data.read().pictures.images
    ]


def test_it_is_downloaded_once_and_read_gzipped(served, tmp_path, monkeypatch, root):
    folder, url = served
    for name, content in published().items():
        (folder / name).write_bytes(content)
        monkeypatch.setitem(smallnorb.MD5, name, hashlib.md5(content).hexdigest())
    monkeypatch.setattr(smallnorb, "MIRRORS", [url])
    assert load("smallnorb", tmp_path / "new").split().fingerprint == load("smallnorb", root).split().fingerprint


@pytest.mark.parametrize("part", ["dat", "cat", "info"])
def test_a_file_that_is_cut_short_is_named(root, part):
    file = next(root.glob(f"smallNORB/*testing-{part}.mat"))
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ValueError, match=rf"testing-{part}\.mat is damaged"):
        load("smallnorb", root).describe()
