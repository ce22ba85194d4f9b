"""Routing on the Triton operators. The small per-parent algebra is PyTorch, which `torch.compile` fuses."""

import torch
from torch import Tensor, nn

from capsnets.kernels.gpu.operators import moments, polynomial
from capsnets.kernels.windows import Windows
from capsnets.routing.em import activation_logit
from capsnets.routing.mixture import Priors, log_density
from capsnets.routing.rule import EM, Parents, Plan
from capsnets.routing.vmg import elbo_shares


def route(
    poses: Tensor,
    activations: Tensor,
    weight: Tensor,
    shift: Tensor | None,
    windows: Windows,
    plan: Plan,
    with_responsibilities: bool = False,
) -> Parents:
    """Without gradients, `weight` may have draws as its first axis. The images take them in turn."""
    weight = windows.tiled(weight)
    rule, (count, types), children = plan.rule, weight.shape[-4:-2], windows.children(poses.device)
    priors = Priors(rule.alpha0, rule.beta0, rule.m0, rule.psi0, rule.nu0)
    layer = poses.contiguous(), weight, weight.new_zeros(count, 4) if shift is None else shift, children
    seen = activations[:, children].flatten(0, 1)[..., None]
    logits, mean = seen.new_zeros(seen.shape[0], count, types), seen.new_full((seen.shape[0], types, 16), rule.m0)
    for t, sharpness in enumerate(plan.sharpness):
        log_r = windows.normalise(logits)
        shares = seen * log_r.exp()
        mass = shares.sum(1)
        beta = (rule.beta0 + mass)[..., None]
        # Sums about the last mean, or at first about a mean of their own, do not cancel when votes are alike.
        with torch.no_grad():
            centre = mean.detach() if t else mean + moments(*layer, mean, shares)[0] / beta
        linear, square = moments(*layer, centre, shares)
        step = (linear + rule.beta0 * (rule.m0 - centre)) / beta
        mean = centre + step
        scatter = (square + rule.beta0 * (rule.m0 - centre).square() - beta * step.square()).clamp_min(0)
        spread = rule.psi0 + (scatter / beta if rule.kind == EM else scatter)
        parents = Parents(mean, mass, spread.log().sum(-1))
        if t + 1 < len(plan.sharpness):
            if plan.costs is not None:
                logit = activation_logit(parents, plan.costs[:, 0], plan.costs[:, 1], rule.cost_scale, sharpness)
                bias, precision = nn.functional.logsigmoid(logit) - parents.log_det / 2, 1 / spread
            else:
                bias, slope = log_density(parents, priors, rule.is_balanced)
                precision = 2 * slope[..., None] / spread
            logits = bias[:, None] + polynomial(*layer, mean, torch.zeros_like(mean), -precision / 2)
    evidence = elbo_shares(parents, -(shares * log_r).sum(1), priors) if rule.evidence else None
    return Parents(mean, mass, parents.log_det, evidence, log_r.exp() if with_responsibilities else None)
