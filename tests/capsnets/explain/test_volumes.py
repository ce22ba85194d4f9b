"""Heat maps of volumes and of numbers, on scans whose lesions are known."""

import re
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch

import capsnets
import experiments
from capsnets.explain import attribute
from capsnets.explain.integrated_gradients import blurred_baseline
from capsnets.explain.methods import explained_values
from capsnets.explain.outlines import Outline
from capsnets.explain.pointing import FocusTally
from capsnets.explain.volumes import file_names
from tests.capsnets.models.test_models import settled, small
from tests.capsnets.targets.outcomes import TITLE, bar, saved, write_bars
from tests.datamodules.read.scans import nifti
from tests.helpers import SMALL_VMG, capsnets_cli, read_csv, read_json

SHAPE = 32, 24, 5
# The first axis is mirrored and the slices are thick, so a map that is not put back as stored misses.
AFFINE = np.array([[1.0, 0, 0, 7], [0, -1, 0, 3], [0, 0, -6, 1], [0, 0, 0, 1]])
SMALL = "model=cnn", "model.widths=[8,8,8,16]", "data=folder", "data.image_size=32", "uncertainty.samples=2"


def write_exam(folder, name, seed, has_lesion):
    """Returns the mask of the lesion, which only the sequence t2 shows."""
    rng = np.random.default_rng(seed)
    t1, t2 = rng.integers(450, 550, (2, *SHAPE)).astype(np.int16)
    x, y, z = rng.integers(2, 22), rng.integers(2, 14), rng.integers(SHAPE[2])
    mask = np.zeros(SHAPE, np.uint8)
    mask[x : x + 8, y : y + 8, z] = has_lesion
    t2[mask > 0] += 400
    for scan in t1, t2:  # With one grey scale for all scans, only the lesion tells the class.
        scan[0, :2], scan[-1, -2:] = 0, 1000
    for part, voxels in ("t1", t1), ("t2", t2), ("seg", mask):
        nifti(folder / name / f"{name}_{part}.nii.gz", voxels, affine=AFFINE)
    return mask > 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("exams")
    for number in range(48):
        write_exam(root / "scans" / ("healthy", "ill")[number % 2], f"exam{number:02}", number, number % 2)
    capsnets_cli(*SMALL, f"data.root={root}/scans", "trainer.max_steps=80", "data.batch_size=4", f"out={root}/run")
    return root / "run"


def test_a_volumes_map_lies_on_its_own_grid_with_the_peak_on_the_lesion(run, tmp_path):
    mask = write_exam(tmp_path / "new", "smith", 101, True)
    page = experiments.explain(run / "checkpoints/best.ckpt", tmp_path / "new", out=tmp_path / "out").read_text()
    listed = read_csv(tmp_path / "out/heatmaps/scans.csv")
    assert [(row["heatmap"], row["path"][-15:]) for row in listed] == [(f"smith_t{n}.nii.gz",) * 2 for n in (1, 2)]
    t1, t2 = (nibabel.load(tmp_path / "out/heatmaps" / row["heatmap"]) for row in listed)
    assert t2.shape == SHAPE
    np.testing.assert_allclose(t2.affine, AFFINE)
    peak = np.unravel_index(t2.get_fdata().argmax(), SHAPE)
    assert mask[peak]
    assert t1.get_fdata().max() < t2.get_fdata().max()
    assert "1. smith" in page
    assert f"Axial slice {peak[2]} " in page
    assert 'alt="case1/planes"' in page
    metrics = read_json(tmp_path / "out/metrics.json")
    assert metrics["explain/mask_pointing"] == 1
    assert metrics["explain/mask_chance"] == pytest.approx(mask.mean(), rel=0.1)

    explanation = capsnets.Predictor.load(run / "checkpoints/best.ckpt").explain(tmp_path / "new")
    np.testing.assert_allclose(dict(explanation.volumes())["smith_t2.nii.gz"].get_fdata(), t2.get_fdata(), atol=1e-4)
    assert [file.name for file in explanation.save_volumes(tmp_path / "mine")] == [row["heatmap"] for row in listed]
    planes = explanation.slices[0].planes(max(explanation.slices[0].by_row), has_mask=True)
    assert [plane.name for plane in planes] == [
        f"{name} slice {number}" for name, number in zip(("Axial", "Coronal", "Sagittal"), peak[::-1], strict=True)
    ]
    assert [plane.aspect for plane in planes] == [1, 6, 6]
    for plane in planes:
        assert plane.mask.flatten()[plane.heatmap.argmax()]
        assert plane.picture[plane.mask].min() > 1.5 * plane.picture[~plane.mask].median()


