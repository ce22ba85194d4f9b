"""The learned parts, their closed-form head, cached views, masks as a guide, and the comparison of sequences."""

import copy

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer
from PIL import Image

import capsnets
from capsnets.layers import parts as parts_layer
from capsnets.layers.parts import Parts, cell_places
from capsnets.layers.stochastic import sampling
from capsnets.routing.mixture import update_parameters
from capsnets.training import regression
from capsnets.training.mixing import USUAL_SHARE, HeldOutHeads, mix_heads
from capsnets.training.module import ClassifierModule
from capsnets.training.recipe import Recipe
from datamodules import DataOptions, ImageDataModule
from datamodules.load.views import moved_as_in_view, views_of
from tests.capsnets.models.test_models import small
from tests.capsnets.models.test_pretrained import QUIET, digits

FINE = {"stage": 1, "depths": 2}  # Eight cells a side leave something to route.
NO_INNER_FOLDS = {"calibration_fraction": 0.4}


def fit(name, data, steps=1, options=(), **recipe):
    torch.manual_seed(0)
    model = small(name, classes=len(data.classes), frozen="all", **dict(options))
    return capsnets.fit(model, data, recipe=Recipe.for_model(name, **recipe), max_steps=steps, **QUIET)


def arrays(images, labels, tmp_path, **options):
    options = DataOptions(cache_dir=tmp_path / "cache", near_copies=False, **NO_INNER_FOLDS, **options)
    return ImageDataModule(options, data=(images, labels))


@pytest.fixture(scope="module")
def on_digits(tmp_path_factory):
    data = digits(cache_dir=tmp_path_factory.mktemp("cache")).with_options(train_size=200)
    return fit("vmg_pretrained", data, options=FINE, views=0), data


def test_poses_are_the_posterior_means_of_the_mixture():
    torch.manual_seed(0)
    parts, features = Parts([6, 10], 4), torch.randn(3, 16, 5, 5)
    parts.fit(torch.randn(500, 16), cell_places((5, 5), features).repeat(20, 1))
    couplings, poses = parts(features)
    votes = features.flatten(2).mT[:, :, None] - parts.means
    means = update_parameters(votes, couplings, parts_layer._POSE_PRIORS, "diag")[0].mean
    expected = torch.cat([means[..., :6] @ parts.to_poses[:, :6].T, means[..., 6:] @ parts.to_poses[:, 6:].T], -1)
    looks = poses[..., :-1].flatten(1)
    torch.testing.assert_close(
        looks / looks.norm(dim=1, keepdim=True), torch.nn.functional.normalize(expected.flatten(1))
    )
    assert torch.equal(poses[..., -1] > 0, couplings.mean(1) > parts.shares)
    torch.testing.assert_close(couplings.sum(-1), torch.ones(3, 25))


def test_each_kind_of_cell_gets_parts_of_its_own():
    torch.manual_seed(0)
    kinds = torch.arange(900) % 3
    cells = 4 * torch.eye(8)[kinds] + 0.3 * torch.randn(900, 8)
    parts = Parts([8], 3)
    parts.fit(cells, torch.zeros(900, 2))
    chosen = parts(cells[:, :, None, None]).couplings[:, 0].argmax(1)
    assert len(set(zip(kinds.tolist(), chosen.tolist(), strict=True))) == len(chosen.unique()) == 3


def test_a_left_out_prediction_is_that_of_a_fit_without_the_patient(monkeypatch):
    monkeypatch.setattr(regression, "_NOISES", (0.3,))
    monkeypatch.setattr(regression, "_ROWS_AT_ONCE", 7)
    torch.manual_seed(0)
    rows, codes, groups = (
        torch.randn(20, 9),
        torch.randn(20, 2).double(),
        np.array([0, 1, 1, 5, 2] * 4) + np.arange(20) // 9,
    )
    kernel = regression.gram(rows)
    torch.testing.assert_close(kernel.float(), rows @ rows.T)
    left_out = regression.fit_regression(kernel, codes, groups, 20).left_out
    for group in set(groups):
        others = rows[groups != group].double()
        weights = torch.linalg.solve(others.T @ others + 0.3 * torch.eye(9), others.T @ codes[groups != group])
        torch.testing.assert_close(
            left_out[groups == group], rows[groups == group].double() @ weights, atol=1e-4, rtol=0
        )


def test_the_closed_form_head_needs_no_steps_and_routing_beats_uniform_coupling(on_digits):
    routed, data = on_digits
    uniform = fit("vmg_pretrained", data, options=FINE | {"uniform_coupling": True}, views=0)
    without = fit("vmg_pretrained", data, options=FINE | {"parts": 0}, views=0)
    images, labels = data.subset("val").take(slice(None))
    losses = [
        -each(images).probabilities[range(len(labels)), labels].log().mean() for each in (routed, uniform, without)
    ]
    assert losses == sorted(losses)
    assert (routed(images).classes == labels).float().mean() > 0.7
    assert uniform.models[0].parts.parts.count == 1


