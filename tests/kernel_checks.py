"""What the tests of every fused kernel share. It needs only PyTorch."""

import copy
from functools import partial

import torch

from capsnets.layers import Capsules, ClassCapsules, ConvCapsules
from capsnets.routing import EMRouting, Priors, VBRouting, VMGRouting

DEGENERATE = ["zero poses", "zero activations", "identical", "huge", "huge and identical"]
ROUTINGS = {
    "vmg": VMGRouting,
    "vmg_priors": partial(VMGRouting, priors=Priors(alpha0=0.3, beta0=0.2, m0=0.1, psi0=2, nu0=15.5)),
    "vmg_balanced": partial(VMGRouting, balanced=True),
    "vb": VBRouting,
    "em": EMRouting,
}


def make_layer(routing, kind="strided", iterations=3, backend="numba", init_scale=0.2):
    routing = partial(ROUTINGS[routing], iterations=iterations)
    options = {"init_scale": init_scale, "backend": backend}
    if kind == "class":
        layer = ClassCapsules(3, 7, routing, coordinate_addition=True, **options)
    else:
        layer = ConvCapsules(3, 5, 3, 2 if kind == "strided" else 1, routing, **options)
    for name, parameter in layer.routing.named_parameters():
        if name.startswith("beta"):
            parameter.data.normal_(std=30 if name == "beta_a" else 0.3)
    return layer


def random_capsules(batch, height=6, width=5):
    return Capsules(torch.randn(batch, height, width, 3, 16), torch.randn(batch, height, width, 3))


def outputs_and_gradients(layer, children):
    inputs = [tensor.detach().to(layer.matrices.mean).requires_grad_() for tensor in children]
    parents, _, _ = layer.route(Capsules(*inputs), with_responsibilities=True)
    results = {name: value for name, value in parents._asdict().items() if value is not None}
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (value * torch.randn(value.shape, generator=generator).to(value)).sum()
        for name, value in results.items()
        if name != "responsibilities"
    )
    sources = {"poses": inputs[0], "logits": inputs[1]} | dict(layer.named_parameters())
    gradients = torch.autograd.grad(loss, list(sources.values()), allow_unused=True)
    return results | {f"by {name}": value for name, value in zip(sources, gradients, strict=True) if value is not None}


def assert_matches_reference(layer, children, tolerance=1e-4):
    reference = copy.deepcopy(layer).cpu().double()
    reference.backend = "reference"
    actual, expected = outputs_and_gradients(layer, children), outputs_and_gradients(reference, children)
    assert {"mean", "by poses", "by logits", "by matrices.mean"} <= expected.keys()
    for name, value in expected.items():
        assert (actual[name].cpu() - value).abs().max() <= tolerance * value.abs().max(), name


def assert_stays_finite(layer, children, case):
    poses, logits = children
    if "identical" in case:
        layer.matrices.mean.data[:] = torch.eye(4).to(layer.matrices.mean)
        poses[:] = poses[0, 0, 0, 0].clone()
    poses *= 0 if case == "zero poses" else 1e8 if "huge" in case else 1
    if case == "zero activations":
        logits[:] = -torch.inf
    for name, value in outputs_and_gradients(layer, Capsules(poses, logits)).items():
        assert value.isfinite().all(), name
