import copy

import pytest
import torch

from capsnets.norm import refresh_statistics
from capsnets.training.optimizers import orthogonalise, orthogonalise_matrices
from capsnets.training.recipe import Recipe
from tests.capsnets.models.test_models import settled, small
from tests.helpers import QUICK, capsnets_cli, read_csv, read_json


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (60, 4, 3, 3)])
def test_muons_direction_is_near_the_polar_factor(shape):
    gradient = torch.randn(shape)
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    in_singular_basis = left.T @ orthogonalise(gradient).flatten(1) @ right.T
    torch.testing.assert_close(in_singular_basis, in_singular_basis.diagonal().diag(), atol=1e-4, rtol=0)
    assert 0.65 < in_singular_basis.diagonal().min() <= in_singular_basis.diagonal().max() < 1.25


def step(model, optimizer, images):
    torch.manual_seed(0)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), torch.arange(len(images))).backward()
    optimizer.step()


def test_muon_takes_over_the_hidden_filters_alone():
    first, images = small("cnn"), torch.rand(4, 1, 32, 32)
    second = copy.deepcopy(first)
    for model, muon in (first, 0), (second, 3):
        step(model, Recipe(muon=muon, weight_decay=0.1).optimizer(model), images)
    pairs = zip(first.named_parameters(), second.parameters(), strict=True)
    differing = [name for (name, own), other in pairs if not torch.allclose(own, other, atol=1e-6)]
    assert differing == ["stem.2.0.weight", "stem.4.0.weight", "hidden.1.0.weight"]


@pytest.mark.parametrize("shape", [(9, 2), (2, 9)])
def test_muon_takes_a_layers_matrices_as_one_map_of_pose_rows(shape):
    matrices = orthogonalise_matrices(torch.randn(*shape, 4, 4) * torch.linspace(0.3, 3, 4))
    rows = torch.eye(4 * shape[0]).view(-1, shape[0], 4)
    gains = torch.linalg.svdvals(torch.einsum("bnm,nkmj->bkj", rows, matrices).flatten(1))
    assert 0.65 < gains.min() <= gains.max() < 1.25
    with pytest.raises(ValueError, match="matrix_muon"):
        Recipe(matrix_muon=1).optimizer(small("cnn"))


def test_muon_goes_on_exactly_from_its_saved_state():
    first, images, recipe = small("vmg_plus"), torch.rand(4, 1, 32, 32), Recipe(muon=3)
    optimizer = recipe.optimizer(first)
    step(first, optimizer, images)
    second = copy.deepcopy(first)
    restored = recipe.optimizer(second)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(first, optimizer, images)
    step(second, restored, images)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("schedule", "rates"), [("linear", [0.5, 1, 0.75, 0]), ("cosine", [0.5, 1, 0.8536, 0])])
def test_the_rate_warms_up_and_falls_to_zero(schedule, rates):
    recipe = Recipe(lr=1, warmup=0.2, schedule=schedule)
    assert [recipe.learning_rate(progress) for progress in (0.1, 0.2, 0.4, 1)] == pytest.approx(rates, abs=1e-4)


def test_refreshed_statistics_forget_the_old_weights():
    model, images = settled(small("vmg_plus", posterior=False, readout=False)), torch.rand(256, 1, 32, 32)
    model.head.matrices.mean.data *= 3
    expected = copy.deepcopy(model).train()(images)
    assert (model(images) - expected).abs().max() > 5
    refresh_statistics(model, [images])
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(model(images), expected, atol=0.02, rtol=0.01)


def test_validation_is_sound_at_a_high_constant_rate(tmp_path):
    options = "recipe.schedule=constant", "trainer.max_epochs=4", "uncertainty.samples=2"
    options += "data.val_fraction=0.3", "data.calibration_fraction=0.1", "data.test_fraction=0.02"
    capsnets_cli("model=vmg_plus", "model.widths=[8,8,8,8,8,16,2]", *options, f"out={tmp_path}")
    for row in read_csv(tmp_path / "metrics.csv"):
        assert float(row["val/accuracy"]) > float(row["train/accuracy"]) - 0.05


def test_vmg_plus_is_evaluated_and_explained_like_vmg(tmp_path):
    tasks = "then=[eval,explain]", "eval.robustness_images=4", "explain.images=2", "explain.examples=1"
    capsnets_cli("model=vmg_plus", *QUICK[1:], "trainer.max_steps=6", *tasks, f"out={tmp_path}")
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["test/epistemic"] > 0
    assert {"ood/noise/default/auroc", "explain/relevance_path/deletion_auc"} <= metrics.keys()
