"""One worker's share of the forward and backward passes over a layer.

A local layer is one phase. Where windows compete, each iteration is a phase of fitting and one of competition.
"""

from numba import intp, prange

from capsnets.kernels.cpu.competition import (
    entropy,
    normalise,
    pull_back_entropy,
    pull_back_normalise,
    pull_back_uniform_entropy,
)
from capsnets.kernels.cpu.jit import compiled, entry_point, inlined
from capsnets.kernels.cpu.layout import (
    ACTIVATION,
    BACKWARD_STORES_VOTES,
    EVIDENCE,
    MASS,
    PARENTS_AT_ONCE,
    Array,
    Gradients,
    Layer,
    State,
)
from capsnets.kernels.cpu.parents import elbo_share, pull_back_logits, pull_back_outputs, update_parent
from capsnets.kernels.cpu.simd import full, load, store
from capsnets.kernels.cpu.votes import (
    cast,
    collect_terms,
    evaluate_polynomial,
    fetch,
    pull_back_votes,
    sum_moments,
)
from capsnets.routing.rule import Rule


@inlined
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@compiled
def _fit_window(layer: Layer, rule: Rule, state: State, votes: Array, t: int, g: int, w: int) -> None:
    couplings, gaussians = state
    children = layer.children[g]
    window = layer.windows[w]
    coupling = couplings[t % len(couplings), g, w] if t else layer.uniform[w % len(layer.uniform)]
    parents = gaussians[t % len(gaussians), g, w]
    is_last = t + 1 == len(layer.sharpness)
    if not layer.is_local:
        fetch(coupling)
    if len(couplings) > 1 and not is_last:
        fetch(couplings[t + 1, g, w])
    for k in range(len(parents)):
        own = votes[k if layer.is_local else 0]
        if t == 0 or not layer.is_local:
            cast(layer, own, k, g, w)
        # Sums about a real vote, or about the last mean, do not cancel when the votes are large and alike.
        centre = gaussians[(t - 1) % len(gaussians), g, w, k] if t else own[0]
        sum_moments(layer, own, (g, w, k), coupling, centre, parents[k])
        update_parent(rule, layer.costs[k], layer.sharpness[t], centre, parents[k], is_last)
        if not is_last:
            logits = couplings[(t + 1) % len(couplings), g, w]
            evaluate_polynomial(layer, own, (g, w, k), parents[k], parents[k], None, logits)
        elif rule.evidence:
            share = elbo_share(rule, load(parents, (k, MASS), 1), load(parents, (k, EVIDENCE), 1))
            store(parents, (k, EVIDENCE), share + entropy(children, window, coupling, k if t else 0))


