"""Damage to what is cached is noticed, and nothing stale is served."""

import shutil
from unittest import mock

import numpy as np
import pytest

from datamodules import DataOptions, source_from_arrays
from datamodules.read import decoded
from datamodules.tables import row_table
from tests.helpers import load_folder, write_classes


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "set", {"a": 6, "b": 6})


@pytest.mark.parametrize("name", ["images.u8", "index.npz"])
def test_zeroed_blocks_are_noticed(root, tmp_path, name):
    def contents():
        source = load_folder(root, cache_dir=tmp_path / "cache").read()
        return source.pictures.images.tobytes(), source.pictures.digests.tobytes(), source.pictures.signatures.tobytes()

    whole = contents()
    with next((tmp_path / "cache").rglob(name)).open("r+b") as file:
        file.seek(1024)
        file.write(bytes(512))
    assert contents() == whole


def test_a_half_deleted_archive_is_unpacked_again(root, tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", root)
    first = load_folder(archive, cache_dir=tmp_path / "cache")
    for path in first.read().paths[::2]:
        path.unlink()
    assert load_folder(archive, cache_dir=tmp_path / "cache").split().fingerprint == first.split().fingerprint


def test_the_machines_fault_is_not_remembered_as_an_images(root):
    with mock.patch("datamodules.read.image.open_picture", side_effect=MemoryError), pytest.raises(MemoryError):
        load_folder(root)
    # Decoders may hide it in an error of their own.
    with (
        mock.patch("datamodules.read.image.open_picture", side_effect=RuntimeError),
        pytest.raises(ValueError, match="12"),
    ):
        load_folder(root)
    assert len(row_table(load_folder(root).split())) == 12


def test_arrays_are_never_stale():
    for shade in 10, 200:
        part = 0, np.full((4, 8, 8), shade, np.uint8), np.arange(4) % 2
        source = source_from_arrays(DataOptions(name="shades"), [], lambda part=part: [part], "ab")
        assert source.images.max() == shade


def test_a_grey_set_needs_no_more_disk_than_its_cache(root, tmp_path, monkeypatch):
    written = []
    fit_channels = decoded.fit_channels

    def counting(pixels, channels):
        written.append(channels * pixels[0].size)
        return fit_channels(pixels, channels)

    monkeypatch.setattr(decoded, "fit_channels", counting)
    images = load_folder(root, cache_dir=tmp_path / "cache").read().pictures.images
    assert sum(written) == images.nbytes == 12 * 32 * 32
