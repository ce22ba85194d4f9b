"""What routing did in one forward pass, in one form for matrix and vector capsules.

Index letters: b batch, w window, n child in a window, k parent type, d pose entry.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from capsnets.explain.receptive_field import Field, receptive_field
from capsnets.explain.vote_support import Support, gaussian_support, vector_support
from capsnets.kernels.windows import cast_votes
from capsnets.layers import ConvCapsules
from capsnets.layers.vector import to_vector_capsules
from capsnets.models import Classifier
from capsnets.models.matrix import StemCapsNet
from capsnets.models.vector import PRIMARY_DIMENSIONS, VectorCapsNet
from capsnets.routing import VMGRouting


class Link(NamedTuple):
    """The routing from one layer of children to their parents."""

    name: str  # of the children's layer
    shape: tuple[int, ...]  # the children's height, width and types
    field: Field  # the children's
    children: Tensor  # [w, n]: each one's number in its layer
    votes: Tensor  # [b, w, n, k, d]
    weights: Tensor  # [b, w, n, k]: coupling times activation; a vector capsule's activation is in its vote
    poses: Tensor  # [b, w, k, d]: the parents'
    gaussian: bool  # whether a parent is its votes' mean, and not their squashed sum
    support: Support | None = None  # if the parents are the class capsules


def has_capsules(model: Classifier) -> bool:
    return isinstance(model, StemCapsNet | VectorCapsNet)


def device_of(model: Classifier) -> torch.device:
    return next(model.parameters()).device


def require_explainable(model: Classifier) -> None:
    if model.training:
        raise ValueError("A model is explained in evaluation mode. Call model.eval() first.")
    if not has_capsules(model):
        raise ValueError("This model has no capsules, and so no relevance path. Use integrated_gradients.")


def _trace_matrices(model: StemCapsNet, features: Tensor) -> list[Link]:
    links, name, field = [], "primary", receptive_field(model.stem, model.input)
    capsules = model.primary(features)
    layers: list[Any] = [*model.hidden, model.head]
    for depth, layer in enumerate(layers, 1):
        parents, logits, windows = layer.route(capsules, with_responsibilities=True)
        children, by_image = windows.children(features.device), (len(features), -1)
        weight, shift = layer.transforms(windows)
        votes = cast_votes(capsules.poses.flatten(1, 3), weight, shift, windows)
        weights = parents.responsibilities.unflatten(0, by_image) * capsules.activations.flatten(1)[:, children, None]
        routed = votes.unflatten(0, by_image), weights, parents.mean.unflatten(0, by_image)
        links.append(Link(name, tuple(capsules.logits.shape[1:]), field, children, *routed, gaussian=True))
        if isinstance(layer, ConvCapsules):
            capsules = layer.arrange(parents, logits, windows)
            name, field = f"capsules{depth}", field.then(layer.kernel_size, layer.stride)
    support = gaussian_support(model.head.routing, parents, votes, weights[:, 0])
    routing = model.head.routing
    if model.readout is not None and isinstance(routing, VMGRouting):  # a vote also draws its class's pose to itself
        slopes = model.readout.slopes / model.log_sharpness.exp()
        support = support._replace(linear=slopes / (routing.priors.beta0 + parents.mass)[..., None])
    return [*links[:-1], links[-1]._replace(support=support)]


@torch.no_grad()
def trace(model: Classifier, images: Tensor, features: Tensor | None = None) -> list[Link]:
    """From the primary capsules up. `features` are `model.encode(images)`, if the caller has them."""
    require_explainable(model)
    features = model.encode(images) if features is None else features
    if isinstance(model, StemCapsNet):
        return _trace_matrices(model, features)
    model = cast(VectorCapsNet, model)
    primary = to_vector_capsules(features, PRIMARY_DIMENSIONS)
    votes = model.head.votes(primary)
    fit, children = model.head.routing(votes), torch.arange(votes.shape[1], device=votes.device)[None]
    routed = votes[:, None], fit.couplings[:, None], fit.poses[:, None]
    shape, field = tuple(primary.shape[1:4]), receptive_field(model.stem, model.input)
    return [Link("primary", shape, field, children, *routed, gaussian=False, support=vector_support(fit.poses))]
