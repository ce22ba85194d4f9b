"""MedMNIST's sets by name, from a local server."""

import hashlib

import numpy as np
import pytest

from datamodules import DataOptions, ImageDataModule
from datamodules.sets import list_sets, medmnist


def write_set(path, size=28, classes=2):
    rng = np.random.default_rng(0)
    arrays = {}
    for split, count in {"train": 40, "val": 20, "test": 10}.items():
        arrays[f"{split}_images"] = rng.integers(256, size=(count, size, size), dtype=np.uint8)
        arrays[f"{split}_labels"] = np.arange(count, dtype=np.uint8)[:, None] % classes
    np.savez(path, **arrays)
    return hashlib.md5(path.read_bytes()).hexdigest()


def load(name, root, **options):
    data = ImageDataModule(DataOptions(name=name, root=root, **options))
    return data.classes, [data.subset(part).size for part in ("train", "val", "calibration", "test")]


@pytest.fixture
def served(served, monkeypatch):
    folder, url = served
    monkeypatch.setattr(medmnist, "MIRRORS", [url])
    return folder


def test_twelve_sets_of_images_come_in_four_sizes_and_six_of_volumes_in_two():
    assert len([name for name in list_sets() if name.partition("_")[0] in medmnist.PUBLISHED]) == 12 * 4 + 6 * 2
    assert len({md5 for facts in medmnist.PUBLISHED.values() for md5 in facts["md5"].values()}) == 12 * 4 + 6 * 2


@pytest.mark.parametrize(("name", "size"), [("pneumoniamnist", 28), ("pneumoniamnist_64", 64)])
def test_a_set_is_downloaded_once_with_its_names_and_splits(served, tmp_path, monkeypatch, name, size):
    monkeypatch.setitem(medmnist.PUBLISHED["pneumoniamnist"]["md5"], size, write_set(served / f"{name}.npz", size))
    expected = ["normal", "pneumonia"], [40, 10, 10, 10]
    assert load(name, tmp_path / "data") == expected
    assert load(name, tmp_path / "data", download=False) == expected


def test_a_download_with_another_checksum_is_not_kept(served, tmp_path):
    write_set(served / "breastmnist.npz")
    with pytest.raises(ValueError, match=r"Could not download breastmnist.*put breastmnist\.npz"):
        load("breastmnist", tmp_path / "data")
    assert not list((tmp_path / "data").rglob("*.npz"))


def test_another_sets_file_and_a_file_as_root_are_named(tmp_path):
    write_set(tmp_path / "retinamnist.npz", classes=2)
    with pytest.raises(ValueError, match="does not have the 5 classes of retinamnist"):
        load("retinamnist", tmp_path, download=False)
    with pytest.raises(ValueError, match="must be the folder that holds"):
        load("retinamnist", tmp_path / "retinamnist.npz", download=False)
