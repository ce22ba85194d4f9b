"""A volume is tied to its copy that lacks some slices."""

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from datamodules import DataOptions
from datamodules.pipeline import build_manifest, build_split_manifest
from datamodules.split.copies import copies_of


def write_heads(root, shape, spacing, seeds, kept=slice(None)):
    """All have one outline, as registered scans do."""
    inside = sum(np.square(np.meshgrid(*[np.linspace(-1, 1, side) for side in shape], indexing="ij"))) < 1.1
    for seed in seeds:
        tissue = gaussian_filter(np.random.default_rng(seed).normal(size=shape), (1, 1, 0.2 if shape[2] < 64 else 2))
        voxels = (inside * (900 + 200 * tissue / tissue.std()))[..., kept].astype(np.int16)
        path = root / "ab"[seed % 2] / f"{seed + 100 * (kept != slice(None))}.nii"
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1.0, 1, spacing, 1])), path)


@pytest.mark.parametrize("kept", [slice(4, None), slice(-4), slice(1, -3)])
@pytest.mark.parametrize(("shape", "spacing"), [((40, 40, 28), 4), ((28, 28, 28), 1), ((40, 40, 90), 3)])
def test_a_shortened_copy_is_tied_and_no_other_scan(tmp_path, shape, spacing, kept):
    write_heads(tmp_path, shape, spacing, range(6))
    write_heads(tmp_path, shape, spacing, [0, 3], kept)
    manifest = build_manifest(DataOptions(name="folder", root=tmp_path))
    seeds = [int(path.stem) % 100 for path in manifest.paths]
    assert len(set(zip(seeds, manifest.units, strict=True))) == len(set(manifest.units)) == 6


def test_a_shortened_copy_at_another_site_is_found(tmp_path):
    write_heads(tmp_path / "here", (40, 40, 28), 4, range(4))
    write_heads(tmp_path / "there", (40, 40, 28), 4, [2, 5], slice(4, None))
    here, there = (build_manifest(DataOptions(name="folder", root=tmp_path / name)) for name in ("here", "there"))
    assert copies_of(there, here).tolist() == [True, False]


@pytest.mark.parametrize(("split_as", "units"), [(None, 12), (5, 7)])
def test_blank_slices_tie_patients_only_in_stored_runs(tmp_path, split_as, units):
    rng = np.random.default_rng(0)
    for patient, at in np.ndindex(12, 3):
        path = tmp_path / "ab"[patient % 2] / f"patient{patient}" / f"{at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(24, 24), dtype=np.uint8) * (at > 0 or patient >= 6)).save(path)
    manifest = build_split_manifest(DataOptions(name="folder", root=tmp_path, split_as=split_as))
    assert len(set(manifest.units)) == units
