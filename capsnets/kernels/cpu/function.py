"""The Numba kernel as a differentiable PyTorch function."""

import math
import sys
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from capsnets.kernels.cpu import packing, passes
from capsnets.kernels.cpu.layout import (
    BACKWARD_STORES_VOTES,
    FIELDS,
    MASS,
    OUT_FIELDS,
    PARENTS_AT_ONCE,
    Array,
    D,
    Gradients,
    Layer,
    State,
)
from capsnets.kernels.cpu.memory import lanes
from capsnets.kernels.cpu.simd import LANES
from capsnets.kernels.cpu.threads import available_workers, run_workers
from capsnets.kernels.windows import Windows
from capsnets.routing.rule import Parents, Plan, Rule

_NO_LANE_WEIGHT = np.zeros((0, 0, 0, D, LANES), np.float32)


class _Indices(NamedTuple):
    """As in `Layer`."""

    windows: Array
    slots: Array
    starts: Array
    uniform: Array


@lru_cache(maxsize=64)
def _indices(windows: Windows, types: int) -> _Indices:
    children = windows.children(torch.device("cpu")).numpy()
    contest = children.ravel() if windows.overlapping else np.arange(children.size)
    _, member, sizes = np.unique(contest, return_inverse=True, return_counts=True)
    slots = np.stack(np.unravel_index(np.argsort(contest, kind="stable"), children.shape), axis=1)
    shares = 1 / (types * sizes[member]).reshape(*children.shape, 1, 1)[: len(children) if windows.overlapping else 1]
    uniform = torch.tensor(shares.repeat(LANES, -1), dtype=torch.float32, device="cpu").numpy()  # for its alignment
    return _Indices(children, slots, np.concatenate([[0], sizes.cumsum()]), uniform)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def _pack(poses: Tensor, scalars: Tensor) -> Array:
    packed = lanes(math.ceil(len(poses) / LANES), poses.shape[1], D + scalars.shape[2])
    run_workers(packing.pack, packing.pack_on_all, available_workers(), _array(poses), _array(scalars), packed)
    return packed


def _unpack(packed: Array, batch: int, first: int, end: int) -> tuple[Tensor, Tensor]:
    poses, scalars = (torch.empty(batch, packed.shape[1], size, dtype=torch.float32) for size in (D, end - first))
    run_workers(
        packing.unpack, packing.unpack_on_all, available_workers(), packed, first, poses.numpy(), scalars.numpy()
    )
    return poses, scalars