def test_draws_vary_where_the_heads_disagree_and_are_those_of_single_passes(on_digits):
    model = on_digits[0].models[0]
    with torch.no_grad():
        features = model.encode(on_digits[1].subset("val").pictures(slice(4)))
        drawn = model.sample(features, 3, seed=5)
        with sampling(model, 5):
            torch.testing.assert_close(drawn, torch.stack([model.classify(features).logits for _ in range(3)]))
        with sampling(model.parts, 5):
            same, other = torch.ones(1, 10), torch.zeros(1, 10)
            torch.testing.assert_close(model.parts.mixed(same, same), same)
            assert not torch.equal(model.parts.mixed(same, other), model.parts.mixed(same, other))


def test_a_checkpoint_answers_alike_and_has_no_row_for_a_patient(on_digits, tmp_path):
    predictor, data = on_digits
    predictor.save(tmp_path / "model.ckpt")
    loaded, images = capsnets.load(tmp_path / "model.ckpt"), data.subset("val").pictures(slice(4))
    torch.testing.assert_close(loaded(images), predictor.models[0](images))
    blank = small("vmg_pretrained", **FINE).parts.state_dict()
    assert {name: value.shape for name, value in loaded.parts.state_dict().items()} == {
        name: value.shape for name, value in blank.items()
    }


@pytest.mark.parametrize("useful", [0, 1])
def test_held_out_patients_give_the_weight_to_the_head_that_is_right(on_digits, useful):
    model = small("vmg_pretrained", **FINE)
    model.load_state_dict(on_digits[0].models[0].state_dict())
    torch.manual_seed(0)
    labels, logits, shares = torch.arange(600) % 10, 2 * torch.randn(2, 600, 10), []
    logits[useful] += 4 * torch.eye(10)[labels]
    for count in 5, 600:
        mix_heads([model], [HeldOutHeads(logits[:, :count], labels[:count])], None)
        shares.append(float(model.parts.mix[1, 0]))
    assert abs(shares[0] - USUAL_SHARE) < 0.15
    assert abs(shares[1] - useful) < 0.15


@pytest.mark.parametrize("name", ["vmg_pretrained", "pretrained"])
def test_views_are_dropped_where_size_is_the_answer(name, tmp_path):
    random = np.random.default_rng(0)
    labels = np.arange(80) % 2
    radii = 8 + 2 * labels
    distances = np.hypot(*(np.mgrid[:32, :32] - 15.5))
    images = (random.normal(60, 2, (80, 32, 32)) + 120 * (distances < radii[:, None, None])).astype(np.uint8)
    assert fit(name, arrays(images, labels, tmp_path), views=2).models[0].parts.views == 0


