"""A stored model gets the pixels that its release gave it.

The digests were made with the reader of release 7bcb703, and those of format 6 with that of 642990f.
"""

import json
from pathlib import Path

import pytest

from datamodules import DataOptions
from datamodules.earlier.readers import reader_for
from datamodules.pipeline import build_manifest
from tests.datamodules.read.earlier_files import digest, write_files
from tests.datamodules.read.scans import ct, head, nifti

DIGESTS = json.loads(Path(__file__).with_name("earlier_digests.json").read_text())
READINGS = [*({"read_as": version} for version in range(1, 6)), {"read_as": 5, "window": [-100, 300], "planes": 3}]
READINGS += [{"read_as": 6}, {"read_as": 6, "planes": 3}]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("earlier"))


@pytest.mark.parametrize("name", DIGESTS)
def test_each_format_keeps_its_pixels(scans, name):
    assert [digest(reader_for(DataOptions(**options)), *scans[name]) for options in READINGS] == DIGESTS[name].split()


def test_a_stored_run_still_opens_with_mixed_scales_and_has_its_own_cache(tmp_path):
    for number in range(4):
        nifti(tmp_path / "ab"[number % 2] / f"{number}.nii", ct(number) if number < 2 else 9000 * head(number))
    options = {"name": "folder", "root": tmp_path, "near_copies": False}
    with pytest.raises(ValueError, match="mixes grey scales"):
        build_manifest(DataOptions(**options))
    stored = build_manifest(DataOptions(**options, read_as=5))
    assert (stored.reader.grey_scale, stored.pictures.images[0, 0, 16, 16]) == (None, 138)
