from unittest import mock

import pytest
import torch

import capsnets
from capsnets.explain import Diagnosis, attribute, deletion_curve, insertion_curve, relevance_path
from capsnets.explain.diagnosis import presence_and_agreement
from capsnets.explain.faithfulness import area, rank_correlation, shuffle_weights
from capsnets.explain.methods import EVERY_METHOD
from capsnets.explain.pointing import pointing
from capsnets.explain.receptive_field import receptive_field
from capsnets.explain.relevance import EVERY_RULE, RULES
from capsnets.explain.trace import Link, trace
from capsnets.training.recipe import Recipe
from tests.capsnets.formats.test_formats import RAMP, STORED
from tests.capsnets.models.test_models import settled, small
from tests.helpers import IMAGE_MODELS, WITHOUT_CAPSULES

CAPSULE_MODELS = [name for name in IMAGE_MODELS if name not in WITHOUT_CAPSULES]


@pytest.mark.parametrize("name", CAPSULE_MODELS)
@pytest.mark.parametrize("size", [32, 64])
def test_relevance_is_conserved_and_the_forward_rules_take_no_backward_pass(name, size):
    model, images = settled(small(name, 3, image_size=size)), torch.rand(3, 3, size, size)
    images[2] = 0
    for rule in EVERY_RULE:
        grad = None if rule in RULES else torch.autograd.grad
        with mock.patch("torch.autograd.backward", None), mock.patch("torch.autograd.grad", grad):
            path = relevance_path(model, images, torch.tensor([0, 4, 9]), rule)
        for relevance in path.heatmap, *(level.relevance for level in path.levels.values()):
            assert relevance.min() >= 0
            torch.testing.assert_close(relevance.flatten(1).sum(1), torch.ones(3))
        assert path.heatmap.shape == (3, size, size)
        assert not torch.equal(path.heatmap[0], relevance_path(model, images, 3, rule).heatmap[0])


@pytest.mark.parametrize(
    ("rule", "thousandths"),
    [
        ("contribution", [0.1234, 3.3121, 5.0263]),
        ("agreement", [1.2259, 4.5995, 3.2694]),
        ("coupling", [1.5604, 4.7669, 3.0807]),
    ],
)
def test_the_first_releases_rules_give_what_it_gave(rule, thousandths):
    heatmap = relevance_path(capsnets.load(STORED / "v1/checkpoints/best.ckpt"), RAMP, 3, rule).heatmap[0]
    assert (1000 * heatmap[[8, 16, 24], [20, 16, 8]]).tolist() == pytest.approx(thousandths, abs=0.01)


@pytest.mark.parametrize("name", CAPSULE_MODELS)
def test_a_capsules_field_holds_every_pixel_that_moves_it(name):
    model, images = settled(small(name, image_size=64)), torch.rand(2, 1, 64, 64).requires_grad_()
    for parameter in model.stem.parameters():  # a residual branch starts at zero
        parameter.data += 0.05 * (parameter == 0)
    field = trace(model, images)[0].field
    model.run(images).layers["primary"][0][:, 1, 1].sum().backward()
    rows = images.grad.abs().sum((0, 1, 3)).nonzero()
    first = field.stride - field.padding
    assert (rows.min(), rows.max()) == (max(first, 0), min(first + field.size - 1, 63))


class Residual(torch.nn.Module):
    """The shortcut is registered last, and the main branch is padded by hand and dilated."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Conv2d(1, 2, 3, stride=2)
        self.second = torch.nn.Conv2d(2, 2, 3, padding=2, dilation=2)
        self.shortcut = torch.nn.Conv2d(1, 2, 1, stride=2)

    def forward(self, images):
        main = self.second(self.first(torch.nn.functional.pad(images, (1, 1, 1, 1))))
        return torch.nn.functional.avg_pool2d(main + self.shortcut(images), 3, 2, 1)


def test_a_residual_stems_field_is_the_union_of_its_branches():
    stem = Residual()
    images = torch.rand(1, 1, 64, 64, requires_grad=True)
    stem(images)[0, :, 7, 7].sum().backward()
    field = receptive_field(stem)
    assert field.stride == 4
    assert torch.equal(field.visibility(16, 64)[7] > 0, images.grad[0, 0].abs().sum(1) > 0)


def test_a_field_weighs_pixels_by_their_paths():
    stem = torch.nn.Sequential(*(torch.nn.Conv2d(1, 1, *shape, bias=False) for shape in ((4, 2, 1), (3, 1, 1), (2, 2))))
    for parameter in stem.parameters():
        torch.nn.init.ones_(parameter)
    images = torch.zeros(1, 1, 32, 32, requires_grad=True)
    stem(images)[0, 0, 4, 4].backward()
    paths = images.grad[0, 0].sum(0)
    torch.testing.assert_close(receptive_field(stem).visibility(8, 32)[4], paths / paths.max())


def test_strided_fields_cover_the_image_evenly():
    cover = receptive_field(small("vmg_plus", image_size=128).stem).visibility(8, 128).sum(0)[60:68]
    torch.testing.assert_close(cover, cover.mean().expand(8))


def patch_task(count):
    """A patch's texture decides the class. A brighter patch with stronger edges is a decoy."""
    images, labels = 0.1 + 0.1 * torch.rand(count, 1, 32, 32), torch.arange(count) % 2
    stripes = 0.6 * (torch.arange(8) % 2).expand(8, 8)
    images[:, 0, 6:14, 6:14] = torch.where(labels[:, None, None] == 0, stripes, stripes.T)
    images[:, 0, 18:26, 18:26] = 0.9 * ((torch.arange(8) + torch.arange(8)[:, None]) % 2) + 0.1 * torch.rand(
        count, 8, 8
    )
    return images, labels


