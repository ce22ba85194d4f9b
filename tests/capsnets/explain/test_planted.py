"""Heat maps against a known truth: planted lesions, and a part that is missing."""

import pytest
import torch

from capsnets.explain import attribute, relevance_path
from capsnets.explain.integrated_gradients import _spread, blurred_baseline, integrate_effects
from capsnets.explain.lesions import KINDS, Lesions
from capsnets.explain.localisation import measure_localisation
from capsnets.explain.pointing import pointing, share_inside
from capsnets.norm import refresh_statistics
from capsnets.training.recipe import Recipe
from datamodules.read.blur import gaussian_blur
from tests.capsnets.models.test_models import settled, small
from tests.helpers import capsnets_cli, read_json, refusal

SIDE = 24
LESIONS = Lesions(radius=0.12, contrast=0.35)


def scans(count):
    """Smooth anatomy, with a white marker that says nothing."""
    images = 0.5 + gaussian_blur(torch.randn(count, 1, SIDE, SIDE), 3) / 2
    images[..., 1:4, 1:4] = 1
    return images.clamp(0, 1)


def taught(classes, batch, steps, seed=0):
    torch.manual_seed(seed)
    model = small("vmg_plus", classes=classes, image_size=SIDE)
    optimizer = Recipe(lr=0.01).optimizer(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)  # at a constant rate, the last step is luck
    for _ in range(steps):
        images, labels = batch()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    refresh_statistics(model.eval(), [batch()[0] for _ in range(4)])
    return model


@pytest.fixture(scope="module")
def lesion_model():
    return taught(len(KINDS), lambda: LESIONS.plant(scans(24), torch.arange(24) % 4, torch.default_generator)[:2], 250)


def test_a_lesion_is_where_its_mask_is_and_where_it_can_be_seen():
    halves = torch.full((50, 1, 64, 64), 0.6)
    halves[..., :32] = 0
    images, kinds, masks = Lesions().plant_each_kind(halves)
    change = (images - halves[:1])[:, 0]
    assert torch.equal(images[kinds == 0], halves)
    assert not masks[kinds == 0].any()
    assert pointing(-change, masks)[kinds == 1].min() == pointing(change, masks)[kinds == 2].min() == 1
    assert change[kinds == 1].amin((1, 2)).max() < -0.2  # so none lies on the black half
    stripes = (change * masks)[kinds == 3]
    assert stripes.amin((1, 2)).max() < -0.15 < 0.15 < stripes.amax((1, 2)).min()
    assert len(masks[kinds == 2].flatten(1).unique(dim=0)) == 50
    with pytest.raises(ValueError, match="larger radius"):
        Lesions().plant_each_kind(halves[..., :16, :16])


def test_the_path_finds_every_kind_and_brightness_misses_the_dark(lesion_model):
    planted = LESIONS.plant_each_kind(scans(64))
    found = measure_localisation(lesion_model, planted, ["relevance_path", "intensity"], "weights")
    assert min(found.accuracy.values()) > 0.85
    path = found.metrics["relevance_path"]
    assert min(path[f"pointing/{kind}"] for kind in KINDS[1:]) >= 0.85
    assert path["randomised_correlation"] <= 0.25
    assert found.metrics["intensity"]["pointing/dark"] == 0
    released = measure_localisation(lesion_model, planted, ["relevance_path"], "contribution")
    assert released.metrics["relevance_path"]["pointing/dark"] < 0.3


def test_each_class_gets_its_own_lesion_of_two(lesion_model):
    dark = LESIONS.plant(scans(32), torch.full((32,), 1), torch.default_generator)
    bright = LESIONS.plant(dark.images, torch.full((32,), 2), torch.default_generator)
    for kind, own, other in (1, dark.masks, bright.masks), (2, bright.masks, dark.masks):
        maps = attribute(lesion_model, bright.images, kind)
        assert (maps * own).sum() > 2 * (maps * other).sum()


def test_the_capsules_effects_and_the_pixels_add_up_to_the_change_in_log_odds(lesion_model):
    images, kinds, _ = LESIONS.plant(scans(96), 1 + torch.arange(96) % 3, torch.default_generator)
    with torch.no_grad():
        sharp, blurred = (
            lesion_model(version).double().softmax(1)[range(96), kinds].logit()
            for version in (images, blurred_baseline(lesion_model, images))
        )
        effects = integrate_effects(lesion_model, images, lesion_model.encode(images), kinds)
    for parts in effects.capsules["primary"], effects.pixels:
        assert float(parts.sum()) == pytest.approx(float((sharp - blurred).sum()), rel=0.15)
    claims = effects.capsules["primary"].relu()
    relevance = relevance_path(lesion_model, images, kinds).levels["primary"].relevance
    torch.testing.assert_close(relevance, claims / claims.sum((1, 2, 3), keepdim=True))


