"""The passes over one window's votes.

The forward pass casts the votes [k, n, 16] into the second-level cache, and streams through them. So does the backward
pass, unless the vectors are so wide that it is better to cast each vote anew in the registers.
"""

from numba import intp

from capsnets.kernels.cpu.jit import compiled, inlined
from capsnets.kernels.cpu.layout import (
    ACTIVATION,
    BACKWARD_STORES_VOTES,
    CONSTANT,
    LINEAR,
    MEAN,
    PART,
    SQUARE,
    Array,
    D,
    Gradients,
    Layer,
    State,
)
from capsnets.kernels.cpu.simd import (
    LANES,
    Vector,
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

Place = tuple[int, int, int]  # a parent's g, w and k

_ROWS = PART // 4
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


@inlined
def _offset(layer: Layer, votes: Array | None, centre: Array, at: Place, n: int, m: int, part: int) -> Vector:
    """`PART` entries of a vote less the `centre`. Without `votes`, it is cast anew with the matrix m."""
    if votes is not None:
        return load(votes, (n, part), PART) - load(centre, (MEAN + part,), PART)
    g, w, k = at
    start = add_to_last_column(-load(centre, (MEAN + part,), PART), broadcast(layer.shift, (n, part >> 2), _ROWS))
    rows = load(layer.children, (g, layer.windows[w, n], part), PART)
    return add_ab(rows, broadcast(layer.weight, (m, k), 16), start)


@compiled
def sum_moments(layer: Layer, votes: Array | None, at: Place, coupling: Array, centre: Array, sums: Array) -> None:
    """Sum 1, d and d^2 over one parent's votes, weighted by activation times coupling [n, k or 1]."""
    g, w, k = at
    column = min(k, coupling.shape[1] - 1)
    for part in range(0, D, PART):
        mass = full(0, 1)
        linear = full(0, PART)
        square = full(0, PART)
        m = 0
        for n in range(len(coupling)):
            d = _offset(layer, votes, centre, at, n, m, part)
            share = load(layer.children, (g, layer.windows[w, n], ACTIVATION), 1) * load(coupling, (n, column), 1)
            weighted = share * d
            mass += share
            linear += weighted
            square += weighted * d
            m = m + 1 if m + 1 < len(layer.weight) else 0
        store(sums, (LINEAR + part,), linear)
        store(sums, (SQUARE + part,), square)
        store(sums, (CONSTANT,), mass)


@compiled
def evaluate_polynomial(
    layer: Layer, votes: Array | None, at: Place, parent: Array, polynomial: Array, linear: Array | None, out: Array
) -> None:
    """Evaluate one parent's polynomial at each of its votes."""
    m = 0
    for n in range(len(out)):
        value = load(polynomial, (CONSTANT,), 1)
        for part in range(0, D, PART):
            d = _offset(layer, votes, parent, at, n, m, part)
            slope = load(polynomial, (SQUARE + part,), PART) * d
            if linear is not None:
                slope += load(linear, (LINEAR + part,), PART)
            value += total(slope * d)
        store(out, (n, at[2]), value)
        m = m + 1 if m + 1 < len(layer.weight) else 0


@compiled
def collect_terms(gaussians: Array, adjoints: Array, at: tuple[int, int, int, int], k: int, terms: Array) -> None:
    """A vote's gradient is a sum of terms, each a number times (LINEAR + SQUARE d), with d about the last mean.

    Term 2t is for the vote's weight in iteration t, and term 2t + 1 for its logit after it. Term 2t also has the
    CONSTANT of that iteration's adjoint about the last mean.
    """
    g, w, own_g, own_w = at
    last = len(adjoints) - 1
    for t in range(last + 1):
        constant = load(adjoints, (t, own_g, own_w, k, CONSTANT), 1)
        for d in range(D):
            drift = load(gaussians, (last, g, w, k, MEAN + d), 1) - load(gaussians, (t, g, w, k, MEAN + d), 1)
            linear = load(adjoints, (t, own_g, own_w, k, LINEAR + d), 1)
            square = 2 * load(adjoints, (t, own_g, own_w, k, SQUARE + d), 1)
            curvature = 2 * load(gaussians, (t, g, w, k, SQUARE + d), 1)
            store(terms, (2 * t, LINEAR + d), linear + square * drift)
            store(terms, (2 * t, SQUARE + d), square)
            store(terms, (2 * t + 1, LINEAR + d), curvature * drift)
            store(terms, (2 * t + 1, SQUARE + d), curvature)
            constant += (linear + 0.5 * square * drift) * drift
        store(terms, (2 * t, CONSTANT), constant)


@compiled
def fetch(coupling: Array) -> None:
    """Bring a window's couplings [n, k] into the cache in order. The passes read them with a stride, which is slow."""
    for n in range(coupling.shape[0]):
        for k in range(coupling.shape[1]):
            prefetch(coupling, (n, k))


@inlined
def _term(terms: Array, term: int, part: int, d: Vector) -> Vector:
    return load(terms, (term, SQUARE + part), PART) * d + load(terms, (term, LINEAR + part), PART)


@inlined
def _pull_back_cast(
    layer: Layer, by_votes: Array, first: int, end: int, g: int, c: int, m: int, by_children: Array, by_weight: Array
) -> None:
    """Pass the gradients of one child's votes on to its pose and its matrices."""
    for part in range(0, D, _TWO_ROWS):
        by_pose = load(by_children, (c, part), _TWO_ROWS)
        for k in range(first, end):
            by_rows = load(by_votes, (k - first, part), _TWO_ROWS)
            by_pose = add_abt(by_rows, broadcast(layer.weight, (m, k), 16), by_pose)
        store(by_children, (c, part), by_pose)
    for k in range(first, end):
        for part in range(0, D, _SUMMED):
            by_matrix = full(0, _SUMMED)
            for row in range(0, D, 4):
                pose = load(layer.children, (g, c, row + (part >> 2)), _SUMMED_ROWS)
                by_matrix = add_outer(pose, load(by_votes, (k - first, row), 4), by_matrix)
            add_lane_sums(by_weight, (m, k, part), by_matrix)


@compiled
def pull_back_votes(
    layer: Layer, state: State, gradients: Gradients, worker: int, strip: int, first: int, end: int, g: int, w: int
) -> None:
    """Add the gradients of the votes for the parents from `first` to `end`, from all iterations, to their sources.

    The first iteration's couplings are fixed, so its adjoint goes straight to the activations.
    """
    couplings, gaussians = state
    own_g, own_w = (worker, 0) if layer.is_local else (g, w)
    by_votes, by_children = gradients.by_votes[worker], gradients.by_children[strip, g]
    m = 0
    for n in range(layer.windows.shape[1]):
        c = layer.windows[w, n]
        activation = load(layer.children, (g, c, ACTIVATION), 1)
        uniform = load(layer.uniform, (w % len(layer.uniform), n), 1)
        by_share = full(0, 1)
        for k in range(first, end):
            terms, parent = gradients.terms[worker, k - first], gaussians[len(gaussians) - 1, g, w, k]
            votes = gradients.votes[worker, k if layer.is_local else k - first] if BACKWARD_STORES_VOTES else None
            by_share += load(terms, (0, CONSTANT), 1)
            for part in range(0, D, PART):
                d = _offset(layer, votes, parent, (g, w, k), n, m, part)
                slope = _term(terms, intp(0), part, d)
                by_share += 0.5 * total((slope + load(terms, (0, LINEAR + part), PART)) * d)
                gradient = activation * uniform * slope
                for t in range(1, len(couplings)):
                    by_logit = load(gradients.by_logits, (t, own_g, own_w, n, k), 1)
                    gradient += activation * by_logit * _term(terms, 2 * t - 1, part, d)
                    gradient += activation * load(couplings, (t, g, w, n, k), 1) * _term(terms, 2 * t, part, d)
                store(by_votes, (k - first, part), gradient)
        store(by_children, (c, ACTIVATION), load(by_children, (c, ACTIVATION), 1) + uniform * by_share)
        _pull_back_cast(layer, by_votes, first, end, g, c, m, by_children, gradients.by_weight[worker])
        m = m + 1 if m + 1 < len(layer.weight) else 0