@pytest.fixture(scope="module")
def patch_model():
    torch.manual_seed(0)
    model = small("vmg", classes=2)
    optimizer = Recipe(lr=0.005).optimizer(model)
    for _ in range(120):
        images, labels = patch_task(16)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("rule", ["weights", "contribution"])
def test_the_path_finds_the_deciding_patch_and_needs_the_weights_to(patch_model, rule):
    images, labels = patch_task(16)
    assert torch.equal(patch_model(images).argmax(1), labels)

    def patch_and_decoy(maps):
        return maps[:, 6:14, 6:14].sum() / maps.sum(), maps[:, 18:26, 18:26].sum() / maps.sum()

    path = attribute(patch_model, images, rule=rule)
    patch, decoy = patch_and_decoy(path)
    assert patch > decoy
    assert patch > 3 * patch_and_decoy(attribute(patch_model, images, method="intensity"))[0]

    # With shuffled weights, which of the two gets the relevance is a matter of chance.
    unlearned = [attribute(shuffle_weights(patch_model, seed), images, labels, rule=rule) for seed in range(48)]
    assert {bool(torch.gt(*patch_and_decoy(maps))) for maps in unlearned} == {True, False}
    assert rank_correlation(path, path, images).min() > 0.99 > rank_correlation(path, unlearned[0], images).max()


@pytest.mark.parametrize("method", EVERY_METHOD)
@pytest.mark.parametrize("name", ["vmg", "cnn", "multilane"])
def test_every_method_gives_a_map_even_in_inference_mode(name, method):
    model = settled(small(name, 3))
    with torch.inference_mode():
        images = torch.rand(2, 3, 32, 32)
        if (name, method) == ("cnn", "relevance_path"):
            with pytest.raises(ValueError, match="no capsules"):
                attribute(model, images, 1, method)
        else:
            maps = attribute(model, images, 1, method)
            assert maps.shape == (2, 32, 32)
            assert maps.isfinite().all()


def test_curves_on_a_model_whose_answer_is_known():
    def share_of_ink(images):
        ink = images.sum((1, 2, 3)) / 10
        return torch.stack([ink, 1 - ink], dim=1).clamp_min(1e-12).log()

    images, first = torch.tensor([[[[1.0, 2], [3, 4]]]]), torch.tensor([0])
    assert deletion_curve(share_of_ink, images, images[0], first, 4, "black")[0].tolist() == pytest.approx(
        [1, 0.6, 0.3, 0.1, 0], abs=1e-6
    )
    insertion = insertion_curve(share_of_ink, images, images[0], first, 2, "black")
    assert area(insertion).item() == pytest.approx(0.6)
    assert deletion_curve(share_of_ink, torch.full((1, 1, 2, 2), 2.0), images[0], first, 2, "blur")[
        0
    ].tolist() == pytest.approx([0.8] * 3)


def test_patches_go_whole_and_in_the_order_of_their_means():
    seen = []

    def record(images):
        seen.append(images[0, 0])
        return torch.zeros(1, 2)

    heatmap = torch.tensor([[5.0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 1, 1], [0, 0, 1, 1]])
    deletion_curve(record, torch.ones(1, 1, 4, 4), heatmap[None], torch.tensor([0]), 4, "black", patches=2)
    left = [[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0]]
    assert torch.equal(torch.stack(seen), torch.tensor(left).view(5, 2, 2).kron(torch.ones(1, 2, 2)))


def test_pointing_shares_ties_and_passes_over_empty_masks():
    maps = torch.tensor([[[3.0, 0], [2, 2]], [[0, 3], [2, 2]], [[1, 1], [1, 1]], [[3, 0], [0, 0]]])
    masks = torch.tensor([[255, 0], [0, 0]]).repeat(4, 1, 1)
    masks[1] //= 255
    masks[3] = 0
    assert pointing(maps, masks).tolist() == pytest.approx([1, 0, 0.25, torch.nan], nan_ok=True)


@pytest.mark.parametrize("gaussian", [True, False])
def test_absent_parts_are_told_from_disagreeing_ones(gaussian):
    votes = (1 + 0.1 * torch.randn(1, 1, 50, 1, 16)).repeat(1, 1, 1, 3, 1)
    weights = torch.tensor([1, 0.1, 1]).expand(1, 1, 50, 3)
    votes[..., 2, :] *= torch.randn(50, 16).sign()
    presence, agreement = presence_and_agreement(Link("", (), None, None, votes, weights, None, gaussian))
    diagnosis = Diagnosis(torch.tensor([0]), presence / presence[0, 0], agreement / agreement[0, 0])
    assert [diagnosis.verdict(0, label) for label in range(3)] == ["chosen", "parts absent", "parts disagree"]


@pytest.mark.parametrize("name", ["vmg", "vb", "em"])
def test_a_votes_support_is_the_slope_of_its_class_logit(name):
    options = {"readout": False} if name.startswith("vmg") else {}  # which is no part of the routing
    model, images = settled(small(name, uniform_coupling=True, **options)).double(), torch.rand(1, 1, 32, 32).double()
    link, routing = trace(model, images)[-1], model.head.routing
    votes, activations = link.votes[:, 0], (10 * link.weights[:, 0, :, 0]).requires_grad_()
    parents = routing.fit(votes, activations, lambda logits: logits.log_softmax(-1), votes.shape[1] / 10)
    (slopes,) = torch.autograd.grad(routing.activate(parents, votes.shape[1] / 10)[0, 3], activations)
    support = link.support.of(votes, torch.full_like(link.weights[:, 0], 0.1))[0, :, 3]
    assert torch.corrcoef(torch.stack([slopes[0], support]))[0, 1] > 0.999
    assert support.std().item() == pytest.approx(slopes.std().item(), rel=0.02)
