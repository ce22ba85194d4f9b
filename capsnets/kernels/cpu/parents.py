"""The per-parent algebra of Bayesian and EM routing, and its gradients.

Each function takes the records of one parent.

Both rules turn weighted sums into a mean m and a scatter sum w (x - m)^2 + beta0 (m - m0)^2. Since m minimises
the scatter, the scatter's gradient does not pass through m, which keeps the backward algebra short.
"""

import math

from capsnets.kernels.cpu.jit import compiled
from capsnets.kernels.cpu.layout import (
    CONSTANT,
    EVIDENCE,
    LINEAR,
    LOG_DET,
    MASS,
    MEAN,
    OUT_EVIDENCE,
    OUT_LOG_DET,
    OUT_MASS,
    SQUARE,
    Array,
    D,
)
from capsnets.kernels.cpu.simd import Vector, exponent, full, load, maximum, store, times_power_of_two
from capsnets.kernels.cpu.special import (
    LN2,
    digamma,
    exp,
    log,
    log_gamma_ratio,
    log_sigmoid,
    trigamma,
    wishart_curvature,
    wishart_log_ratio,
    wishart_slope,
)
from capsnets.routing.rule import BALANCED, EM, TEMPER, Rule

_LN_PI = math.log(math.pi)
TINY = 1e-30


@compiled
def _em_cost(rule: Rule, costs: Array, log_det: Vector) -> Vector:
    """The description length of one unit of mass."""
    return rule.cost_scale * (D * costs[1] + 0.5 * log_det)


@compiled
def _temper(rule: Rule) -> Vector:
    return full(TEMPER if rule.kind == BALANCED else 1.0, 1)


@compiled
def update_parent(rule: Rule, costs: Array, sharpness: float, centre: Array, parent: Array, is_last: bool) -> None:
    """Replace one parent's sums, taken about `centre`, by its Gaussian."""
    y = load(parent, (CONSTANT,), 1)
    per_mass, per_beta = 1 / maximum(y, TINY), 1 / (rule.beta0 + y)
    scatter_scale = per_beta if rule.kind == EM else full(1, 1)
    confidence = full(1, 1) if rule.kind == EM else _temper(rule) * (rule.nu0 + y)
    per_psi0 = 1 / full(rule.psi0, 1)
    # |Psi| / |Psi0|, as a mantissa and a power of two: it would overflow, and a logarithm of each factor is slow.
    mantissa = full(1, 1)
    power = full(0, 1)
    for d in range(D):
        first = load(parent, (LINEAR + d,), 1)
        within = maximum(load(parent, (SQUARE + d,), 1) - first * per_mass * first, 0)
        gap = load(centre, (MEAN + d,), 1) + first * per_mass - rule.m0
        pull = y * per_beta * gap
        ratio = 1 + per_psi0 * scatter_scale * (within + rule.beta0 * pull * gap)
        own_power = exponent(ratio)
        mantissa *= times_power_of_two(ratio, -own_power)
        power += own_power
        store(parent, (MEAN + d,), rule.m0 + pull)
        store(parent, (SQUARE + d,), -0.5 * per_psi0 * confidence / ratio)
    growth = log(mantissa) + power * LN2  # small, and would lose digits in the whole
    log_det = growth + D * math.log(rule.psi0)
    if is_last or rule.kind == BALANCED:  # after the last, no child chooses again
        bias = full(0, 1)
    elif rule.kind == EM:
        bias = log_sigmoid(sharpness * (costs[0] - y * _em_cost(rule, costs, log_det)))
    else:
        bias = digamma(rule.alpha0 + y) + wishart_slope(confidence) - D / 2 * per_beta
    store(parent, (CONSTANT,), bias - 0.5 * _temper(rule) * log_det)
    store(parent, (MASS,), y)
    store(parent, (LOG_DET,), log_det)
    store(parent, (EVIDENCE,), growth)


