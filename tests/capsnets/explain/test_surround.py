"""The black surround of a scan, the filling of gaps, and the passes of a backbone that a map takes."""

import pytest
import torch

from capsnets.explain import attribute, deletion_curve, insertion_curve
from capsnets.explain.filling import fill_from_neighbours
from capsnets.explain.heatmaps import heatmaps_of, scaled_to_shares
from capsnets.explain.integrated_gradients import integrate_effects, smooth_effects
from capsnets.explain.remembering import remembered_features
from capsnets.explain.surround import field_of_view
from tests.capsnets.models.test_models import settled, small
from tests.helpers import ON_BACKBONES

SIDE = 128
STEPS = torch.linspace(-1, 1, SIDE)
DISC = torch.hypot(STEPS[:, None], STEPS) < 0.9


def fundus(count):
    return (0.2 + 0.8 * torch.rand(count, 1, SIDE, SIDE)) * DISC + 0.02 * torch.rand(count, 1, SIDE, SIDE) * ~DISC


def test_corners_are_outside_the_field_of_view_and_a_black_cyst_or_shadow_is_inside():
    images = fundus(3)
    images[1, :, 50:70, 50:70] = 0
    images[1, :, 90:, 60:66] = 0
    images[0, :, 3, [3, -3]] = 0.1
    images[2] = 0
    field = field_of_view(images)
    assert torch.equal(field[0], DISC)
    assert torch.equal(field[1, :115], DISC[:115])
    assert field[2].all()


@pytest.mark.parametrize("name", ON_BACKBONES)
def test_a_backbones_map_leaves_the_black_corners_dark(name):
    model, images, classes = settled(small(name, image_size=SIDE)), fundus(2), torch.tensor([0, 1])
    effects = integrate_effects(model, images, model.encode(images), classes, by_cells=True).pixels
    assert not effects[:, :4, :4].any()
    maps = heatmaps_of([model], images, classes)
    assert not maps[:, ~DISC].any()
    assert maps[:, DISC].abs().sum(1).min() > 0


def test_an_effect_in_a_corner_is_no_brighter_than_in_the_middle():
    effects = torch.zeros(1, 32, 32)
    effects[0, 0, 0] = effects[0, 16, 16] = 1
    smooth = smooth_effects(small("cnn"), effects)[0]
    assert float(smooth[0, 0]) == pytest.approx(float(smooth[16, 16]), rel=0.01)


def test_an_ensembles_maps_of_several_classes_take_one_pass_of_the_backbone(monkeypatch):
    models = [settled(small("vmg_pretrained", frozen="all")) for _ in range(2)]
    models[1].stem = stem = models[0].stem
    images, classes = torch.rand(2, 1, 32, 32), torch.tensor([0, 1])
    expected, passed, compute = heatmaps_of(models, images, classes), [], stem.compute
    monkeypatch.setattr(stem, "compute", lambda pixels: passed.append(len(pixels)) or compute(pixels))
    with remembered_features(models):
        torch.testing.assert_close(heatmaps_of(models, images, classes), expected)
        attribute(models[0], images[[1, 1, 1]], torch.arange(3))
    assert passed == [2]
    assert stem.lookup is None


@pytest.mark.parametrize("side", [32, 27])
def test_a_gap_is_filled_from_its_rim_whatever_it_held(side):
    ramp = torch.linspace(0.1, 0.9, side).expand(1, 1, side, side)
    is_kept = torch.ones_like(ramp, dtype=torch.bool)
    is_kept[..., 7:20, 6:19] = False
    filled = fill_from_neighbours(ramp.masked_fill(~is_kept, 1), is_kept)
    assert torch.equal(filled[is_kept], ramp[is_kept])
    assert (filled - ramp).abs().max() < 0.04
    torch.testing.assert_close(fill_from_neighbours(ramp, is_kept & False), torch.full_like(ramp, 0.5))


@pytest.mark.parametrize("spot", [0.0, 1.0])
def test_the_default_test_removes_a_dark_spot_as_it_does_a_bright_one(spot):
    def sees_spot(images):
        contrast = (images[:, 0, 4:8, 4:8].mean((1, 2)) - images[:, 0, 8:12, 4:8].mean((1, 2))).abs()
        return torch.stack([40 * (contrast - 0.25), 0 * contrast], 1)

    images, heatmaps, first = torch.full((1, 1, 16, 16), 0.5), torch.zeros(1, 16, 16), torch.tensor([0])
    images[..., 4:8, 4:8], heatmaps[:, 4:8, 4:8], heatmaps[:, 8:12, 4:8] = spot, 2, 1
    deleted, inserted = (curve(sees_spot, images, heatmaps, first)[0] for curve in (deletion_curve, insertion_curve))
    assert deleted.tolist() == pytest.approx([1] + [0] * 16, abs=1e-3)
    assert inserted.tolist() == pytest.approx([0, 0] + [1] * 15, abs=1e-3)


def test_a_slices_peak_rises_with_its_share_and_an_even_map_stays_dark():
    maps = torch.tensor([[[9.0, -18]], [[1, 2]], [[3, 3]]])
    shares = torch.tensor([0.025, 0.4, 0.4])
    assert scaled_to_shares(maps, shares, True)[:, 0].tolist() == [[0.25, -0.5], [0.5, 1], [0, 0]]
    assert scaled_to_shares(torch.tensor([[[4.0, 1, -9]]]), shares[:1], False).tolist() == [[[1, 0.25, 0]]]
