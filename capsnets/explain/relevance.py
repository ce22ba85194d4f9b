"""The relevance path: one unit of relevance, handed down from a class capsule to the pixels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsnets.checks import require_choice
from capsnets.explain.integrated_gradients import integrate_effects, smooth_effects
from capsnets.explain.receptive_field import Field
from capsnets.explain.trace import Link, device_of, require_explainable, trace
from capsnets.models import Classifier


class Level(NamedTuple):
    relevance: Tensor  # [batch, height, width, types]; sums to one
    field: Field
    children: Tensor  # [windows, children]: which of these capsules each window of the level above sees
    flow: Tensor  # [batch, windows, children, parents]: what each parent handed to each of them

    def to(self, device: torch.device) -> "Level":
        return Level(self.relevance.to(device), self.field, self.children.to(device), self.flow.to(device))


class RelevancePath(NamedTuple):
    classes: Tensor  # [batch]
    heatmap: Tensor  # [batch, height, width]; sums to one
    levels: dict[str, Level]  # from the class capsules' children down to the primary capsules


def _dot_with_parents(votes: Tensor, directions: Tensor) -> Tensor:
    """Each vote's dot product with its parent's direction [b, w, k, d]."""
    return (votes * directions[:, :, None]).sum(-1)


def _coupling(link: Link, blank: Link) -> Tensor:
    return link.weights if link.gaussian else link.weights * link.votes.norm(dim=-1)


def _agreement(link: Link, blank: Link) -> Tensor:
    return _coupling(link, blank) * nn.functional.cosine_similarity(link.votes, link.poses[:, :, None], dim=-1)


def _contribution(link: Link, blank: Link) -> Tensor:
    """What a child does for its parent, beyond what it does on a black image."""
    if link.support is not None:  # for a class: how much more it raises that logit than the others'
        gain = link.support.of(link.votes[:, 0], link.weights[:, 0]) - link.support.of(
            blank.votes[:, 0], blank.weights[:, 0]
        )
        return (gain - gain.mean(-1, keepdim=True))[:, None]
    direction = link.poses - blank.poses
    start = (blank.poses * direction).sum(-1)[:, :, None]
    pull_when_blank = torch.einsum("wnkd,bwkd->bwnk", blank.votes[0], direction) - start
    pull = link.weights * (_dot_with_parents(link.votes, direction) - start) - blank.weights * pull_when_blank
    # Squared, since the many weak pulls of soft routing would smear the map.
    return (pull.relu() / pull.amax(2, keepdim=True).clamp_min(1e-30)).square()


# These read the forward pass alone, and share a capsule's relevance among its pixels by their brightness.
RULES: dict[str, Callable[[Link, Link], Tensor]] = {
    "contribution": _contribution,
    "agreement": _agreement,
    "coupling": _coupling,
}
DEFAULT_RULE = "weights"
EVERY_RULE = (DEFAULT_RULE, *RULES)


def _by_effect(link: Link, effects: Tensor) -> Tensor:
    """A child claims its effect on the class, which the couplings divide among hidden parents."""
    claims = effects.flatten(1)[:, link.children, None]
    return claims * link.weights if link.support is None else claims.expand_as(link.weights)


def _shares(claims: Tensor) -> Tensor:
    """Positive claims, scaled to sum to one over a parent's children; equal shares if there are none."""
    claims = claims.relu()
    total = claims.sum(2, keepdim=True)
    return torch.where(total > 1e-30, claims / total, 1 / claims.shape[2])


def _to_pixels(relevance: Tensor, field: Field, images: Tensor) -> Tensor:
    """Each position's relevance goes to the pixels that it sees, by how much each differs from black."""
    ink = images.abs().mean(1) + 1e-4
    sees = field.visibility(relevance.shape[1], ink.shape[-1]).to(ink)
    return ink * (sees.T @ (relevance.sum(-1) / (sees @ ink @ sees.T)) @ sees)


def as_heatmap(model: Classifier, effects: Tensor) -> Tensor:
    """What speaks for the class, or an even map if nothing does."""
    heat = smooth_effects(model, effects).relu()
    heat = torch.where(heat.amax((1, 2), keepdim=True) > 0, heat, model.mask(torch.ones_like(heat)))
    return heat / heat.sum((1, 2), keepdim=True)


def target_classes(model: Classifier, images: Tensor, classes: Tensor | int | None) -> Tensor:
    if classes is None:
        with torch.no_grad():
            return model(images).argmax(1)
    classes = torch.as_tensor(classes, device=images.device).expand(len(images))
    if not 0 <= classes.min() <= classes.max() < model.num_classes:
        raise ValueError(f"A class to explain must be from 0 to {model.num_classes - 1}.")
    return classes


def _propagate(links: list[Link], claims: list[Tensor], relevance: Tensor) -> dict[str, Level]:
    """From the class capsules' `relevance` [batch, classes]."""
    levels = {}
    for link, claim in zip(reversed(links), reversed(claims), strict=True):
        batch, windows, _, parents = link.weights.shape
        flow = _shares(claim) * relevance.reshape(batch, windows, 1, parents)
        relevance = flow.new_zeros(batch, *link.shape)
        relevance.view(batch, -1).index_add_(1, link.children.flatten(), flow.sum(-1).flatten(1))
        levels[link.name] = Level(relevance, link.field, link.children, flow)
    return levels


@torch.no_grad()
def relevance_path(
    model: Classifier, images: Tensor, classes: Tensor | int | None = None, rule: str = DEFAULT_RULE
) -> RelevancePath:
    """Follow a class's relevance down through the capsule layers to the pixels, at the posterior mean.

    A model's learned parts are a second head beside its capsules. With the rule `weights`, the heat map passes through
    both heads. The levels, and the maps of the other rules, are of the capsules alone.

    Args:
        model: A capsule network in evaluation mode.
        images: Floats in [0, 1], of shape [batch, channels, size, size], on any device.
        classes: The number of the class to explain, for all images or for each. The default is the predicted class.
        rule: How a capsule divides its relevance: `weights`, `contribution`, `agreement` or `coupling`.

    Returns:
        The explained classes, the heat maps and each layer's relevance, on the images' device.
    """
    require_choice("rule", rule, EVERY_RULE)
    require_explainable(model)
    device = images.device
    images = images.to(device_of(model))
    features = model.encode(images)
    links = trace(model, images, features)
    if classes is None and model.sample_head is None:  # spares a second pass of the stem
        classes = model.classify(features).logits.argmax(1)
    classes = target_classes(model, images, classes)
    unit = nn.functional.one_hot(classes, model.num_classes).to(images.dtype)
    if rule in RULES:
        blanks = trace(model, torch.zeros_like(images[:1]))
        levels = _propagate(links, [RULES[rule](*pair) for pair in zip(links, blanks, strict=True)], unit)
        heatmap = _to_pixels(levels["primary"].relevance, links[0].field, model.mask(images))
    else:
        effects = integrate_effects(model, images, features, classes, model.has_grid)
        levels = _propagate(links, [_by_effect(link, effects.capsules[link.name]) for link in links], unit)
        heatmap = as_heatmap(model, effects.pixels)
    return RelevancePath(
        classes.to(device), heatmap.to(device), {name: level.to(device) for name, level in levels.items()}
    )