@compiled
def elbo_share(rule: Rule, y: Vector, growth: Vector) -> Vector:
    """L_k, without the entropy of the responsibilities. `update_parent` leaves `growth` in the field EVIDENCE."""
    return (
        wishart_log_ratio(rule.nu0, y)
        + log_gamma_ratio(rule.alpha0, y)
        - D / 2 * (y * (_LN_PI + math.log(rule.psi0)) + log(1 + y / rule.beta0))
        - 0.5 * (rule.nu0 + y) * growth
    )


@compiled
def _pull_back_gaussian(rule: Rule, parent: Array, adjoint: Array, by_y: Vector, by_det: Vector) -> None:
    """Finish an adjoint that holds the gradients by the mean (LINEAR) and by -2 times the precision (SQUARE)."""
    y = load(parent, (MASS,), 1)
    per_beta = 1 / (rule.beta0 + y)
    per_confidence = full(1, 1) if rule.kind == EM else 1 / (rule.nu0 + y)
    untempered = per_confidence / _temper(rule)
    for d in range(D):
        precision = -2 * load(parent, (SQUARE + d,), 1)
        by_log_precision = -0.5 * load(adjoint, (SQUARE + d,), 1) * precision
        by_log_spread = by_det - by_log_precision
        by_scatter = by_log_spread * precision * untempered
        if rule.kind == EM:
            by_y -= by_log_spread * (1 - rule.psi0 * precision) * per_beta
            by_scatter *= per_beta
        else:
            by_y += by_log_precision * per_confidence
        store(adjoint, (LINEAR + d,), load(adjoint, (LINEAR + d,), 1) * per_beta)
        store(adjoint, (SQUARE + d,), by_scatter)
    store(adjoint, (CONSTANT,), by_y)


@compiled
def pull_back_outputs(rule: Rule, parent: Array, by_outputs: Array, adjoint: Array) -> None:
    """The last iteration's adjoint, from the gradients by what the kernel returned."""
    by_y, by_det = load(by_outputs, (OUT_MASS,), 1), load(by_outputs, (OUT_LOG_DET,), 1)
    if rule.evidence:
        y, by_share = load(parent, (MASS,), 1), load(by_outputs, (OUT_EVIDENCE,), 1)
        by_det -= 0.5 * by_share * (rule.nu0 + y)
        by_y += by_share * (
            wishart_slope(rule.nu0 + y)
            + digamma(rule.alpha0 + y)
            - D / 2 * (_LN_PI + 1 / (rule.beta0 + y))
            - 0.5 * load(parent, (LOG_DET,), 1)
        )
    store(adjoint, (LINEAR,), load(by_outputs, (0,), 16))
    store(adjoint, (SQUARE,), full(0, 20))
    _pull_back_gaussian(rule, parent, adjoint, by_y, by_det)


@compiled
def pull_back_logits(
    rule: Rule, costs: Array, sharpness: float, parent: Array, adjoint: Array, by_costs: Array
) -> None:
    """An earlier iteration's adjoint, from the moments of the gradients by the logits that it produced."""
    y, by_bias = load(parent, (MASS,), 1), load(adjoint, (CONSTANT,), 1)
    by_det = -0.5 * _temper(rule) * by_bias
    if rule.kind == EM:
        cost = _em_cost(rule, costs, load(parent, (LOG_DET,), 1))
        by_beta_a = by_bias * sharpness * exp(log_sigmoid(sharpness * (y * cost - costs[0])))
        by_y = -by_beta_a * cost
        by_det -= 0.5 * rule.cost_scale * by_beta_a * y
        store(by_costs, (0,), load(by_costs, (0,), 1) + by_beta_a)
        store(by_costs, (1,), load(by_costs, (1,), 1) - D * rule.cost_scale * by_beta_a * y)
    elif rule.kind == BALANCED:
        by_y = full(0, 1)
    else:
        beta = rule.beta0 + y
        by_y = by_bias * (trigamma(rule.alpha0 + y) + wishart_curvature(rule.nu0 + y) + D / 2 / (beta * beta))
    by_mean = -2 * load(parent, (SQUARE,), 16) * load(adjoint, (LINEAR,), 16)
    store(adjoint, (LINEAR,), by_mean)
    _pull_back_gaussian(rule, parent, adjoint, by_y, by_det)
