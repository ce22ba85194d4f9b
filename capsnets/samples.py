"""A model on samples: its network on each frame, and then its sample head."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.layers.parts_head import Heads
from capsnets.layers.pooling import Layout
from capsnets.models import Classifier, Output
from datamodules.discover.covariates import encode_covariates
from datamodules.load.batch import Batch

MOST_FRAMES_LEARNED = 64  # of a sample in one step
_HEAVIEST = 16  # of those; the others are chosen at random

RunFrames = Callable[[Batch], Output]  # a network on the frames of a batch


class Pooled(NamedTuple):
    output: Output  # of the samples. Its poses are those of each sample's heaviest frame
    log_weights: Tensor  # [samples, frames, classes]
    heaviest: Tensor  # each sample's frame with the most weight, by its place among all frames


def is_pooled(model: Classifier) -> bool:
    return bool(model.sample_head and model.sample_head.pooling)


def covariates_of(model: Classifier) -> list[str]:
    return list(model.sample_head.covariates.schema) if model.sample_head and model.sample_head.covariates else []


def chunks_of(model: Classifier, batch: Batch) -> Iterator[Batch]:
    return batch.chunks(model.input.channels * model.input.size**2)


def layout_and_covariates(model: Classifier, batch: Batch, device: torch.device) -> tuple[Layout, Tensor | None]:
    if not (batch.has_single_frames or is_pooled(model)):
        raise ValueError(
            "These samples have several frames, and the model takes single images. Train a model on such samples, or "
            "pass data.sample=none."
        )
    terms = model.sample_head and model.sample_head.covariates
    covariates = encode_covariates(terms.schema, batch.covariates).to(device) if terms and batch.covariates else None
    sequences, positions = (
        None if values is None else torch.tensor(values, device=device) for values in (batch.sequences, batch.positions)
    )
    return Layout.of(batch.counts, device)._replace(sequences=sequences, positions=positions), covariates


def pool_frames(model: Classifier, frames: Output, layout: Layout, covariates: Tensor | None) -> Pooled:
    logits, log_weights = model.pooled(frames, layout, covariates)
    if model.sample_head is None:
        return Pooled(frames, log_weights, layout.places[:, 0])
    heaviest = layout.places.gather(1, log_weights.amax(2).argmax(1, keepdim=True))[:, 0]
    activations = layout.weighted(frames.activations, log_weights)
    poses = None if frames.poses is None else frames.poses[heaviest]
    return Pooled(Output(logits, activations, poses, {}), log_weights, heaviest)


def pool(model: Classifier, frames: Output, batch: Batch) -> Pooled:
    """`frames` is the network's output on all the frames of the batch."""
    return pool_frames(model, frames, *layout_and_covariates(model, batch, frames.logits.device))


def joined(outputs: Iterable[Output]) -> Output:
    """Leaves out the hidden layers, which are let go chunk by chunk."""
    logits, activations, poses, heads = zip(*((*output[:3], output.heads) for output in outputs), strict=True)
    both = None if heads[0] is None else Heads(*map(torch.cat, zip(*heads, strict=True)))
    return Output(torch.cat(logits), torch.cat(activations), None if poses[0] is None else torch.cat(poses), {}, both)


def sample_logits(model: Classifier, batch: Batch, run: RunFrames | None = None) -> Tensor:
    frames = joined(run(chunk) if run else model.run(chunk.pixels) for chunk in chunks_of(model, batch))
    is_plain = model.sample_head is None and batch.has_single_frames
    return frames.logits if is_plain else pool(model, frames, batch).output.logits


def frames_to_learn(model: Classifier, batch: Batch, run: RunFrames) -> Batch:
    """Gradients for all frames of a large sample would not fit in memory, and a random few would miss its lesion."""
    if max(batch.counts) <= MOST_FRAMES_LEARNED:
        return batch
    with torch.no_grad():
        model.eval()
        weights = pool(model, joined(map(run, chunks_of(model, batch))), batch).log_weights.amax(2).cpu()
        model.train()
    kept = []
    for of_sample, count in zip(weights, batch.counts, strict=True):
        order = torch.randperm(count)
        ranked = order[of_sample[order].argsort(descending=True, stable=True)]
        chosen = torch.cat([ranked[:_HEAVIEST], order[~torch.isin(order, ranked[:_HEAVIEST])]])
        kept.append(chosen[:MOST_FRAMES_LEARNED].numpy())
    return batch.keeping(kept)
