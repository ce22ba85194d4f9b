"""The three passes over a window's votes. Each recomputes them in registers, which beats reading them back."""

from capsnets.kernels.cpu.jit import compiled, inlined
from capsnets.kernels.cpu.layout import ACTIVATION, CHUNK, CONSTANT, LINEAR, MEAN, SQUARE, Array
from capsnets.kernels.cpu.simd import (
    Vector,
    add_ab,
    add_abt,
    add_atb,
    add_lane_sums,
    add_to_last_column,
    broadcast,
    full,
    load,
    store,
    total,
)

_OFFSET, _BY_VOTE = 0, 1


@inlined
def half_vote(layer: Array, g: int, c: int, n: int, k: int, half: int, centre: Vector) -> Vector:
    """Two rows of a vote, less `centre`; `half` is 0 or 8."""
    children, weight, shift, _ = layer
    rows = add_ab(load(children, (g, c, half), 8), broadcast(weight, (n, k), 16), -centre)
    return add_to_last_column(rows, broadcast(shift, (n, half >> 2), 2))


@compiled
def sum_moments(layer: Array, coupling: Array, centres: Array, sums: Array, g: int, w: int) -> None:
    """Sum 1, d and d^2 over the children, weighted by activation times coupling."""
    children, weight, _, windows = layer
    count, types = weight.shape[:2]
    for k in range(types):
        store(sums, (g, w, k), full(0, 33))
    for first in range(0, count, CHUNK):
        for k in range(types):
            before = load(sums, (g, w, k, CONSTANT), 1)
            for half in range(0, 16, 8):
                mass = before
                linear = load(sums, (g, w, k, LINEAR + half), 8)
                square = load(sums, (g, w, k, SQUARE + half), 8)
                for n in range(first, min(first + CHUNK, count)):
                    c = windows[w, n]
                    share = load(children, (g, c, ACTIVATION), 1) * load(coupling, (g, w, n, k), 1)
                    d = half_vote(layer, g, c, n, k, half, load(centres, (g, w, k, MEAN + half), 8))
                    weighted = share * d
                    mass += share
                    linear += weighted
                    square += weighted * d
                store(sums, (g, w, k, LINEAR + half), linear)
                store(sums, (g, w, k, SQUARE + half), square)
                store(sums, (g, w, k, CONSTANT), mass)


@compiled
def evaluate_polynomial(
    layer: Array, parents: Array, polynomial: Array, linear: Array | None, out: Array, g: int, w: int
) -> None:
    """Evaluate each parent's polynomial at each of its votes."""
    _, weight, _, windows = layer
    count, types = weight.shape[:2]
    for first in range(0, count, CHUNK):
        for k in range(types):
            for n in range(first, min(first + CHUNK, count)):
                terms = full(0, 8)
                for half in range(0, 16, 8):
                    d = half_vote(layer, g, windows[w, n], n, k, half, load(parents, (g, w, k, MEAN + half), 8))
                    slope = load(polynomial, (g, w, k, SQUARE + half), 8) * d
                    if linear is not None:
                        slope += load(linear, (g, w, k, LINEAR + half), 8)
                    terms += slope * d
                store(out, (g, w, n, k), total(terms) + load(polynomial, (g, w, k, CONSTANT), 1))


@compiled
def pull_back_votes(
    layer: Array, couplings: Array, by_logits: Array, parents: Array, adjoints: Array, own: Array, g: int, w: int
) -> None:
    """Gather each vote's gradient from all iterations, and pass it on to its pose and its matrix.

    One loop for all of it would need more registers than there are, so a chunk's votes pass through `scratch`.
    """
    children, weight, _, windows = layer
    by_children, by_weight, scratch = own
    count, types = weight.shape[:2]
    last = len(couplings) - 1
    for first in range(0, count, CHUNK):
        size = min(CHUNK, count - first)
        for k in range(types):
            for half in range(0, 16, 8):
                mean = load(parents, (last + 1, g, w, k, MEAN + half), 8)
                for i in range(size):
                    n, c = first + i, windows[w, first + i]
                    share = load(children, (g, c, ACTIVATION), 1) * load(couplings, (last, g, w, n, k), 1)
                    d = half_vote(layer, g, c, n, k, half, mean)
                    slope = load(adjoints, (last, g, w, k, SQUARE + half), 8) * d
                    store(scratch, (_OFFSET, i, half), d)
                    by_vote = share * (slope + slope + load(adjoints, (last, g, w, k, LINEAR + half), 8))
                    store(scratch, (_BY_VOTE, i, half), by_vote)
            for t in range(last):
                for row in range(0, 16, 4):
                    drift = load(parents, (last + 1, g, w, k, MEAN + row), 4) - load(
                        parents, (t + 1, g, w, k, MEAN + row), 4
                    )
                    linear = load(adjoints, (t, g, w, k, LINEAR + row), 4)
                    square = 2 * load(adjoints, (t, g, w, k, SQUARE + row), 4)
                    curvature = 2 * load(parents, (t + 1, g, w, k, SQUARE + row), 4)
                    for i in range(size):
                        n = first + i
                        activation = load(children, (g, windows[w, n], ACTIVATION), 1)
                        share = activation * load(couplings, (t, g, w, n, k), 1)
                        by_logit = activation * load(by_logits, (t + 1, g, w, n, k), 1)
                        d = load(scratch, (_OFFSET, i, row), 4) + drift
                        by_vote = load(scratch, (_BY_VOTE, i, row), 4) + share * linear
                        store(scratch, (_BY_VOTE, i, row), by_vote + (share * square + by_logit * curvature) * d)
            for i in range(size):
                n, c = first + i, windows[w, first + i]
                for half in range(0, 16, 8):
                    by_vote = load(scratch, (_BY_VOTE, i, half), 8)
                    by_pose = add_abt(by_vote, broadcast(weight, (n, k), 16), load(by_children, (c, half), 8))
                    store(by_children, (c, half), by_pose)
                by_matrix = add_atb(load(children, (g, c), 16), load(scratch, (_BY_VOTE, i), 16), full(0, 16))
                add_lane_sums(by_weight, (n, k), by_matrix)
