"""The parts that decided, and the maps and shares of samples whose sequences must be told apart."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import capsnets
from capsnets.explain import deciding_parts as deciding
from capsnets.explain.lesions import Lesions
from capsnets.layers.pooling import Layout
from capsnets.samples import layout_and_covariates
from capsnets.training.planting import teach_lesions
from capsnets.training.recipe import Recipe
from capsnets.uncertainty.drawing import _logits_in_place
from datamodules.load.stream import read_sample
from experiments.reports.page import Page
from experiments.reports.parts import add_parts
from tests.capsnets.models.test_models import small
from tests.capsnets.models.test_pretrained import QUIET
from tests.capsnets.training.test_parts import arrays, fit, lesions
from tests.helpers import capsnets_cli, small_options


def spotted(count, seed):
    """Every second scan has a striped cell. Returns the scans, their labels and those cells' corners."""
    random = np.random.default_rng(seed)
    images, labels = random.integers(90, 110, (count, 64, 64), dtype=np.uint8), np.arange(count) % 2
    corners = 16 * random.integers(4, size=(count, 2))
    for image, (top, left) in zip(images[1::2], corners[1::2], strict=True):
        image[top : top + 16 : 4, left : left + 16] = 255
    return images, labels, corners


@pytest.fixture(scope="module")
def with_spots(tmp_path_factory):
    data = arrays(*spotted(80, 0)[:2], tmp_path_factory.mktemp("spots"), image_size=64)
    return fit("vmg_pretrained", data, options={"image_size": 64, "parts": 4}, views=0), data


def test_the_first_part_is_on_the_lesion_and_its_similar_patches_are_lesions(with_spots):
    predictor, data = with_spots
    images, _, corners = spotted(8, 1)
    explanation = predictor.explain(images[1::2], target="1")
    firsts = [parts[0] for parts in explanation.parts]
    # This small backbone's cells also see their neighbours.
    misses = np.abs(np.array([part.box[:2] for part in firsts]) - 2 - corners[1::2]).max(1)
    assert sorted(misses) in ([0, 0, 0, 0], [0, 0, 0, 16])
    on_lesions = [part for part, miss in zip(firsts, misses, strict=True) if not miss]
    assert all(part.effect > 0 and part.patch.max() == 1 for part in on_lesions)
    for row in deciding.similar_patches(predictor.models[0], on_lesions, data.subset("train")):
        assert [(int(found.label), float(found.patch.max())) for found in row] == [(1, 1)] * 5


def test_a_parts_effect_is_what_the_log_odds_lose_without_its_pose(with_spots):
    predictor, data = with_spots
    model, test = predictor.models[0], data.subset("test")
    sample = read_sample(test.manifest, int(test.leads[test.labels == 1][0]), *model.input)
    part, images = deciding.deciding_parts(model, sample, 0, 1)[0], torch.from_numpy(sample.pixels) / 255
    kept = (torch.arange(4) != part.number - 1)[:, None]
    with torch.no_grad():
        whole = model(images).diff()
        with model.parts.parts.register_forward_hook(lambda _, __, routed: routed._replace(poses=routed.poses * kept)):
            assert part.effect == pytest.approx(float(whole - model(images).diff()), rel=1e-3)


def test_a_report_shows_the_parts_but_uploads_none_and_searches_training_images_alone(with_spots, monkeypatch):
    predictor, data = with_spots
    searched, page, manifest = [], Page(), data.split()

    def watched(model, parts, train):
        searched.extend(train.leads)
        return deciding.similar_patches(model, parts, train)

    monkeypatch.setattr("experiments.reports.parts.similar_patches", watched)
    add_parts(page, predictor, manifest, manifest.split_names)
    assert set(manifest.split_names[searched]) == {"train"}
    _, *pictures = page.sections["The parts that decided"]
    assert [picture.private for picture in pictures] == [True] * 3