def _describe(children: Array, weight: Tensor, costs: Tensor, shift: Tensor, windows: Windows, plan: Plan) -> Layer:
    lane_weight = _NO_LANE_WEIGHT
    if weight.ndim == 5:
        matrices = weight.flatten(1, 2).flatten(2)
        lane_weight = _pack(matrices, matrices[..., :0]).reshape(-1, *weight.shape[1:3], D, LANES)
        weight = weight[0]
    threads = available_workers()
    return Layer(
        *(children, _array(weight.flatten(2)), lane_weight, _array(shift), *_indices(windows, weight.shape[1])),
        *(_array(costs), np.array(plan.sharpness, np.float32)),
        is_local=not windows.overlapping or windows.places == 1,
        strips=min(windows.places, threads // math.gcd(threads, len(children))),
    )


def _workers(layer: Layer) -> int:
    return min(available_workers(), len(layer.children) * layer.strips)


class _Routing(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        poses: Tensor,
        activations: Tensor,
        weight: Tensor,
        costs: Tensor,
        shift: Tensor,
        windows: Windows,
        plan: Plan,
        for_backward: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        layer = _describe(_pack(poses, activations[..., None]), weight, costs, shift, windows, plan)
        groups = len(layer.children)
        places, count = layer.windows.shape
        types = layer.weight.shape[1]
        iterations = len(plan.sharpness)
        couplings = lanes(iterations if for_backward else 1, groups, places, count, types)
        state = State(couplings, lanes(iterations if for_backward else 2, groups, places, types, FIELDS))
        # Fixed types, so that an integer prior does not compile the kernel again.
        rule = Rule(plan.rule.kind, *(np.float32(value) for value in plan.rule[1:-1]), plan.rule.evidence)  # type: ignore
        workers = _workers(layer)
        votes = lanes(workers, types if layer.is_local else 1, count, D)
        for phase in range(1 if layer.is_local else 2 * iterations - 1):
            run_workers(passes.forward, passes.forward_on_all, workers, phase, layer, rule, state, votes)

        context.layer = layer._replace(children=None)
        context.rule = rule
        context.batch = len(poses)
        # Saved as tensors, so that autograd frees them after the backward pass and notices a changed weight.
        context.save_for_backward(*map(torch.from_numpy, (layer.children, *state)), weight)
        parents = state.gaussians[(iterations - 1) % len(state.gaussians)].reshape(groups, -1, FIELDS, LANES)
        coupling = torch.from_numpy(couplings[-1] if iterations > 1 else layer.uniform).expand(couplings.shape[1:])
        context.mark_non_differentiable(coupling)
        context.set_materialize_grads(False)  # or autograd would fill a coupling-sized gradient with zeros
        return *_unpack(parents, len(poses), MASS, FIELDS), coupling

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_mean: Tensor | None, by_scalars: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        children, *saved = (tensor.numpy() for tensor in context.saved_tensors[:3])
        layer = context.layer._replace(children=children)
        state = State(*saved)
        levels, groups, places, count, types, _lane_count = state.couplings.shape
        if by_mean is None:
            by_mean = torch.zeros(context.batch, places * types, D, dtype=torch.float32)
        if by_scalars is None:
            by_scalars = torch.zeros(context.batch, places * types, OUT_FIELDS - D, dtype=torch.float32)
        workers = _workers(layer)
        held = (workers, 1) if layer.is_local else (groups, places)
        by_weight = torch.zeros(workers, *layer.weight.shape, dtype=torch.float32)
        by_costs = torch.zeros(workers, types, 2, LANES, dtype=torch.float32)
        gradients = Gradients(
            by_outputs=_pack(by_mean, by_scalars),
            by_logits=lanes(levels, *held, count, types),
            adjoints=lanes(levels, *held, types, FIELDS),
            by_activation=lanes(*held, count),
            by_children=lanes(layer.strips, *children.shape[:-1]),
            by_weight=by_weight.numpy(),
            by_costs=by_costs.numpy(),
            terms=lanes(workers, PARENTS_AT_ONCE, 2 * levels, 2 * D + 1),
            votes=lanes(workers, types if layer.is_local else PARENTS_AT_ONCE, count * BACKWARD_STORES_VOTES, D),
            by_votes=lanes(workers, PARENTS_AT_ONCE, D),
        )
        for phase in range(0 if layer.is_local else 2 * levels - 2, -1, -1):
            run_workers(passes.backward, passes.backward_on_all, workers, phase, layer, context.rule, state, gradients)
        summed = gradients.by_children[0] if layer.strips == 1 else gradients.by_children.sum(0)
        by_poses, by_activations = _unpack(summed, context.batch, D, D + 1)
        by_matrices = by_weight.sum(0).unflatten(-1, (4, 4))
        by_own_costs = by_costs.sum((0, 3)) if context.needs_input_grad[3] else None
        return by_poses, by_activations[..., 0], by_matrices, by_own_costs, None, None, None, None


def _route(
    poses: Tensor,
    activations: Tensor,
    weight: Tensor,
    shift: Tensor | None,
    windows: Windows,
    plan: Plan,
    with_responsibilities: bool = False,
) -> Parents:
    """Without gradients, `weight` may have draws as its first axis, a multiple of `LANES`. Rows take them in turn."""
    types = weight.shape[-3]
    inputs = poses, activations, weight, weight.new_zeros(types, 2) if plan.costs is None else plan.costs.float()
    for_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    shift = weight.new_zeros(windows.seen, 4) if shift is None else shift
    mean, scalars, coupling = _Routing.apply(*inputs, shift, windows, plan, for_backward)
    mass, log_det, evidence = scalars.view(-1, types, OUT_FIELDS - D).unbind(-1)
    responsibilities = None
    if with_responsibilities:
        responsibilities = coupling.movedim(-1, 1).flatten(0, 1)[: len(poses)].flatten(0, 1).contiguous()
    return Parents(mean.view(-1, types, D), mass, log_det, evidence if plan.rule.evidence else None, responsibilities)


@cache
def _uncompiled_route() -> Any:
    return torch.compiler.disable(_route)


def route(*arguments: Any, **options: Any) -> Parents:
    """Hiding the kernel from the compiler imports the compiler, which takes seconds. Until then nothing is compiled."""
    return (_uncompiled_route() if "torch._dynamo" in sys.modules else _route)(*arguments, **options)
