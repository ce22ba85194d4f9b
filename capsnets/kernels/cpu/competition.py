"""The softmax among the parents that compete for a child, the entropy of its result, and their gradients.

Couplings are [w, n, k]. `slots` lists the (w, n) of each child: one pair, or one for each overlapping window.
"""

from capsnets.kernels.cpu.jit import compiled
from capsnets.kernels.cpu.layout import ACTIVATION, OUT_EVIDENCE, Array
from capsnets.kernels.cpu.parents import TINY
from capsnets.kernels.cpu.simd import Vector, full, load, maximum, store
from capsnets.kernels.cpu.special import exp, log


@compiled
def normalise(coupling: Array, slots: Array, starts: Array) -> None:
    """For each child whose slots lie between two of the `starts`."""
    types = coupling.shape[2]
    for child in range(len(starts) - 1):
        first = starts[child]
        end = starts[child + 1]
        top = load(coupling, (slots[first, 0], slots[first, 1], 0), 1)
        for s in range(first, end):
            w, n = slots[s, 0], slots[s, 1]
            for k in range(types):
                top = maximum(top, load(coupling, (w, n, k), 1))
        norm = full(0, 1)
        for s in range(first, end):
            w, n = slots[s, 0], slots[s, 1]
            for k in range(types):
                odds = exp(load(coupling, (w, n, k), 1) - top)
                norm += odds
                store(coupling, (w, n, k), odds)
        norm = 1 / norm
        for s in range(first, end):
            w, n = slots[s, 0], slots[s, 1]
            for k in range(types):
                store(coupling, (w, n, k), load(coupling, (w, n, k), 1) * norm)


@compiled
def pull_back_normalise(coupling: Array, gradient: Array, by_activation: Array, slots: Array, starts: Array) -> None:
    """Turn the gradient by activation times coupling into that by the logit, per unit of activation."""
    types = coupling.shape[2]
    for child in range(len(starts) - 1):
        first = starts[child]
        end = starts[child + 1]
        mean = full(0, 1)
        for s in range(first, end):
            w, n = slots[s, 0], slots[s, 1]
            for k in range(types):
                mean += load(coupling, (w, n, k), 1) * load(gradient, (w, n, k), 1)
        for s in range(first, end):
            w, n = slots[s, 0], slots[s, 1]
            for k in range(types):
                store(gradient, (w, n, k), load(coupling, (w, n, k), 1) * (load(gradient, (w, n, k), 1) - mean))
        at = slots[first, 0], slots[first, 1]
        store(by_activation, at, load(by_activation, at, 1) + mean)


@compiled
def entropy(children: Array, window: Array, coupling: Array, k: int) -> Vector:
    """-sum_n a_n r_nk ln r_nk for one parent, from its window's couplings [n, k]."""
    result = full(0, 1)
    for n in range(len(window)):
        r = load(coupling, (n, k), 1)
        result -= load(children, (window[n], ACTIVATION), 1) * r * log(maximum(r, TINY))
    return result


@compiled
def pull_back_entropy(coupling: Array, by_outputs: Array, gradient: Array, by_activation: Array) -> None:
    """For one window."""
    count, types = coupling.shape[:2]
    for n in range(count):
        # The `+ 1` below belongs to the coupling's gradient alone; this takes it back out of the activation's.
        correction = full(0, 1)
        for k in range(types):
            r = load(coupling, (n, k), 1)
            by_entropy = load(by_outputs, (k, OUT_EVIDENCE), 1)
            store(gradient, (n, k), load(gradient, (n, k), 1) - by_entropy * (log(maximum(r, TINY)) + 1))
            correction += r * by_entropy
        store(by_activation, (n,), correction)


@compiled
def pull_back_uniform_entropy(uniform: Array, by_outputs: Array, by_activation: Array) -> None:
    """With one iteration, the couplings are fixed, and only the activations get a gradient."""
    by_entropy = full(0, 1)
    for k in range(len(by_outputs)):
        by_entropy += load(by_outputs, (k, OUT_EVIDENCE), 1)
    for n in range(len(uniform)):
        r = load(uniform, (n, 0), 1)
        store(by_activation, (n,), -by_entropy * r * log(r))