def frames(count):
    """A frame on black, of any place, brightness and sharpness. In class 1 it has a gap along its top."""
    images = torch.zeros(count, 1, SIDE, SIDE)
    labels = torch.arange(count) % 2
    gaps = torch.zeros(count, SIDE, SIDE, dtype=torch.bool)
    for image, gap, label in zip(images, gaps, labels, strict=True):
        top, left, start = torch.randint(1, 8, (3,)).tolist()
        image[:, top : top + 16, left : left + 16] = 0.5 + torch.rand(()) / 2
        image[:, top + 4 : top + 12, left + 4 : left + 12] = 0
        gap[top : top + 4, left + 2 + start : left + 6 + start] = bool(label)
    images *= ~gaps[:, None]
    return images.lerp(gaussian_blur(images, 2), 0.8 * torch.rand(count, 1, 1, 1)) * ~gaps[:, None], labels, gaps


def test_the_path_shows_a_part_that_is_missing():
    """Over three networks, since one alone points at the gap in anything from a fifth to all of the images."""
    models = [taught(2, lambda: frames(16)[:2], 250, seed) for seed in range(3)]
    images, labels, gaps = (part[1::2] for part in frames(128))
    assert all(torch.equal(model(images).argmax(1), labels) for model in models)
    maps, by_brightness = (
        torch.cat([attribute(model, images, rule=rule) for model in models]) for rule in ("weights", "contribution")
    )
    gaps = gaps.repeat(3, 1, 1)
    with_rim = torch.nn.functional.max_pool2d(gaps.float(), 3, 1, 1)  # the cut ends show a gap as much as its inside
    assert pointing(maps, with_rim).mean() > 0.5
    area = gaps.float().mean()
    assert share_inside(maps, gaps).mean() > 2 * area
    assert share_inside(by_brightness, gaps).max() < area / 10


@pytest.mark.parametrize("size", [64, 56])
def test_on_a_backbones_grid_the_map_is_where_the_cell_that_counts_lies(size):
    model = settled(small("pretrained", image_size=size))
    cells = torch.zeros(1, 4, 4)
    cells[0, 1, 2] = 1
    pixels = _spread(model, cells)[0]
    centre = [float(pixels.sum(axis) @ (torch.arange(size) + 0.5)) + (64 - size) / 2 for axis in (1, 0)]
    assert (float(pixels.sum()), *centre) == pytest.approx((1, 24, 40), abs=1e-3)


def test_pixels_that_the_model_cannot_see_get_nothing_and_change_nothing():
    model = settled(small("vmg_plus", region="border"))
    images = torch.rand(2, 1, 32, 32)
    maps = attribute(model, images, 0)
    assert not maps[:, ~model.visible].any()
    torch.testing.assert_close(attribute(model, model.mask(images), 0), maps)


def test_a_model_made_in_inference_mode_is_explained():
    model = settled(small("vmg_plus"))
    images = torch.rand(2, 1, 32, 32)
    with torch.inference_mode():
        twin = small("vmg_plus").eval()
        twin.load_state_dict(model.state_dict())
        maps = attribute(twin, images, 0)
    torch.testing.assert_close(maps, attribute(model, images, 0))


def test_the_task_trains_scores_and_takes_its_own_checkpoint_back(pictures, trained, tmp_path, capsys):
    scored = (
        "task=planted",
        "data=folder",
        f"data.root={pictures}",
        "planted.images=2",
        "planted.methods=relevance_path",
    )
    capsnets_cli(*scored, "model=vmg_plus", "planted.steps=2", "data.batch_size=4", f"out={tmp_path}/a")
    assert "no map can show what the model does not see" in capsys.readouterr().err
    capsnets_cli(*scored, f"ckpt={tmp_path}/a/checkpoints/planted.ckpt", f"out={tmp_path}/b")
    first, again = (read_json(tmp_path / name / "metrics.json") for name in "ab")
    for key in "lesion_share", "randomised_correlation", "pointing/dark":
        assert again[f"planted/relevance_path/{key}"] == pytest.approx(first[f"planted/relevance_path/{key}"], abs=1e-4)
    assert "Leave ckpt= out" in refusal(*scored, f"ckpt={trained}/checkpoints/best.ckpt", f"out={tmp_path}/c")
