"""The passes over one window's votes [k, n, 16], which lie in the second-level cache meanwhile.

Each streams through one parent's votes with all else in registers.
"""

from capsnets.kernels.cpu.jit import compiled
from capsnets.kernels.cpu.layout import ACTIVATION, CONSTANT, LINEAR, MEAN, PART, SQUARE, Array, D, Layer
from capsnets.kernels.cpu.simd import (
    LANES,
    add_ab,
    add_abt,
    add_lane_sums,
    add_outer,
    add_to_last_column,
    broadcast,
    full,
    load,
    prefetch,
    store,
    total,
)

_TWO_ROWS = 8  # of a product at a time: fewer sums would each wait for their last multiplication
_SUMMED = max(_TWO_ROWS, LANES)  # entries of a matrix's gradient at a time: their sums over the lanes fill a register
_SUMMED_ROWS = _SUMMED // 4


@compiled
def cast(layer: Layer, votes: Array, k: int, g: int, w: int) -> None:
    """The votes for one parent."""
    children, window = layer.children[g], layer.windows[w]
    matrices = len(layer.weight)
    draws = len(layer.lane_weight)
    m = 0
    for n in range(len(window)):
        for part in range(0, D, _TWO_ROWS):
            rows = load(children, (window[n], part), _TWO_ROWS)
            start = add_to_last_column(full(0, _TWO_ROWS), broadcast(layer.shift, (n, part >> 2), 2))
            if draws:
                store(votes, (n, part), add_ab(rows, load(layer.lane_weight, (g % draws, m, k), 16), start))
            else:
                store(votes, (n, part), add_ab(rows, broadcast(layer.weight, (m, k), 16), start))
        m = m + 1 if m + 1 < matrices else 0


@compiled
def sum_moments(
    votes: Array, children: Array, window: Array, coupling: Array, k: int, centre: Array, sums: Array
) -> None:
    """Sum 1, d and d^2 over one parent's votes, weighted by activation times coupling."""
    for part in range(0, D, PART):
        mean = load(centre, (MEAN + part,), PART)
        mass = full(0, 1)
        linear = full(0, PART)
        square = full(0, PART)
        for n in range(len(window)):
            share = load(children, (window[n], ACTIVATION), 1) * load(coupling, (n, k), 1)
            d = load(votes, (n, part), PART) - mean
            weighted = share * d
            mass += share
            linear += weighted
            square += weighted * d
        store(sums, (LINEAR + part,), linear)
        store(sums, (SQUARE + part,), square)
        store(sums, (CONSTANT,), mass)


@compiled
def evaluate_polynomial(
    votes: Array, parent: Array, polynomial: Array, linear: Array | None, out: Array, k: int
) -> None:
    """Evaluate one parent's polynomial at each of its votes."""
    for n in range(len(votes)):
        store(out, (n, k), load(polynomial, (CONSTANT,), 1))
    for part in range(0, D, PART):
        mean = load(parent, (MEAN + part,), PART)
        square = load(polynomial, (SQUARE + part,), PART)
        start = full(0, PART)
        if linear is not None:
            start = load(linear, (LINEAR + part,), PART)
        for n in range(len(votes)):
            d = load(votes, (n, part), PART) - mean
            store(out, (n, k), load(out, (n, k), 1) + total((square * d + start) * d))


@compiled
def collect_terms(gaussians: Array, adjoints: Array, at: tuple[int, int, int, int], k: int, terms: Array) -> None:
    """A vote's gradient is a sum of terms, each a number times (LINEAR + SQUARE d), with d about the last mean.

    Term 2t is for the vote's weight in iteration t, and term 2t + 1 for its logit after it.
    """
    g, w, own_g, own_w = at
    last = len(adjoints) - 1
    for t in range(last + 1):
        for d in range(D):
            drift = load(gaussians, (last + 1, g, w, k, MEAN + d), 1) - load(gaussians, (t + 1, g, w, k, MEAN + d), 1)
            square = 2 * load(adjoints, (t, own_g, own_w, k, SQUARE + d), 1)
            curvature = 2 * load(gaussians, (t + 1, g, w, k, SQUARE + d), 1)
            store(terms, (2 * t, LINEAR + d), load(adjoints, (t, own_g, own_w, k, LINEAR + d), 1) + square * drift)
            store(terms, (2 * t, SQUARE + d), square)
            store(terms, (2 * t + 1, LINEAR + d), curvature * drift)
            store(terms, (2 * t + 1, SQUARE + d), curvature)


@compiled
def fetch(coupling: Array) -> None:
    """Bring a window's couplings [n, k] into the cache in order. The passes read them with a stride, which is slow."""
    for n in range(coupling.shape[0]):
        for k in range(coupling.shape[1]):
            prefetch(coupling, (n, k))


@compiled
def collect_shares(children: Array, window: Array, coupling: Array, k: int, shares: Array, term: int) -> None:
    """The number in front of one term, for each child."""
    for n in range(len(window)):
        store(shares, (n, term), load(children, (window[n], ACTIVATION), 1) * load(coupling, (n, k), 1))


@compiled
def gather_gradients(votes: Array, parent: Array, shares: Array, terms: Array) -> None:
    """Replace each of one parent's votes by its gradient, from all iterations."""
    for n in range(len(votes)):
        for part in range(0, D, PART):
            share = load(shares, (n, 0), 1)
            linear = share * load(terms, (0, LINEAR + part), PART)
            square = share * load(terms, (0, SQUARE + part), PART)
            for term in range(1, shares.shape[1]):
                share = load(shares, (n, term), 1)
                linear += share * load(terms, (term, LINEAR + part), PART)
                square += share * load(terms, (term, SQUARE + part), PART)
            offset = load(votes, (n, part), PART) - load(parent, (MEAN + part,), PART)
            store(votes, (n, part), square * offset + linear)


@compiled
def pull_back_cast(
    layer: Layer, by_votes: Array, first: int, end: int, g: int, w: int, by_children: Array, by_weight: Array
) -> None:
    """Pass the gradients of the votes for the parents from `first` to `end` on to poses and matrices."""
    matrices = len(layer.weight)
    m = 0
    for n in range(layer.windows.shape[1]):
        c = layer.windows[w, n]
        for part in range(0, D, _TWO_ROWS):
            by_pose = load(by_children, (c, part), _TWO_ROWS)
            for k in range(first, end):
                by_rows = load(by_votes, (k - first, n, part), _TWO_ROWS)
                by_pose = add_abt(by_rows, broadcast(layer.weight, (m, k), 16), by_pose)
            store(by_children, (c, part), by_pose)
        for k in range(first, end):
            for part in range(0, D, _SUMMED):
                by_matrix = full(0, _SUMMED)
                for row in range(0, D, 4):
                    pose = load(layer.children, (g, c, row + (part >> 2)), _SUMMED_ROWS)
                    by_matrix = add_outer(pose, load(by_votes, (k - first, n, row), 4), by_matrix)
                add_lane_sums(by_weight, (m, k, part), by_matrix)
        m = m + 1 if m + 1 < matrices else 0
