"""What routing does in each layer, measured on a few validation images. A training step pays nothing for it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from capsnets.layers.matrix import Capsules, RoutedCapsules
from capsnets.layers.vector import VectorClassCapsules

_FRAMES = 64
_DEAD_BELOW = 0.1  # of an even share of the couplings


def _matrix_couplings(layer: RoutedCapsules, children: Capsules) -> list[Tensor | None]:
    iterations = layer.routing.iterations
    try:
        couplings = []
        for count in dict.fromkeys([max(1, iterations - 1), iterations]):
            layer.routing.iterations = count
            couplings.append(layer.route(children, with_responsibilities=True)[0].responsibilities)
        return couplings
    finally:
        layer.routing.iterations = iterations


def _vector_couplings(layer: VectorClassCapsules, children: Tensor) -> list[Tensor | None]:
    votes = layer.votes(children)
    if not (iterations := getattr(layer.routing, "keywords", {}).get("iterations")):
        return [None]
    counts = dict.fromkeys([max(1, iterations - 1), iterations])
    return [layer.routing(votes, iterations=count).couplings for count in counts]  # type: ignore[call-arg]


def describe_couplings(before: Tensor, last: Tensor) -> dict[str, float]:
    """Takes the couplings [rows, children, parents] of the last two iterations. All three results lie from 0 to 1.

    A child that several windows share counts in each by the part of its couplings that goes there.
    """
    parents = last.shape[-1]
    weights = last.sum(-1).float() / last.sum()
    before, last = (nn.functional.normalize(couplings.float(), p=1, dim=-1) for couplings in (before, last))
    shares = (weights[..., None] * last).sum((0, 1))
    return {
        "entropy": float((weights * torch.special.entr(last).sum(-1)).sum()) / math.log(max(2, parents)),
        "dead_parents": float((shares < _DEAD_BELOW / parents).float().mean()),
        "last_change": float((weights * (last - before).abs().sum(-1)).sum()) / 2,
    }


def _routed_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = model.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, RoutedCapsules | VectorClassCapsules)}


def _spread(frames: Tensor, count: int) -> Tensor:
    return frames[:: math.ceil(len(frames) / count)]


class RoutingDiagnostics:
    """Keeps a few frames' capsules from each batch, since a set may be sorted by class, and routes them at the end."""

    def __init__(self) -> None:
        self._children: dict[str, list[list[Tensor]]] = defaultdict(list)

    def _keep(self, name: str, count: int, _layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        parts = inputs[0] if isinstance(inputs[0], Capsules) else inputs[:1]
        self._children[name].append([_spread(part, count).clone() for part in parts])

    @contextmanager
    def watching(self, model: nn.Module, batches: float) -> Iterator[None]:
        count = max(1, math.ceil(_FRAMES / max(1, batches)))
        with ExitStack() as hooks:
            for name, layer in _routed_layers(model).items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._keep, name, count)))
            yield

    @torch.no_grad()
    def pop(self, model: nn.Module) -> dict[str, float]:
        """A routing that does not return its couplings gets no figures."""
        figures: dict[str, float] = {}
        for name, batches in self._children.items():
            layer: Any = model.get_submodule(name)
            parts = [_spread(torch.cat(part), 2 * _FRAMES) for part in zip(*batches, strict=True)]
            if isinstance(layer, RoutedCapsules):
                couplings = _matrix_couplings(layer, Capsules(*parts))
            else:
                couplings = _vector_couplings(layer, parts[0].to(layer.weight.dtype))
            if (before := couplings[0]) is not None and (last := couplings[-1]) is not None:
                figures |= {f"{name}/{key}": value for key, value in describe_couplings(before, last).items()}
        self._children.clear()
        return figures