def test_planted_lesions_are_taught_to_both_heads(with_spots):
    data, planted = with_spots[1], Lesions(0.12, 0.35)
    torch.manual_seed(0)
    model = small("vmg_pretrained", classes=4, frozen="all", image_size=64, parts=4)
    teach_lesions(model, data, planted, Recipe.for_model("vmg_pretrained"), 6, "cpu")
    images, kinds, _ = planted.plant_each_kind(data.subset("test").pictures(slice(None)))
    with torch.no_grad():
        of_parts = model.parts.pooled(model.run(images).heads.parts, Layout.singles(images))
    assert (of_parts.argmax(1) == kinds).float().mean() > 0.6


def write_exams(root):
    """One slice of one sequence has a spot, and the class is which sequence. Returns each spot's slice and corner."""
    random, spots = np.random.default_rng(0), {}
    for patient in range(64):
        name, corner = f"p{patient:03}", 16 * random.integers(4, size=2)
        spots[name] = int(random.integers(3)), *corner
        (root / name).mkdir(parents=True)
        for number, sequence in enumerate(("t1", "t2")):
            voxels = random.normal(300, 10, (64, 64, 3)).astype(np.float32)
            voxels[30:34, :2], voxels[30:34, -2:] = 0, 900
            voxels[corner[0] : corner[0] + 16, corner[1] : corner[1] + 16, spots[name][0]] += 500 * (
                patient % 2 == number
            )
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 1, 5, 1])), root / name / f"{name}_{sequence}.nii")
    pd.DataFrame({"patient": list(spots), "label": ["a", "b"] * 32}).to_csv(root / "labels.csv", index=False)
    return spots


def test_a_class_that_is_the_sequence_of_a_spot_has_its_share_and_its_peak_on_the_spot(tmp_path):
    spots = write_exams(tmp_path)
    data = lesions(tmp_path, image_size=64, planes=1, grey_scale="percentiles")
    torch.manual_seed(0)
    layout = {"pooling": "auto", "sequences": ["t1", "t2"], "stacked": True}
    model = small("vmg_pretrained", classes=2, frozen="all", image_size=64, parts=4, **layout)
    predictor = capsnets.fit(model, data, recipe=Recipe.for_model("vmg_pretrained", views=0), max_steps=1, **QUIET)
    for number, patient in enumerate(list(spots)[:6]):
        explanation, (depth, x, y) = predictor.explain(tmp_path / patient), spots[patient]
        assert explanation.targets == ["ab"[number % 2]]
        assert explanation.predictions["path"][0].endswith(f"t{1 + number % 2}.nii")
        heat = dict(explanation.volumes())[f"{patient}_t{1 + number % 2}.nii.gz"].get_fdata()
        assert heat[x : x + 16, y : y + 16, depth].max() == heat.max() > 0.9

    batch = data.subset("test").take(slice(3))
    layout, _ = layout_and_covariates(model, batch, torch.device("cpu"))
    with torch.no_grad():
        model.parts.mix.copy_(torch.tensor([[0.0], [1.0]]))
        frames = model.run(batch.pixels)
        torch.testing.assert_close(
            _logits_in_place(model, frames, layout).mean(1), model.pooled(frames, layout, None)[0]
        )


@pytest.mark.parametrize("labels", ["data.columns.label=size", "data.findings=[spot,other]"])
def test_a_runs_pages_show_the_parts_for_a_number_and_for_findings(labels, tmp_path):
    images, has_spot, _ = spotted(60, 0)
    names = [f"scan{index}.png" for index in range(60)]
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(tmp_path / name)
    columns = {"spot": has_spot, "other": np.arange(60) // 2 % 2, "size": 10.5 * has_spot + np.arange(60) / 41}
    pd.DataFrame({"path": names, **columns}).to_csv(tmp_path / "labels.csv", index=False)
    data = f"data.root={tmp_path}", labels, "data.near_copies=false"
    model = (
        "model=vmg_pretrained",
        "model.parts=4",
        *(f"model.{key}={value}" for key, value in small_options("vmg_pretrained").items()),
    )
    options = "data.calibration_fraction=0.4", "recipe.views=0", "trainer.max_steps=1", "explain.examples=1"
    capsnets_cli(*model, "data=folder", "data.image_size=64", *data, *options, "then=[explain]", f"out={tmp_path}/run")
    page = (tmp_path / "run/report.html").read_text()
    assert 'alt="parts/1"' in page
    assert 'alt="case1/deciding_parts"' in page
