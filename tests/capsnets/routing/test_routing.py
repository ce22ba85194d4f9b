"""Each routing reference against an outside implementation, or a slow loop written from its paper."""

import itertools
import math
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import digamma, expit, gammaln, multigammaln, softmax
from sklearn.mixture import BayesianGaussianMixture

from capsnets.layers import Capsules, ClassCapsules, ConvCapsules
from capsnets.routing import EMRouting, Priors, VBRouting, dynamic_routing, vmg_routing
from capsnets.routing.dynamic import squash
from capsnets.routing.kmeans import kmeans_routing
from capsnets.routing.vb import negative_entropy

D = 16
PRIORS = [Priors(), Priors(alpha0=0.4, beta0=2.5, m0=0.3, psi0=0.7, nu0=20)]


def random_votes(batch=2, children=24, parents=3):
    return torch.randn(batch, children, parents, D).double(), torch.rand(batch, children).double()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", ["diag", "full"])
@pytest.mark.parametrize("priors", PRIORS)
def test_vmg_is_scikit_learns_bayesian_mixture(covariance, priors):
    points, start = torch.randn(60, D).double() + torch.randint(3, (60, 1)), torch.randn(60, 3).double().softmax(1)

    class FromOurStart(BayesianGaussianMixture):
        def _initialize_parameters(self, x, *_, **__):
            self._initialize(x, start.numpy())

    gaps = []
    for steps in 1, 2, 5:
        theirs = FromOurStart(
            n_components=3,
            covariance_type=covariance,
            max_iter=steps,
            tol=0,
            reg_covar=0,
            weight_concentration_prior_type="dirichlet_distribution",
            weight_concentration_prior=priors.alpha0,
            mean_precision_prior=priors.beta0,
            mean_prior=np.full(D, priors.m0),
            degrees_of_freedom_prior=priors.degrees(D),
            covariance_prior=priors.psi0 * (np.ones(D) if covariance == "diag" else np.eye(D)),
        ).fit(points.numpy())
        votes = points[None, :, None].expand(1, 60, 3, D)
        ours = vmg_routing(votes, torch.ones(1, 60).double(), steps + 1, covariance, start[None], priors)
        np.testing.assert_allclose(ours.mean[0], theirs.means_, atol=1e-10)
        gaps.append(ours.elbo.item() - theirs.lower_bound_)
    assert np.ptp(gaps) < 1e-8


def equation_32(x, a, r, priors, covariance):
    """Every term of the bound, with the parameters of equations 23 and 25."""
    w, parents = a[:, None] * r, r.shape[1]
    alpha0, beta0, nu0, m0 = priors.alpha0, priors.beta0, priors.degrees(D), np.full(D, priors.m0)
    inverse_w0, y = priors.psi0 * np.eye(D), w.sum(0)
    alpha, beta, nu = alpha0 + y, beta0 + y, nu0 + y
    log_pi = digamma(alpha) - digamma(alpha.sum())

    def log_b(scale, degrees):
        return -degrees / 2 * np.linalg.slogdet(scale)[1] - degrees * D / 2 * np.log(2) - multigammaln(degrees / 2, D)

    def log_c(concentration):
        return gammaln(concentration.sum()) - gammaln(concentration).sum()

    bound = (w * log_pi).sum() - (w * np.log(r)).sum()
    bound += log_c(np.full(parents, alpha0)) + (alpha0 - 1) * log_pi.sum() - ((alpha - 1) * log_pi).sum() - log_c(alpha)
    for k in range(parents):
        centre = w[:, k] @ x[:, k] / y[k]
        s = (w[:, k, None] * (x[:, k] - centre)).T @ (x[:, k] - centre) / y[k]
        m = (beta0 * m0 + y[k] * centre) / beta[k]
        inverse = inverse_w0 + y[k] * s + beta0 * y[k] / beta[k] * np.outer(centre - m0, centre - m0)
        wk = np.linalg.inv(inverse if covariance == "full" else np.diag(np.diag(inverse)))
        log_lambda = digamma((nu[k] - np.arange(D)) / 2).sum() + D * np.log(2) + np.linalg.slogdet(wk)[1]
        misfit = nu[k] * np.trace(s @ wk) + nu[k] * (centre - m) @ wk @ (centre - m)
        bound += y[k] * (log_lambda - D / beta[k] - misfit - D * np.log(2 * np.pi)) / 2
        drift = beta0 * nu[k] * (m - m0) @ wk @ (m - m0)
        bound += (D * np.log(beta0 / (2 * np.pi)) + log_lambda - D * beta0 / beta[k] - drift) / 2
        bound += log_b(np.linalg.inv(inverse_w0), nu0) + (nu0 - D - 1) / 2 * log_lambda
        bound -= nu[k] * np.trace(inverse_w0 @ wk) / 2
        wishart_entropy = -log_b(wk, nu[k]) - (nu[k] - D - 1) / 2 * log_lambda + nu[k] * D / 2
        bound -= log_lambda / 2 + D / 2 * np.log(beta[k] / (2 * np.pi)) - D / 2 - wishart_entropy
    return bound


