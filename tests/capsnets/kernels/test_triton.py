"""What can be checked of the GPU kernels without a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from capsnets.layers import triton_check as check
from capsnets.layers.backend import choose_kernel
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
    kinds = dict.fromkeys(["batch", "capsules", "places", "count", "types"], "i32") | dict.fromkeys(TILE, "constexpr")
    signature = {argument: kinds.get(argument, "*fp32") for argument in kernel.arg_names} | {"children": "*i64"}
    # At a launch, Triton turns an integer that equals one into a constant.
    for ones in {}, dict.fromkeys(["batch", "places", "types"], 1):
        source = ASTSource(kernel, signature | dict.fromkeys(ones, "constexpr"), TILE | ones)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"]
        assert f"sm_{capability}" in compiled.asm["ptx"]


def test_without_triton_auto_warns_and_falls_back_and_triton_fails(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "capsnets.kernels.gpu.function", None)
    check._tried.cache_clear()
    kernel, message = choose_kernel("auto", torch.device("cuda"), torch.float32, fusable=True)
    assert kernel is None
    assert "Triton cannot be imported" in message
    assert "Routing will be slow" in caplog.text
    for device, said in ("cuda", "cannot be imported"), ("cpu", "runs on a CUDA GPU"):
        with pytest.raises(ValueError, match=said):
            choose_kernel("triton", torch.device(device), torch.float32, fusable=True)
    check._tried.cache_clear()
