"""What the networks give for a batch of samples, before any calibration."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.devices import without_tf32
from capsnets.layers.pooling import Layout
from capsnets.layers.stochastic import is_stochastic
from capsnets.models import Classifier, Output
from capsnets.models.base import stem_owners
from capsnets.models.with_parts import parts_head_of
from capsnets.samples import chunks_of, is_pooled, joined, layout_and_covariates, pool_frames
from capsnets.targets import target_of
from capsnets.uncertainty.density import encode_for_all, features_of
from datamodules.load.batch import Batch


class Draws(NamedTuple):
    logits: Tensor  # [draws, batch, classes]
    evidence: Tensor  # [batch]: the best class's logit at the posterior mean
    features: list[Tensor]  # [batch, features] for each model, at the posterior mean
    shares: Tensor | None = None  # [frames of all samples in turn, classes], where frames are pooled


class FrameDraws(NamedTuple):
    """Of one model, for each frame."""

    mean: Output  # at the posterior mean
    features: Tensor
    logits: Tensor  # [draws, frames, classes]


def of_samples(model: Classifier, frames: FrameDraws, layout: Layout, covariates: Tensor | None) -> FrameDraws:
    """The same for each sample."""
    if model.sample_head is None:
        return frames
    pooled = pool_frames(model, frames.mean, layout, covariates)
    features = torch.cat([layout.mean(frames.features), pooled.output.logits], 1)
    deviations = layout.weighted(frames.logits - frames.mean.logits, pooled.log_weights)
    return FrameDraws(pooled.output, features, pooled.output.logits + deviations)


def as_draws(members: Sequence[FrameDraws]) -> Draws:
    evidence = torch.stack([member.mean.logits.amax(1) for member in members]).mean(0)
    logits = torch.cat([member.logits for member in members])
    return Draws(logits.float().cpu(), evidence.float().cpu(), [member.features.cpu() for member in members])


def _logits_in_place(model: Classifier, frames: Output, layout: Layout) -> Tensor:
    """Returns [samples, frames, classes]. The parts read each frame as of its own sequence and position.

    The mean of their logits over a sample's frames is their logit for that sample.
    """
    if not ((head := parts_head_of(model)) and frames.heads):
        return frames.logits[layout.places]
    weights = head.frame_weights(layout) * layout.mask.sum(1)[:, None, None]
    of_parts = (weights[..., None] * frames.heads.parts[layout.places]).sum(2) + head.biases
    return head.mixed(frames.heads.network[layout.places], of_parts)


def _shares(model: Classifier, frames: Output, layout: Layout) -> Tensor:
    """A frame's weight times its own odds for the class, as a share of the sample's."""
    log_odds = target_of(model).log_odds(_logits_in_place(model, frames, layout).float())
    scores = pool_frames(model, frames, layout, None).log_weights + log_odds
    return scores.masked_fill(~layout.mask[..., None], -torch.inf).softmax(1)[layout.mask].cpu()


@torch.no_grad()
@without_tf32()
def draw(models: Sequence[Classifier], batch: Batch, count: int | None, seed: int, layers: str) -> Draws:
    """With no `count`, only the posterior mean. Hidden layers are held for a few frames at a time."""
    # Members get equal weight: beside a stochastic one, a deterministic one is repeated.
    repeats = count if count and any(map(is_stochastic, models)) else 1
    parts: list[list[FrameDraws]] = [[] for _ in models]
    for chunk in chunks_of(models[0], batch):
        encoded = encode_for_all(models, stem_owners(models), chunk.pixels, layers)
        for member, (model, (stem, statistics)) in enumerate(zip(models, encoded, strict=True)):
            mean = model.classify(stem)
            is_drawn = count and is_stochastic(model)
            logits = model.sample(stem, repeats, seed + member) if is_drawn else mean.logits.expand(repeats, -1, -1)
            parts[member].append(FrameDraws(mean._replace(layers={}), features_of(mean, statistics), logits))
    members, shares = [], []
    for model, part in zip(models, parts, strict=True):
        means, features, drawn = zip(*part, strict=True)
        frames = FrameDraws(joined(means), torch.cat(features), torch.cat(drawn, 1))
        layout, covariates = layout_and_covariates(model, batch, frames.logits.device)
        members.append(of_samples(model, frames, layout, covariates))
        shares += [_shares(model, frames.mean, layout)] if is_pooled(model) else []
    return as_draws(members)._replace(shares=torch.stack(shares).mean(0) if shares else None)


def joined_draws(batches: Sequence[Draws]) -> Draws:
    logits, evidence, features, shares = zip(*batches, strict=True)
    members = [torch.cat(member) for member in zip(*features, strict=True)]
    return Draws(torch.cat(logits, 1), torch.cat(evidence), members, None if shares[0] is None else torch.cat(shares))
