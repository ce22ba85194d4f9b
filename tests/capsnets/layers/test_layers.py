import numpy as np
import pytest
import torch
from skimage import data
from skimage.feature import local_binary_pattern
from skimage.filters import gabor_kernel
from torch.distributions import Normal, kl_divergence

from capsnets.layers.stochastic import Matrices, sampling
from capsnets.layers.texture import GaborConv, LocalBinaryPatterns
from capsnets.losses import margin_loss, spread_loss
from capsnets.norm import BatchNorm, ScoreNorm
from capsnets.training.recipe import Recipe


def lbp_codes(image, *options):
    bits = LocalBinaryPatterns(*options)(image[None, None])[0].long()
    return (bits << torch.arange(len(bits))[:, None, None]).sum(0)


@pytest.mark.filterwarnings("ignore:Applying `local_binary_pattern`")
@pytest.mark.parametrize(("points", "radius"), [(8, 1), (12, 2)])
def test_lbp_gives_scikit_images_codes(points, radius):
    image = torch.rand(20, 24)
    codes = lbp_codes(image, points, radius)
    np.testing.assert_array_equal(codes, local_binary_pattern(image.double().numpy(), points, radius))


def test_lbp_on_a_photograph_differs_only_at_exact_ties():
    image = data.camera()[::4, ::4]
    codes = lbp_codes(torch.from_numpy(image) / 255).numpy()
    theirs = local_binary_pattern(image, 8, 1).astype(int)
    assert (codes == theirs).mean() > 0.98
    assert (theirs & ~codes == 0).all()  # where rounding decides a tie for them, we set the bit


@torch.no_grad()
def test_gabor_kernels_are_scikit_images():
    layer = GaborConv(1, 12, kernel_size=5)
    layer.log_sigma += 0.3 * torch.rand_like(layer.log_sigma)
    for index, kernel in enumerate(layer.kernels()[:, 0]):
        sigma_x, sigma_y = layer.log_sigma[:, index].exp().flatten().tolist()
        frequency, angle, phase = layer.log_frequency[index].exp(), layer.angle[index], layer.phase[index]
        theirs = gabor_kernel(frequency.item(), angle.item(), 1, sigma_x, sigma_y, 6, phase.item()).real
        row, column = (side // 2 for side in theirs.shape)
        np.testing.assert_allclose(kernel, theirs[row - 2 : row + 3, column - 2 : column + 3], atol=1e-6)


@torch.no_grad()
def test_the_posteriors_draws_and_kl_are_those_of_its_gaussian():
    matrices = Matrices(3, 2, init_scale=0.05, posterior_scale=0.2).eval()
    matrices.log_scale += torch.randn_like(matrices.log_scale) / 2
    posterior = Normal(matrices.mean, matrices.mean.square().mean().sqrt() * matrices.log_scale.exp())
    prior = Normal(0, (posterior.mean.square() + posterior.variance).mean().sqrt())
    torch.testing.assert_close(matrices.kl(), kl_divergence(posterior, prior).sum())
    with sampling(matrices, seed=0):
        draws = torch.stack([matrices() for _ in range(3000)])
    torch.testing.assert_close(draws.std(0), posterior.stddev, rtol=0.08, atol=0)
    assert torch.equal(matrices(), matrices.mean)


def test_losses_on_worked_examples():
    activations, labels = torch.tensor([[0.7, 0.6, 0.05], [0.0, 0.0, 1.0]]), torch.tensor([0, 2])
    assert spread_loss(activations, labels, 0.4).tolist() == pytest.approx([0.3**2, 0])
    assert margin_loss(activations, labels).tolist() == pytest.approx([0.2**2 + 0.5 * 0.5**2, 0])


def test_schedules():
    recipe = Recipe(lr=1, warmup=0.2, kl=0.5, kl_warmup=0.5)
    assert [recipe.learning_rate(at) for at in (0.1, 0.2, 0.6, 1)] == pytest.approx([0.5, 1, 0.5, 0])
    assert [recipe.kl_weight(at) for at in (0, 0.25, 0.9)] == [0, 0.25, 0.5]


@pytest.mark.parametrize("norm", [BatchNorm, ScoreNorm])
def test_running_statistics_start_from_the_data_and_then_move_as_pytorchs(norm):
    ours, theirs = norm(3), torch.nn.BatchNorm1d(3)
    first = 1e-2 * torch.randn(50, 3)
    ours(first)
    torch.testing.assert_close(ours.running_var, first.var(0), atol=0, rtol=1e-4)
    ours.num_batches_tracked.fill_(100)
    theirs.load_state_dict(ours.state_dict())
    second = torch.randn(50, 3)
    torch.testing.assert_close(ours(second), theirs(second))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours(second[:1]), theirs.eval()(second[:1]))