@pytest.mark.parametrize("covariance", ["diag", "full"])
@pytest.mark.parametrize("priors", PRIORS)
def test_the_elbo_is_equation_32_and_never_falls(covariance, priors):
    votes, activations = random_votes()
    votes *= 0.3
    fits = [vmg_routing(votes, activations, steps, covariance, priors=priors) for steps in range(1, 9)]
    for fit in fits[:3]:
        expected = equation_32(
            votes[0].numpy(), activations[0].numpy(), fit.responsibilities[0].numpy(), priors, covariance
        )
        assert fit.elbo[0].item() == pytest.approx(expected, rel=1e-9)
    rises = torch.stack([fit.elbo for fit in fits]).diff(dim=0)
    assert (rises > -1e-9).all()
    assert (rises[0] > 1e-3).all()


@pytest.mark.parametrize("covariance", ["diag", "full"])
@pytest.mark.parametrize("scale", [0, 1e6])
def test_vmg_stays_finite_for_identical_votes_and_a_hard_start(covariance, scale):
    votes = (scale * torch.randn(1, 1, 1, D)).repeat(1, 9, 3, 1).requires_grad_()
    fit = vmg_routing(votes, torch.ones(1, 9), 3, covariance, torch.eye(3).repeat(3, 1)[None])
    (fit.elbo.sum() + fit.mean.sum()).backward()
    assert all(part.isfinite().all() for part in (*fit, votes.grad))


@pytest.mark.parametrize(
    ("options", "said"),
    [({"iterations": 0}, "iterations"), ({"covariance": "ful"}, "full"), ({"responsibilities": torch.ones(2)}, "24")],
)
def test_vmg_refuses_bad_arguments(options, said):
    with pytest.raises(ValueError, match=said):
        vmg_routing(*random_votes(), **options)


def slow_layer(children, matrices, gaussian, iterations=3):
    """A 3x3 layer of stride 1, where each child is normalised over all parents, at all positions, that see it."""
    poses, activations = children.poses[0].numpy(), children.activations[0].numpy()
    side, types, kinds = len(poses), poses.shape[2], matrices.shape[1]
    votes = {}
    for row, column, k, i, j, t in np.ndindex(side - 2, side - 2, kinds, 3, 3, types):
        vote = poses[row + i, column + j, t].reshape(4, 4) @ matrices[(3 * i + j) * types + t, k]
        votes[(row + i, column + j, t), (row, column, k)] = vote.ravel()
    logits = dict.fromkeys(votes, 0.0)
    for iteration in range(iterations):
        totals, fits = defaultdict(float), {}
        for (child, _), logit in logits.items():
            totals[child] += math.exp(logit)
        for parent in np.ndindex(side - 2, side - 2, kinds):
            pairs = [pair for pair in votes if pair[1] == parent]
            w = np.array([activations[pair[0]] * math.exp(logits[pair]) / totals[pair[0]] for pair in pairs])
            fits[parent] = gaussian(np.array([votes[pair] for pair in pairs]), w, parent[2], iteration)
        logits = {pair: fits[pair[1]]["logit"](vote) for pair, vote in votes.items()}
    return lambda name: np.array([fit[name] for fit in fits.values()]).reshape((side - 2) ** 2, kinds, -1).squeeze()


def routed(routing):
    layer = ConvCapsules(2, 3, routing=routing, init_scale=0.3).double()
    return layer, Capsules(torch.randn(1, 4, 4, 2, D).double(), torch.randn(1, 4, 4, 2).double())


@torch.no_grad()
def test_vb_matches_a_slow_loop():
    def gaussian(x, w, k, iteration):
        y, centre = w.sum(), w @ x / w.sum()
        alpha, beta, nu, m = 1 + y, 1 + y, 17 + y, y * centre / (1 + y)
        psi = 1 + w @ (x - centre) ** 2 + y / (1 + y) * centre**2
        log_lambda = digamma((nu - np.arange(D)) / 2).sum() + D * np.log(2) - np.log(psi).sum()
        entropy = D / 2 * np.log(2 * np.pi * np.e) - log_lambda / 2

        def logit(vote):
            return digamma(alpha) + log_lambda / 2 - (D / beta + nu * ((vote - m) ** 2 / psi).sum()) / 2

        return {"mean": m, "alpha": alpha, "entropy": entropy, "logit": logit}

    layer, children = routed(VBRouting)
    parents, _, _ = layer.route(children)
    slow = slow_layer(children, layer.matrices.mean.numpy(), gaussian)
    np.testing.assert_allclose(parents.mean, slow("mean"), atol=1e-10)
    weight = np.exp(digamma(slow("alpha")) - digamma(slow("alpha").sum(1, keepdims=True)))
    np.testing.assert_allclose(negative_entropy(parents, Priors()), -weight * slow("entropy"), atol=1e-10)
    assert parents.mass.sum().item() == pytest.approx(children.activations.sum().item())


