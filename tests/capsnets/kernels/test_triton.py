"""What can be checked of the GPU kernels without a GPU."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import capsnets
from capsnets.layers import triton_check as check
from capsnets.layers.backend import choose_kernel
from capsnets.layers.stochastic import rows_at_once
from tests.helpers import ROOT

triton = pytest.importorskip("triton", reason="Triton has no wheel for this platform")


def test_the_device_tests_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", "tests/gpu", "tests/gpu/test_device.py"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["sum_moments", "evaluate_polynomial", "pull_back_votes"])
def test_each_kernel_compiles_ahead_of_time(name, capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from capsnets.kernels.gpu import votes
    from capsnets.kernels.gpu.operators import TILE

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(votes, name)
    constants = TILE | ({"DRAWS": 100 if capability == 80 else 1} if "DRAWS" in kernel.arg_names else {})
    kinds = dict.fromkeys(["batch", "capsules", "places", "count", "types"], "i32") | dict.fromkeys(
        constants, "constexpr"
    )
    signature = {argument: kinds.get(argument, "*fp32") for argument in kernel.arg_names} | {"children": "*i64"}
    # At a launch, Triton turns an integer that equals one into a constant.
    for ones in {}, dict.fromkeys(["batch", "places", "types"], 1):
        source = ASTSource(kernel, signature | dict.fromkeys(ones, "constexpr"), constants | ones)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"]
        assert f"sm_{capability}" in compiled.asm["ptx"]


def test_without_triton_auto_warns_and_falls_back_and_triton_fails(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "capsnets.kernels.gpu.function", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    check._tried.cache_clear()
    kernel, message = choose_kernel("auto", torch.device("cuda"), torch.float32, fusable=True)
    assert kernel is None
    assert "Triton cannot be imported" in message
    assert "Routing will be slow" in caplog.text
    for device, said in ("cuda", "cannot be imported"), ("cpu", "runs on a CUDA GPU"):
        with pytest.raises(ValueError, match=said):
            choose_kernel("triton", torch.device(device), torch.float32, fusable=True)
    check._tried.cache_clear()


def test_an_old_gpu_is_refused_before_anything_compiles(monkeypatch):
    tried = []
    monkeypatch.setattr(check, "_disagreement", lambda device: tried.append(device.index) or 0.0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(6, 1), (7, 0)][device.index])
    check._tried.cache_clear()
    kernel, message = choose_kernel("auto", torch.device("cuda:0"), torch.float32, fusable=True)
    assert kernel is None
    assert "capability 7.0 or more, and this one has 6.1" in message
    with pytest.raises(ValueError, match="Use backend=auto"):
        choose_kernel("triton", torch.device("cuda:0"), torch.float32, fusable=True)
    assert choose_kernel("auto", torch.device("cuda:1"), torch.float32, fusable=True)[0] is not None
    assert tried == [1]
    check._tried.cache_clear()


DRAWS_IN_THE_INTERPRETER = """
import torch
from tests.kernel_checks import Capsules, make_layer, random_capsules

torch.set_grad_enabled(False)
layer, children = make_layer("vmg_balanced", "class", 2, "triton").eval(), random_capsules(9, 1, 2)
draws = torch.randn(3, *layer.matrices.mean.shape)
actual = layer(children, draws)
layer.backend = "reference"
for at, draw in enumerate(draws):
    expected = layer(Capsules(*(part[at::3] for part in children)), draw)
    torch.testing.assert_close([part[at::3] for part in actual], list(expected), atol=1e-4, rtol=1e-4)
"""


def test_the_kernels_give_each_image_its_draw():
    command, environment = [sys.executable, "-c", DRAWS_IN_THE_INTERPRETER], os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "backend", "gigabytes"),
    [("vmg", "triton", 8), ("vmg_plus", "triton", 8), ("vmg", "reference", 64), ("cnn", "auto", 8)],
)
@torch.no_grad()
def test_a_hundred_draws_on_a_gpu_take_under_a_thousand_operators(name, backend, gigabytes, monkeypatch):
    """Tensors without storage stand in for the GPU's."""
    monkeypatch.setattr(check, "triton_problem", lambda *_: None)
    monkeypatch.setattr("capsnets.layers.matrix.full_precision", nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gigabytes * 2**30,) * 2)
    for measure in "memory_reserved", "memory_allocated":
        monkeypatch.setattr(torch.cuda, measure, lambda _: 0)
    for module in "matrix", "cnn":
        monkeypatch.setattr(
            f"capsnets.models.{module}.rows_at_once", lambda _, size: rows_at_once(torch.device("cuda"), size)
        )
    model = capsnets.create_model(name, backend=backend).eval().to("meta")
    features = model.encode(torch.empty(64, 1, 32, 32, device="meta"))
    model.sample(features, 100, seed=0)  # the random numbers are drawn once, on the CPU
    with Operators() as operators:
        assert model.sample(features, 100, seed=0).shape == (100, 64, 10)
    assert 10 < operators.count < 1000