@entry_point
def forward(worker: int, workers: int, phase: int, layer: Layer, rule: Rule, state: State, votes: Array) -> None:
    """Phase 2t fits iteration t, and phase 2t + 1 is the competition after it."""
    couplings = state.couplings
    groups = len(layer.children)
    places, count = layer.windows.shape
    iterations = len(layer.sharpness)
    first, end = _share(groups * layer.strips, worker, workers)
    for task in range(first, end):
        g, strip = divmod(task, layer.strips)
        if phase % 2:
            low, high = _share(len(layer.starts) - 1, strip, layer.strips)
            normalise(couplings[(phase // 2 + 1) % len(couplings), g], layer.slots, layer.starts[low : high + 1])
            continue
        low, high = _share(places, strip, layer.strips)
        for w in range(low, high):
            for t in range(phase // 2, iterations if layer.is_local else phase // 2 + 1):
                _fit_window(layer, rule, state, votes[worker], t, g, w)
                if layer.is_local and t + 1 < iterations:
                    normalise(
                        couplings[(t + 1) % len(couplings), g], layer.slots, layer.starts[w * count :][: count + 1]
                    )


@entry_point(parallel=True)
def forward_on_all(workers: int, phase: int, layer: Layer, rule: Rule, state: State, votes: Array) -> None:
    for worker in prange(workers):
        forward(intp(worker), workers, phase, layer, rule, state, votes)


@compiled
def _pull_back_window(
    layer: Layer, rule: Rule, state: State, gradients: Gradients, worker: int, t: int, g: int, w: int
) -> None:
    own_g, own_w = (worker, 0) if layer.is_local else (g, w)
    parents = state.gaussians[t, g, w]
    adjoints = gradients.adjoints[t, own_g, own_w]
    by_logits = gradients.by_logits[t, own_g, own_w]
    types = len(parents)
    by_outputs = gradients.by_outputs[g, w * types :]
    is_last = t + 1 == len(layer.sharpness)
    if not layer.is_local:
        if t:
            fetch(by_logits)
        fetch(gradients.by_logits[min(t + 1, len(layer.sharpness) - 1), g, w])
    for k in range(types):
        slot = k if layer.is_local else 0
        if BACKWARD_STORES_VOTES and (is_last or not layer.is_local):
            cast(layer, gradients.votes[worker, slot], k, g, w)
        votes = gradients.votes[worker, slot] if BACKWARD_STORES_VOTES else None
        if is_last:
            pull_back_outputs(rule, parents[k], by_outputs[k], adjoints[k])
        else:
            later = gradients.by_logits[t + 1, own_g, own_w]
            sum_moments(layer, votes, (g, w, k), later, parents[k], adjoints[k])
            pull_back_logits(
                rule, layer.costs[k], layer.sharpness[t], parents[k], adjoints[k], gradients.by_costs[worker, k]
            )
        if t:
            evaluate_polynomial(layer, votes, (g, w, k), parents[k], adjoints[k], adjoints[k], by_logits)
    by_activation = gradients.by_activation[own_g, own_w]
    if is_last and rule.evidence and t == 0:
        pull_back_uniform_entropy(layer.uniform[w % len(layer.uniform)], by_outputs[:types], by_activation)
    elif is_last and rule.evidence:
        pull_back_entropy(state.couplings[t, g, w], by_outputs, by_logits, by_activation)
    elif is_last:
        for n in range(len(by_activation)):
            store(by_activation, (n,), full(0, 1))


@compiled
def _pull_back_children(
    layer: Layer, state: State, gradients: Gradients, worker: int, strip: int, g: int, w: int
) -> None:
    """Each strip of windows adds to its own `by_children`, and each worker to its own `by_weight`, so none race."""
    couplings, gaussians = state
    own_g, own_w = (worker, 0) if layer.is_local else (g, w)
    at = g, w, own_g, own_w
    by_children = gradients.by_children[strip, g]
    by_activation = gradients.by_activation[own_g, own_w]
    types = layer.weight.shape[1]
    if not layer.is_local:
        for t in range(1, len(couplings)):
            fetch(couplings[t, g, w])
            fetch(gradients.by_logits[t, g, w])
    for first in range(0, types, PARENTS_AT_ONCE):
        end = min(types, first + PARENTS_AT_ONCE)
        for k in range(first, end):
            if BACKWARD_STORES_VOTES and not layer.is_local:
                cast(layer, gradients.votes[worker, k - first], k, g, w)
            collect_terms(gaussians, gradients.adjoints, at, k, gradients.terms[worker, k - first])
        pull_back_votes(layer, state, gradients, worker, strip, first, end, g, w)
    for n in range(layer.windows.shape[1]):
        child = layer.windows[w, n], ACTIVATION
        store(by_children, child, load(by_children, child, 1) + load(by_activation, (n,), 1))


@entry_point
def backward(
    worker: int, workers: int, phase: int, layer: Layer, rule: Rule, state: State, gradients: Gradients
) -> None:
    """Phases count down. Phase 2t is for iteration t's fit, and 2t - 1 for its couplings. 0 ends with the votes."""
    couplings = state.couplings
    by_logits = gradients.by_logits
    places, count = layer.windows.shape
    t = (phase + 1) // 2
    first, end = _share(len(layer.children) * layer.strips, worker, workers)
    for task in range(first, end):
        g, strip = divmod(task, layer.strips)
        if phase % 2:
            low, high = _share(len(layer.starts) - 1, strip, layer.strips)
            starts = layer.starts[low : high + 1]
            pull_back_normalise(couplings[t, g], by_logits[t, g], gradients.by_activation[g], layer.slots, starts)
            continue
        if phase == 0:
            for c in range(layer.children.shape[1]):
                store(gradients.by_children, (strip, g, c), full(0, 17))
        low, high = _share(places, strip, layer.strips)
        for w in range(low, high):
            for own_t in range(len(couplings) - 1 if layer.is_local else t, t - 1, -1):
                _pull_back_window(layer, rule, state, gradients, worker, own_t, g, w)
                if layer.is_local and own_t:
                    own = couplings[own_t, g, w:], by_logits[own_t, worker], gradients.by_activation[worker]
                    pull_back_normalise(*own, layer.slots, layer.starts[: count + 1])
            if phase == 0:
                _pull_back_children(layer, state, gradients, worker, strip, g, w)


@entry_point(parallel=True)
def backward_on_all(workers: int, phase: int, layer: Layer, rule: Rule, state: State, gradients: Gradients) -> None:
    for worker in prange(workers):
        backward(intp(worker), workers, phase, layer, rule, state, gradients)