def test_views_are_kept_where_the_set_is_as_varied_as_they_are(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(80) % 2
    stripes = (torch.arange(32) // 4 % 2).float().expand(32, 32) * 0.6 + 0.2
    images = views_of(torch.stack([stripes, stripes.T])[labels, None], random.integers(2**30, size=80))
    data = arrays((255 * images[:, 0]).byte().numpy(), labels, tmp_path)
    assert fit("vmg_pretrained", data, views=2).models[0].parts.views == 2


def test_a_mask_moves_with_its_view_and_nothing_is_mirrored():
    image = torch.full((1, 1, 64, 64), 0.2)
    image[..., 20:32, 14:24] = 1
    for seed in range(8):
        view, mask = views_of(image, [seed]), moved_as_in_view((image == 1).float(), seed)
        assert mask.flatten()[view.argmax()] > 0.5
        assert mask[..., :32].sum() > mask[..., 32:].sum()


def write_lesions(root, shifted=()):
    """Each scan has two spots. The class is in the stripes behind them, and the mask marks the bright one."""
    for index in range(40):
        random, label = np.random.default_rng(index), index % 2
        pixels, mask = random.integers(60, 100, (64, 64), dtype=np.uint8), np.zeros((64, 64), np.uint8)
        (pixels if label else pixels.T)[::4] += 40
        top, left = 16 * random.integers(4, size=2)
        pixels[top : top + 16, left : left + 16], mask[top : top + 16, left : left + 16] = 250, 255
        (folder := root / "ab"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"scan{index}.png")
        Image.fromarray(np.roll(mask, 32 * (f"scan{index}.png" in shifted), 0)).save(folder / f"scan{index}_mask.png")
    return root


def lesions(root, **options):
    return ImageDataModule(DataOptions(name="folder", root=root, near_copies=False, **NO_INNER_FOLDS, **options))


@pytest.mark.parametrize("name", ["vmg_pretrained", "pretrained"])
def test_masks_teach_attention_where_to_look_and_test_masks_change_nothing(name, tmp_path):
    def share_on_spots(predictor):
        model = predictor.models[0]
        with torch.no_grad():
            shares = model.attention_shares(model.run(images))[..., 0]
        side = round(shares.shape[1] ** 0.5)
        return (shares * torch.nn.functional.adaptive_avg_pool2d((images > 0.9).float(), side).flatten(1)).sum(1).mean()

    options = {"image_size": 64}
    data = lesions(write_lesions(tmp_path / "scans"), image_size=64)
    images, manifest = data.subset("test").pictures(slice(None)), data.split()
    guided, plain = (fit(name, each, 30, options, lr=0.01) for each in (data, data.with_options(masks="none")))
    assert share_on_spots(guided) > 0.7 > 0.4 > share_on_spots(plain)

    held_out = {manifest.paths[row].name for row in manifest.leads_in("val", "calibration", "test")}
    altered = fit(name, lesions(write_lesions(tmp_path / "other", held_out), image_size=64), 30, options, lr=0.01)
    assert torch.equal(altered(images).probabilities, guided(images).probabilities)


def test_views_and_a_guide_that_cannot_be_used_are_refused(tmp_path):
    root = write_lesions(tmp_path)
    with pytest.raises(ValueError, match="guide teaches the attention"):
        capsnets.fit("cnn", lesions(root, masks="guide"), **QUIET)
    with pytest.raises(ValueError, match="views is for"):
        capsnets.fit("cnn", lesions(root), recipe=Recipe(views=1), **QUIET)


def write_pairs(root, is_either):
    """One sequence has a spot. The class is which one, or else whether exactly one has it."""
    random, rows = np.random.default_rng(0), []
    for patient in range(96):
        label, coin = patient % 2, patient // 2 % 2
        has_spot = (coin, coin ^ label) if is_either else (label, 1 - label)
        (folder := root / f"p{patient:03}").mkdir(parents=True)
        for sequence, has in zip(("t1", "t2"), has_spot, strict=True):
            voxels = random.normal(300, 25, (32, 32, 3)).astype(np.float32)
            voxels[:3], voxels[-3:] = 0, 900
            voxels[10:22, 8:24] += 450 * has
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 1, 5, 1])), folder / f"p{patient:03}_{sequence}.nii")
        rows.append({"patient": f"p{patient:03}", "label": "ab"[label]})
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return lesions(root, image_size=32, planes=1, grey_scale="percentiles")


@pytest.mark.parametrize(
    ("name", "is_either", "steps"), [("cnn", False, 40), ("cnn", True, 120), ("pretrained", False, 1)]
)
def test_a_class_that_only_the_difference_of_two_sequences_shows_is_learned(name, is_either, steps, tmp_path):
    data = write_pairs(tmp_path, is_either)
    options = {"frozen": "all"} if name == "pretrained" else {}
    torch.manual_seed(0)
    model = small(name, classes=2, pooling="auto", sequences=["t1", "t2"], stacked=True, **options)
    predictor = capsnets.fit(model, data, max_steps=steps, **QUIET)
    test = data.subset("test").take(slice(None))
    assert (predictor(test).classes == test.labels).float().mean() > 0.9


def test_a_model_gets_its_sequences_from_the_data_and_must_have_them(tmp_path):
    data = write_pairs(tmp_path, False)
    spec = capsnets.fit("cnn", data, max_steps=1, **QUIET).models[0].spec
    assert (spec["sequences"], spec["stacked"]) == (["t1", "t2"], True)
    with pytest.raises(ValueError, match=r"Create it with sequences=\['t1', 't2'\]"):
        capsnets.fit(small("cnn", classes=2, pooling="auto", sequences=["t2", "t1"]), data, **QUIET)


def test_training_on_from_a_plain_loader_leaves_no_stale_parts(on_digits):
    model, (images, labels) = copy.deepcopy(on_digits[0].models[0]), on_digits[1].subset("val").take(slice(8))
    trainer = Trainer(
        max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(ClassifierModule(model, train_size=8), torch.utils.data.DataLoader([(images, labels)], batch_size=None))
    output = model.eval().run(images)
    assert torch.equal(output.logits, output.heads.network)


@pytest.mark.parametrize(("gap", "least", "most"), [(6, 0.9, 1), (0.5, 0.3, 0.8)])
def test_a_covariate_that_settles_the_answer_is_not_drowned_by_the_network(gap, least, most, tmp_path):
    random, labels = np.random.default_rng(0), np.arange(60) % 2
    for index in range(60):
        Image.fromarray(random.integers(256, size=(32, 32), dtype=np.uint8)).save(tmp_path / f"scan{index}.png")
    files, sizes = [f"scan{index}.png" for index in range(60)], (random.normal(20, 1, 60) + gap * labels).round(2)
    pd.DataFrame({"file": files, "label": labels, "size": sizes}).to_csv(tmp_path / "labels.csv", index=False)
    predictor = fit("pretrained", lesions(tmp_path, covariates=["size"]), 20, {"covariates": {"size": None}})
    assert least < predictor.models[0].parts.mix[1, 0] < most