@torch.no_grad()
def test_em_matches_a_slow_loop():
    layer, children = routed(partial(EMRouting, variance_floor=0.1))
    beta_a, beta_u = layer.routing.beta_a.normal_(std=100).numpy(), layer.routing.beta_u.normal_(std=0.1).numpy()
    children_per_parent = 4 * 4 * 2 / (2 * 2 * 3)

    def gaussian(x, w, k, iteration):
        mean = w @ x / w.sum()
        variance = w @ (x - mean) ** 2 / w.sum() + 0.1
        cost = ((beta_u[k] + np.log(np.sqrt(variance))) * w.sum()).sum() * 100 / children_per_parent
        activation = expit(0.01 * (1 - 0.95 ** (iteration + 1)) * (beta_a[k] - cost))

        def logit(vote):
            return np.log(activation) - ((vote - mean) ** 2 / variance + np.log(2 * np.pi * variance)).sum() / 2

        return {"mean": mean, "activation": activation, "logit": logit}

    parents, logits, _ = layer.route(children)
    slow = slow_layer(children, layer.matrices.mean.numpy(), gaussian)
    # The loop lacks the guard for a parent with no children, which weighs 1e-4 of a vote.
    np.testing.assert_allclose(parents.mean, slow("mean"), atol=2e-3)
    np.testing.assert_allclose(logits.sigmoid(), slow("activation"), atol=2e-3)


def test_coordinate_addition_gives_a_lone_child_its_position():
    layer = ClassCapsules(1, 2, partial(EMRouting, iterations=1), coordinate_addition=True).double()
    logits = torch.full((1, 4, 5, 1), -50.0).double()
    logits[0, 3, 1] = 50
    pose = layer(Capsules(torch.zeros(1, 4, 5, 1, D).double(), logits)).poses[0, 0].view(4, 4)
    assert pose[:, 3].tolist() == pytest.approx([3.5 / 4, 1.5 / 5, 0, 0], abs=1e-3)


def test_dynamic_routing_matches_a_slow_loop():
    votes = random_votes()[0]
    u, b = votes[0].numpy(), np.zeros((24, 3))
    for _ in range(3):
        c = softmax(b, axis=1)
        s = [sum(c[i, j] * u[i, j] for i in range(24)) for j in range(3)]
        v = [sj @ sj / (1 + sj @ sj) * sj / np.linalg.norm(sj) for sj in s]
        for i, j in itertools.product(range(24), range(3)):
            b[i, j] += u[i, j] @ v[j]
    fit = dynamic_routing(votes)
    np.testing.assert_allclose(fit.poses[0], v, atol=1e-9)
    np.testing.assert_allclose(fit.couplings[0], c, atol=1e-9)


def test_kmeans_routing_matches_a_slow_loop():
    votes = random_votes()[0]
    for j, u in enumerate(votes[0].numpy().transpose(1, 0, 2)):
        centroid = u.mean(0)
        for _ in range(2):
            c = np.array([expit(-((vote - centroid) ** 2).mean()) for vote in u])
            centroid = c @ u / c.sum()
        expected = np.linalg.norm(centroid) ** 3 * centroid / np.linalg.norm(centroid)
        np.testing.assert_allclose(kmeans_routing(votes, power=3).poses[0, j], expected, atol=1e-7)


def test_squash_has_a_gradient_at_zero():
    zero = torch.zeros(2, 8, requires_grad=True)
    squash(zero).sum().backward()
    assert zero.grad.isfinite().all()


@pytest.mark.parametrize("scale", [0.1, 1, 5])
def test_balanced_routing_converges_and_favours_the_parent_whose_votes_agree(scale):
    votes, activations = random_votes(children=200)
    votes[:, :100, 0] *= 0.1
    route = partial(vmg_routing, scale * votes, activations, priors=Priors(psi0=10), balanced=True)
    fit, later = route(iterations=40), route(iterations=41)
    torch.testing.assert_close(fit.responsibilities, later.responsibilities, atol=5e-3, rtol=0)
    assert fit.responsibilities[:, :100, 0].mean() > max(1 / 3, fit.responsibilities[:, 100:, 0].mean())
    assert (fit.mass.amin(1) > 0.5 * fit.mass.mean(1)).all()
