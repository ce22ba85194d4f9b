"""The Triton kernels as differentiable custom operators, which `torch.compile` and CUDA graphs can hold.

Each takes the layer first: poses, weight, shift and children. The moments and the polynomial are adjoints.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from capsnets.kernels.gpu import votes

TILE = {"IMAGES": 8, "PARENTS": 8, "CHUNK": 16}


def _chunks(children: Tensor) -> int:
    return math.ceil(children.shape[1] / TILE["CHUNK"])


def _launch(kernel: Any, *tensors: Tensor) -> None:
    poses, weight, _, children = tensors[:4]
    (batch, capsules, _), (places, count), types = poses.shape, children.shape, weight.shape[-3]
    grid = math.ceil(batch / TILE["IMAGES"]) * places, math.ceil(types / TILE["PARENTS"]), _chunks(children)
    sizes = batch, capsules, places, count, types
    draws = {} if kernel is votes.pull_back_votes else {"DRAWS": weight.shape[:-4].numel()}
    with torch.cuda.device(poses.device) if poses.is_cuda else nullcontext():
        kernel[grid](*(tensor.contiguous() for tensor in tensors), *sizes, **TILE, **draws)


@torch.library.custom_op("capsnets::moments", mutates_args=())
def moments(
    poses: Tensor, weight: Tensor, shift: Tensor, children: Tensor, centres: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """Sums over the children of shares [rows, count, types] times d and d^2; `centres` gets no gradient."""
    linear, square = centres.new_empty(2, _chunks(children), *centres.shape)
    _launch(votes.sum_moments, poses, weight, shift, children, centres, shares, linear, square)
    return linear.sum(0), square.sum(0)


@torch.library.custom_op("capsnets::polynomial", mutates_args=())
def polynomial(
    poses: Tensor, weight: Tensor, shift: Tensor, children: Tensor, centres: Tensor, linear: Tensor, square: Tensor
) -> Tensor:
    """sum(linear * d + square * d^2) for each vote, [rows, count, types]."""
    values = centres.new_empty(centres.shape[0], *weight.shape[-4:-2])
    _launch(votes.evaluate_polynomial, poses, weight, shift, children, centres, linear, square, values)
    return values


@torch.library.custom_op("capsnets::pull_back", mutates_args=())
def _pull_back(
    poses: Tensor,
    weight: Tensor,
    shift: Tensor,
    children: Tensor,
    centres: Tensor,
    shares: Tensor,
    linear: Tensor,
    square: Tensor,
) -> tuple[Tensor, Tensor]:
    gradients = poses.new_zeros(poses.shape), weight.new_zeros(weight.shape)
    _launch(votes.pull_back_votes, poses, weight, shift, children, centres, shares, linear, square, *gradients)
    return gradients


moments.register_fake(lambda *inputs: (inputs[4].new_empty(inputs[4].shape), inputs[4].new_empty(inputs[4].shape)))
polynomial.register_fake(lambda *inputs: inputs[4].new_empty(inputs[4].shape[0], *inputs[1].shape[-4:-2]))
_pull_back.register_fake(lambda poses, weight, *_: (poses.new_empty(poses.shape), weight.new_empty(weight.shape)))


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _moments_backward(ctx: Any, by_linear: Tensor, by_square: Tensor) -> tuple[Tensor | None, ...]:
    *layer, centres, shares = ctx.saved_tensors
    by_shares = polynomial(*layer, centres, by_linear, by_square)
    return *_pull_back(*layer, centres, shares, by_linear, by_square), None, None, None, by_shares


def _polynomial_backward(ctx: Any, by_values: Tensor) -> tuple[Tensor | None, ...]:
    *layer, centres, linear, square = ctx.saved_tensors
    by_linear, by_square = moments(*layer, centres, by_values)
    by_centres = -(linear * by_values.sum(1)[..., None] + 2 * square * by_linear)
    return *_pull_back(*layer, centres, by_values, linear, square), None, None, by_centres, by_linear, by_square


moments.register_autograd(_moments_backward, setup_context=_save_inputs)
polynomial.register_autograd(_polynomial_backward, setup_context=_save_inputs)
