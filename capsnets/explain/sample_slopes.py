"""How a sample's answer depends on what the model says of each frame, given the frame's sequence and position."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.explain.trace import device_of
from capsnets.layers.parts_head import Heads
from capsnets.models import Classifier, Output
from capsnets.models.with_parts import WithParts, parts_head_of
from capsnets.samples import chunks_of, joined, layout_and_covariates
from capsnets.targets import target_of
from datamodules.load.batch import Batch


class FrameSlopes(NamedTuple):
    """The slopes of a sample's log-odds for each frame's outputs. A model may lack the last two."""

    network: Tensor  # [frames, classes]
    poses: Tensor | None  # [frames, classes, pose entries]
    parts: Tensor | None  # [frames, blocks, classes]

    def at(self, frames: Sequence[int] | slice) -> "FrameSlopes":
        return FrameSlopes._make(None if slopes is None else slopes[frames] for slopes in self)

    def log_odds(self, output: Output) -> Tensor:
        """Returns what each frame adds to its sample's log-odds, but for a constant."""
        pairs = zip(self, _said(output), strict=True)
        terms = [(slopes * said).flatten(1).sum(1) for slopes, said in pairs if slopes is not None and said is not None]
        return torch.stack(terms).sum(0)


def _said(output: Output) -> tuple[Tensor, Tensor | None, Tensor | None]:
    network, parts = output.heads or (output.logits, None)
    return network, output.poses, parts


def reads_layout(model: Classifier) -> bool:
    """Tells whether a frame means something else to this model in another sequence, or elsewhere in its stack."""
    head, parts = model.sample_head, parts_head_of(model)
    return bool(head and (head.sequences > 1 or (parts and parts.waves)))


@torch.inference_mode(False)
def sample_slopes(model: Classifier, batch: Batch, classes: Sequence[int]) -> FrameSlopes:
    """The frames' weights are held, or evidence in a weak frame would count against the class by drawing weight."""
    model = copy.deepcopy(model) if next(model.parameters()).is_inference() else model
    device = device_of(model)
    with torch.no_grad():
        frames = joined(model.run(chunk.pixels.to(device)) for chunk in chunks_of(model, batch))
    network, poses, parts = said = [None if each is None else each.clone().requires_grad_() for each in _said(frames)]
    assert network is not None
    frames = frames._replace(logits=network, poses=poses, heads=None if parts is None else Heads(network, parts))
    layout, covariates = layout_and_covariates(model, batch, device)
    with torch.enable_grad(), ExitStack() as hooks:
        if model.sample_head and (pooling := model.sample_head.pooling):
            hooks.enter_context(pooling.register_forward_hook(lambda _, __, weights: weights.detach()))
        if isinstance(model, WithParts) and model.parts and frames.heads:
            logits = model.parts.mixed(*model.both_heads(frames, layout, covariates)[:2])
        else:
            logits = model.pooled(frames, layout, covariates)[0]
        log_odds = target_of(model).explained_odds(logits)[range(len(logits)), list(classes)]
        log_odds.sum().backward(inputs=[each for each in said if each is not None])
    return FrameSlopes._make(None if each is None else each.grad for each in said)
