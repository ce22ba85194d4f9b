"""The kernel's arrays. The last axis of most is the SIMD lanes: an image in each, or a draw of the weights.

Index letters: t iteration, g group of lanes, w window, n child in a window, k parent, c child in the layer,
m matrix (n modulo their number), s worker.
"""

from typing import Any, NamedTuple

from capsnets.kernels.cpu.simd import LANES

Array = Any  # a NumPy array, as annotated in compiled functions

D = 16
ACTIVATION = D

# A record holds a polynomial of the offset d = vote - mean. In `gaussians` it is the logit of a responsibility,
# CONSTANT + sum(SQUARE d^2), and the mean takes the place of LINEAR. In `adjoints` it is the gradient by a
# vote's weight, CONSTANT + sum(LINEAR d + SQUARE d^2). Before either, the same fields hold sums of 1, d and d^2.
MEAN = LINEAR = 0
SQUARE = D
CONSTANT = 2 * D
MASS, LOG_DET, EVIDENCE = CONSTANT + 1, CONSTANT + 2, CONSTANT + 3
FIELDS = CONSTANT + 4

# What the caller gets for each parent, and gives a gradient for, after the mean.
OUT_MASS, OUT_LOG_DET, OUT_EVIDENCE = D, D + 1, D + 2
OUT_FIELDS = D + 3

PART = 8 if LANES == 16 else 4  # entries of a vote at a time, so that a pass's sums fit in the registers
BACKWARD_STORES_VOTES = LANES < 16  # with 16 lanes they overflow the cache, and casting each anew costs less
PARENTS_AT_ONCE = 4  # whose votes get their gradients together; the terms of more would leave the first-level cache


class Layer(NamedTuple):
    children: Array  # [g, c, 17]: a pose, then its activation
    weight: Array  # [m, k, 16], no lanes
    lane_weight: Array  # [g modulo their number, m, k, 16]: in place of `weight`, unless it is empty
    shift: Array  # [n, 4], no lanes: added to the last column of a child's votes
    windows: Array  # [w, n]: the c of each window's children
    slots: Array  # every (w, n), with those that compete for one child side by side
    starts: Array  # where each child's slots begin
    uniform: Array  # [w modulo their number, n, 1]: the first iteration's couplings, which are alike for every k
    costs: Array  # [k, 2], no lanes
    sharpness: Array  # [t], no lanes
    is_local: bool  # no window competes with another, so each runs all its iterations on votes that are cast once
    strips: int  # the windows of a group are shared out in this many runs


class State(NamedTuple):
    """Without a backward pass to come, it has fewer levels than iterations, and they are reused."""

    couplings: Array  # [t, g, w, n, k]: responsibilities, or the logits before them; t = 0 is in `uniform`
    gaussians: Array  # [t, g, w, k, FIELDS]


class Gradients(NamedTuple):
    """A local layer needs the second, third and fourth for one window only: their (g, w) is then (s, 0)."""

    by_outputs: Array  # [g, w * k, OUT_FIELDS]
    by_logits: Array  # [t, g, w, n, k]
    adjoints: Array  # [t, g, w, k, FIELDS]: by one iteration's weighted sums
    by_activation: Array  # [g, w, n]
    by_children: Array  # [strip, g, c, 17]
    by_weight: Array  # [s, m, k, 16], no lanes
    by_costs: Array  # [s, k, 2]
    terms: Array  # [s, PARENTS_AT_ONCE, 2 t, 2 * 16 + 1]: working memory for `collect_terms`
    votes: Array  # [s, k or PARENTS_AT_ONCE, n, 16], if BACKWARD_STORES_VOTES
    by_votes: Array  # [s, PARENTS_AT_ONCE, 16]: the gradients of one child's votes
