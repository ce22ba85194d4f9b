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
    layer: Array,
    couplings: Array,
    by_logits: Array,
    parents: Array,
    adjoints: Array,
    by_children: Array,
    by_weight: Array,
    g: int,
    w: int,
) -> None:
    """Gather each vote's gradient from all iterations, and pass it on to its pose and its matrix."""
    children, weight, _, windows = layer
    count, types = weight.shape[:2]
    last = len(couplings) - 1
    for first in range(0, count, CHUNK):
        for k in range(types):
            for n in range(first, min(first + CHUNK, count)):
                c = windows[w, n]
                activation = load(children, (g, c, ACTIVATION), 1)
                by_matrix = full(0, 16)
                for half in range(0, 16, 8):
                    x = half_vote(layer, g, c, n, k, half, full(0, 8))
                    by_vote = full(0, 8)
                    for t in range(last + 1):
                        share = activation * load(couplings, (t, g, w, n, k), 1)
                        slope = (share + share) * load(adjoints, (t, g, w, k, SQUARE + half), 8)
                        if t < last:
                            by_logit = activation * load(by_logits, (t + 1, g, w, n, k), 1)
                            slope += (by_logit + by_logit) * load(parents, (t + 1, g, w, k, SQUARE + half), 8)
                        by_vote += share * load(adjoints, (t, g, w, k, LINEAR + half), 8)
                        by_vote += slope * (x - load(parents, (t + 1, g, w, k, MEAN + half), 8))
                    by_pose = add_abt(by_vote, broadcast(weight, (n, k), 16), load(by_children, (c, half), 8))
                    store(by_children, (c, half), by_pose)
                    by_matrix = add_atb(load(children, (g, c, half), 8), by_vote, by_matrix)
                add_lane_sums(by_weight, (n, k), by_matrix)