def test_a_runs_report_counts_the_peaks_in_masks(run):
    metrics = read_json(run / "metrics.json")
    assert metrics["explain/mask_images"] == metrics["test/images"] / 2
    assert metrics["explain/mask_chance"] == pytest.approx(64 / np.prod(SHAPE), rel=0.1)
    assert metrics["explain/mask_pointing"] > 0.7
    assert f"lies inside the mask in {metrics['explain/mask_pointing']:.0%}" in (run / "report.html").read_text()


def test_a_study_counts_each_marked_exam_once(run, tmp_path):
    options = "task=study", "study.models=[cnn]", "study.folds=2", "trainer.max_steps=2"
    capsnets_cli(*options, *SMALL[2:], f"data.root={run.parent}/scans", f"out={tmp_path}")
    assert read_json(tmp_path / "metrics.json")["explain/mask_images"] == 24
    assert " of 24). A random point" in (tmp_path / "report.html").read_text()


def test_a_peak_in_an_unmarked_slice_is_a_miss_unless_the_whole_scan_is_unmarked():
    maps, tally = torch.eye(16)[0].view(1, 4, 4).repeat(3, 1, 1), FocusTally()
    nothing = torch.zeros(4, 4, dtype=torch.bool)
    tally.add(maps, {0: Outline(maps[0] > 0, 0.1), 1: Outline(nothing, 0.3), 2: Outline(nothing, 0.0)})
    found = tally.result()["mask"]
    assert (found.images, found.marked, found.pointing, found.chance) == pytest.approx((3, 2, 0.5, 0.2))


def test_samples_names_become_safe_and_distinct_files(run, tmp_path):
    names = ["../../etc/x", "a/b", "a:b", "A b", "CON", "-rf", "..", "ü" * 300]
    for number in range(len(names)):
        write_exam(tmp_path, f"e{number}", number, True)
    manifest, _ = capsnets.Predictor.load(run / "checkpoints/best.ckpt").find_samples(tmp_path)
    renamed = dict(zip(dict.fromkeys(manifest.samples), names, strict=True))
    files = list(file_names(replace(manifest, samples=[renamed[name] for name in manifest.samples])).values())
    assert len({file.casefold() for file in files}) == 2 * len(names)
    assert all(re.fullmatch(r"\w[\w.-]*\.nii\.gz", file) and len(file.encode()) < 255 for file in files)
    assert files[:2] == ["etc_x_t1.nii.gz", "etc_x_t2.nii.gz"]


def test_a_numbers_map_shows_what_raises_and_what_lowers_it(tmp_path):
    table = write_bars(tmp_path / "bars", 100)
    root = saved(tmp_path / "bars", table.assign(**{TITLE: table["pixels"] + table.index / 1000}), TITLE)
    options = "model=vmg", *SMALL_VMG, "data=folder", f"data.root={root}", "data.image_size=32", "trainer.max_steps=60"
    capsnets_cli(*options, "then=[explain]", "explain.examples=1", f"out={tmp_path}/run")
    page = (tmp_path / "run/report.html").read_text()
    assert "what raises (red) and what lowers (blue)" in page
    assert "Signs found" not in page

    model = capsnets.load(tmp_path / "run/checkpoints/best.ckpt")
    rng = np.random.default_rng(0)
    images = torch.from_numpy(np.stack([bar(rng, length) for length in (6, 28) * 8]))[:, None] / 255
    with torch.no_grad():
        change = (model(images) - model(blurred_baseline(model, images)))[:, 0]
    maps = attribute(model, images)
    assert maps.min() < 0 < maps.max()
    assert torch.corrcoef(torch.stack([maps.sum((1, 2)), change]))[0, 1] > 0.9


def test_a_grades_map_explains_that_grade_or_a_worse_one():
    model = settled(small("cnn", classes=4))
    model.target, images = "grades", torch.rand(2, 1, 32, 32)
    worse = model(images).softmax(1)[:, 2:].sum(1)
    torch.testing.assert_close(explained_values(model, images)[:, 2], worse)
    torch.testing.assert_close(
        attribute(model, images, 0, "integrated_gradients_blur"),
        -attribute(model, images, 1, "integrated_gradients_blur"),
    )
