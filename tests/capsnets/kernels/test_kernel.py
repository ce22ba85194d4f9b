"""The fused kernel against the float64 reference."""

import copy
import logging
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from capsnets.layers import Capsules, ConvCapsules, PrimaryCapsules
from capsnets.models import Classifier
from capsnets.routing import VBRouting, VMGRouting
from tests.capsnets.models.test_models import settled, small
from tests.kernel_checks import (
    DEGENERATE,
    ROUTINGS,
    assert_matches_reference,
    assert_stays_finite,
    make_layer,
    outputs_and_gradients,
    random_capsules,
)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("kind", ["strided", "dense", "class"])
@pytest.mark.parametrize("batch", [1, 16, 33])
def test_outputs_and_gradients_match_the_reference(routing, kind, batch):
    assert_matches_reference(make_layer(routing, kind), random_capsules(batch))


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("iterations", [1, 2, 4])
def test_any_number_of_iterations(routing, iterations):
    assert_matches_reference(make_layer(routing, iterations=iterations), random_capsules(3))


def test_balanced_parents_that_compete_across_windows():
    assert_matches_reference(
        ConvCapsules(3, 5, 3, 1, partial(VBRouting, balanced=True), init_scale=0.2), random_capsules(3)
    )


def test_large_and_alike_votes_do_not_cancel():
    layer = make_layer("em", iterations=1)
    layer.matrices.mean.data[:] = torch.eye(4)
    children = random_capsules(2)
    parents, _, _ = layer.route(Capsules(children.poses + 1000, children.logits))
    layer.backend = "reference"
    expected, _, _ = layer.double().route(Capsules(children.poses.double() + 1000, children.logits.double()))
    torch.testing.assert_close(parents.log_det, expected.log_det.float(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_input_stays_finite(routing, backend, case):
    assert_stays_finite(make_layer(routing, backend=backend), random_capsules(3), case)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_nan_reaches_its_own_image_and_no_other(routing):
    children = random_capsules(3)
    children.poses[1] = torch.nan
    poses = make_layer(routing).eval()(children).poses
    assert poses[1].isnan().all()
    assert poses[[0, 2]].isfinite().all()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_results_repeat_exactly_with_and_without_gradients(routing):
    layer, children = make_layer(routing, "dense"), random_capsules(33)
    first, second = outputs_and_gradients(layer, children), outputs_and_gradients(layer, children)
    assert all(torch.equal(first[name], second[name]) for name in first)
    with torch.inference_mode():
        parents, _, _ = layer.route(children, with_responsibilities=True)
    assert torch.equal(parents.mean, first["mean"])
    assert torch.equal(parents.responsibilities, first["responsibilities"])


def test_autocast_and_strided_input_reach_the_kernel_as_float32():
    layer, children = make_layer("vmg").eval(), random_capsules(4)
    rounded = Capsules(*(tensor.bfloat16() for tensor in children))
    with torch.autocast("cpu"):
        actual = layer(Capsules(rounded.poses[::2], rounded.logits[::2]))
    assert torch.equal(actual.poses, layer(Capsules(*(tensor.float() for tensor in rounded))).poses[::2])


@pytest.mark.parametrize(
    ("covariance", "dtype", "said"),
    [("diag", torch.float32, "numba kernel"), ("diag", torch.float64, "float64"), ("full", torch.float32, "diagonal")],
)
def test_auto_says_what_ran_and_a_named_backend_never_falls_back(caplog, covariance, dtype, said):
    layer = ConvCapsules(3, 2, routing=partial(VMGRouting, covariance=covariance)).to(dtype)
    children = Capsules(*(tensor.to(dtype) for tensor in random_capsules(2)))
    with caplog.at_level(logging.INFO, "capsnets"):
        layer(children)
    assert said in caplog.text
    if "kernel" not in said:
        layer.backend = "numba"
        with pytest.raises(ValueError, match=said):
            layer(children)


@pytest.mark.parametrize(
    ("name", "backend"), [("vmg", "numba"), ("vmg_plus", "numba"), ("vmg", "reference"), ("cnn", "auto")]
)
@pytest.mark.parametrize(("images", "samples"), [(1, 20), (3, 33), (16, 3)])
@torch.no_grad()
def test_draws_side_by_side_are_the_draws_of_one_pass_after_another(name, backend, images, samples):
    model = settled(small(name, backend=backend))
    features = model.encode(torch.rand(images, 1, 32, 32))
    expected = Classifier.sample(model, features, samples, seed=5)
    assert expected.std(0).amax(1).min() > 5e-3  # each image's draws differ by far more than the tolerance
    torch.testing.assert_close(model.sample(features, samples, seed=5), expected, atol=1e-4, rtol=1e-4)


def test_folded_primary_capsules_equal_a_convolution_and_its_normalisation(monkeypatch):
    folded = PrimaryCapsules(8, 2).double()
    plain = copy.deepcopy(folded)
    features = (torch.randn(3, 8, 5, 4, dtype=torch.float64) + 2).requires_grad_()
    pull = torch.randn(3, 5, 4, 2, 16, dtype=torch.float64)

    def results(layer):
        poses, logits = layer(features)
        gradients = torch.autograd.grad((poses * pull * logits[..., None]).sum(), [features, *layer.parameters()])
        return poses, logits, gradients, layer.state_dict()

    assert torch.autograd.gradgradcheck(lambda x: copy.deepcopy(folded)(x).logits, [features], fast_mode=True)
    actual = results(folded)
    assert actual[0].grad_fn.next_functions[0][0].next_functions[0][0].name() == "AddmmBackward0"
    monkeypatch.setattr("capsnets.layers.matrix.is_worth_folding", lambda *_: False)
    torch.testing.assert_close(actual, results(plain))


THREADS_AND_FORK = """
import os, torch
from concurrent.futures import ThreadPoolExecutor
from tests.kernel_checks import assert_matches_reference, make_layer, outputs_and_gradients, random_capsules

torch.set_num_threads(2)
for routing in "vmg", "em":
    assert_matches_reference(make_layer(routing, "dense"), random_capsules(3))
layer, children = make_layer("vmg").eval(), random_capsules(33)
expected = outputs_and_gradients(layer, children)

def repeats():
    return all(torch.equal(own, expected[name]) for name, own in outputs_and_gradients(layer, children).items())

with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(lambda _: repeats(), range(40)))
if (child := os.fork()) == 0:
    torch.set_num_threads(1)  # PyTorch's own pool does not survive a fork either
    with torch.no_grad():
        os._exit(int(not torch.equal(layer.route(children)[0].mean, expected["mean"])))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("threading_layer", ["workqueue", "default"])
def test_the_kernel_is_safe_in_threads_and_after_a_fork(threading_layer):
    settings = {"NUMBA_THREADING_LAYER": threading_layer, "NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", THREADS_AND_FORK]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


PORTABLE = """
import llvmlite.binding as llvm, torch
from capsnets.kernels.cpu import passes, simd
from tests.kernel_checks import assert_matches_reference, make_layer, random_capsules

assert simd.LANES == 4
torch.manual_seed(0)
torch.set_num_threads(1)
for routing in "vmg", "em":
    assert_matches_reference(make_layer(routing), random_capsules(7))
assert torch.get_num_threads() == 1

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=1)
for function in passes._fit_window, passes._pull_back_window, passes._pull_back_children:
    module = llvm.parse_assembly(function.inspect_llvm(function.signatures[0]))
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    assert "fmla" in arm.emit_assembly(module)
"""


def test_four_lanes_are_correct_and_compile_for_arm(tmp_path):
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", PORTABLE], env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
