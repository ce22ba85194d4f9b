"""The Triton kernels, on a GPU, or on the CPU under TRITON_INTERPRET=1."""

import os

import pytest
import torch

import capsnets
from capsnets.kernels import choose_kernel
from capsnets.kernels.gpu import check, function, operators
from capsnets.layers import Capsules
from tests.kernel_checks import (
    DEGENERATE,
    ROUTINGS,
    assert_matches_reference,
    assert_stays_finite,
    make_layer,
    random_capsules,
)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.exit("PyTorch finds no CUDA GPU. Set TRITON_INTERPRET=1 to run these tests on the CPU.", returncode=1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer_on_device(routing, kind="strided", iterations=3):
    return make_layer(routing, kind, iterations, backend="triton").to(DEVICE)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("kind", ["dense", "class"])
def test_outputs_and_gradients_match_the_reference(routing, kind):
    assert_matches_reference(layer_on_device(routing, kind), random_capsules(3, 3, 4 if kind == "dense" else 2))


@pytest.mark.parametrize("batch", [1, 9] if INTERPRETED else [1, 33, 256])
def test_any_batch_and_any_number_of_parents(batch):
    layer = capsnets.layers.ConvCapsules(3, 11, 1, 2, init_scale=0.2, backend="triton").to(DEVICE)
    assert_matches_reference(layer, random_capsules(batch, 1, 3))


@pytest.mark.parametrize("routing", ["vmg", "em"])
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_input_stays_finite(routing, case):
    assert_stays_finite(layer_on_device(routing, "class"), random_capsules(2, 1, 1), case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_are_float32_under_autocast(dtype):
    layer, (poses, logits) = layer_on_device("vmg", "class").eval(), random_capsules(2, 1, 2)
    rounded = Capsules((2000 * poses).to(DEVICE, dtype), logits.to(DEVICE, dtype))  # their squares overflow float16
    with torch.autocast(DEVICE.type, dtype):
        actual = layer(rounded)
    torch.testing.assert_close(actual, layer(Capsules(*(tensor.float() for tensor in rounded))))


def test_the_operators_are_registered_correctly():
    poses, weight, shift, centres = (
        torch.randn(shape, device=DEVICE) for shape in ((2, 2, 16), (2, 3, 4, 4), (2, 4), (2, 3, 16))
    )
    layer = poses.requires_grad_(), weight.requires_grad_(), shift, torch.tensor([[0, 1]], device=DEVICE), centres
    for operator, more in (operators.moments, [(2, 2, 3)]), (operators.polynomial, [(2, 3, 16)] * 2):
        results = torch.library.opcheck(operator, (*layer, *(torch.randn(shape, device=DEVICE) for shape in more)))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["vmg", "vb", "em"])
def test_a_whole_network_compiles_as_one_graph(name):
    options = {"posterior": False} if name == "vmg" else {}
    size, widths = (14, (4, 1, 1, 1)) if INTERPRETED else (32, (8, 4, 4, 4))
    model = capsnets.create_model(
        name, image_size=size, widths=widths, stem_kernel=2, iterations=2, backend="triton", **options
    )
    model, images = model.to(DEVICE), torch.rand(4, 1, size, size, device=DEVICE)
    torch.compiler.reset()
    how = {"backend": "aot_eager"} if INTERPRETED else {"mode": "reduce-overhead"}
    compiled, gradients = torch.compile(model, fullgraph=True, **how), []
    for network in [compiled] * (1 if INTERPRETED else 3) + [model]:  # CUDA graphs are replayed from the third call
        model.zero_grad()
        torch.nn.functional.cross_entropy(network(images), torch.arange(4, device=DEVICE)).backward()
        gradients.append(model.head.matrices.mean.grad.clone())
    assert (gradients[-2] - gradients[-1]).norm() <= 1e-2 * gradients[-1].norm()


def test_a_wrong_kernel_is_caught_at_first_use(monkeypatch, caplog):
    check._tried.cache_clear()
    assert check.triton_problem(DEVICE, "auto") is None
    check._tried.cache_clear()
    monkeypatch.setattr(function, "polynomial", lambda *arguments: 1.1 * operators.polynomial(*arguments))
    assert "differs from the reference" in check.triton_problem(DEVICE, "auto")
    assert "Routing will be slow" in caplog.text
    with pytest.raises(ValueError, match="differs from the reference"):
        choose_kernel("triton", DEVICE, torch.float32, fusable=True)
    check._tried.cache_clear()
