"""The softmax among the parents that compete for a child, the entropy of its result, and their gradients.

`slots` lists the (w, n) of one child: one pair, or one for each overlapping window that sees it.
"""

from capsnets.kernels.cpu.jit import compiled
from capsnets.kernels.cpu.layout import ACTIVATION, OUT_EVIDENCE, Array
from capsnets.kernels.cpu.parents import TINY
from capsnets.kernels.cpu.simd import Vector, full, load, maximum, store
from capsnets.kernels.cpu.special import exp, log


@compiled
def normalise(coupling: Array, slots: Array, first: int, end: int, g: int) -> None:
    types = coupling.shape[3]
    top, norm = load(coupling, (g, slots[first, 0], slots[first, 1], 0), 1), full(0, 1)
    for s in range(first, end):
        w, n = slots[s, 0], slots[s, 1]
        for k in range(types):
            top = maximum(top, load(coupling, (g, w, n, k), 1))
    for s in range(first, end):
        w, n = slots[s, 0], slots[s, 1]
        for k in range(types):
            odds = exp(load(coupling, (g, w, n, k), 1) - top)
            norm += odds
            store(coupling, (g, w, n, k), odds)
    norm = 1 / norm
    for s in range(first, end):
        w, n = slots[s, 0], slots[s, 1]
        for k in range(types):
            store(coupling, (g, w, n, k), load(coupling, (g, w, n, k), 1) * norm)


@compiled
def pull_back_normalise(
    coupling: Array, gradient: Array, by_activation: Array, slots: Array, first: int, end: int, g: int
) -> None:
    """Turn the gradient by activation times coupling into that by the logit, per unit of activation."""
    types = coupling.shape[3]
    mean = full(0, 1)
    for s in range(first, end):
        w, n = slots[s, 0], slots[s, 1]
        for k in range(types):
            mean += load(coupling, (g, w, n, k), 1) * load(gradient, (g, w, n, k), 1)
    for s in range(first, end):
        w, n = slots[s, 0], slots[s, 1]
        for k in range(types):
            store(gradient, (g, w, n, k), load(coupling, (g, w, n, k), 1) * (load(gradient, (g, w, n, k), 1) - mean))
    at = g, slots[first, 0], slots[first, 1]
    store(by_activation, at, load(by_activation, at, 1) + mean)


@compiled
def entropy(layer: Array, coupling: Array, at: Array) -> Vector:
    """-sum_n a_n r_nk ln r_nk for one parent."""
    children, _, _, windows = layer
    g, w, k = at
    result = full(0, 1)
    for n in range(windows.shape[1]):
        r = load(coupling, (g, w, n, k), 1)
        result -= load(children, (g, windows[w, n], ACTIVATION), 1) * r * log(maximum(r, TINY))
    return result


@compiled
def pull_back_entropy(
    coupling: Array, by_outputs: Array, gradient: Array, by_activation: Array, g: int, w: int
) -> None:
    count, types = coupling.shape[2:4]
    for n in range(count):
        # The `+ 1` below belongs to the coupling's gradient alone; this takes it back out of the activation's.
        correction = full(0, 1)
        for k in range(types):
            r, by_entropy = load(coupling, (g, w, n, k), 1), load(by_outputs, (g, w * types + k, OUT_EVIDENCE), 1)
            store(gradient, (g, w, n, k), load(gradient, (g, w, n, k), 1) - by_entropy * (log(maximum(r, TINY)) + 1))
            correction += r * by_entropy
        store(by_activation, (g, w, n), correction)
