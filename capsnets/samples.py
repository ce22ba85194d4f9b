"""A model on samples: its network on each frame, and then its sample head."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnets.layers.pooling import Layout
from capsnets.models import Classifier, Output
from capsnets.targets import target_of
from datamodules.load.batch import Inputs, SampleBatch
from datamodules.load.batches import Split
from datamodules.load.covariates import encode_covariates

MOST_FRAMES_LEARNED = 64  # of a sample in one step
_HEAVIEST = 16  # of those; the others are chosen at random

RunFrames = Callable[[SampleBatch, np.ndarray], Output]  # a network on the frames with these ids


class Pooled(NamedTuple):
    output: Output  # of the samples. Its poses are those of each sample's heaviest frame
    log_weights: Tensor  # [samples, frames, classes]
    heaviest: Tensor  # each sample's frame with the most weight, by its place among all frames


def is_pooled(model: Classifier) -> bool:
    return bool(model.sample_head and model.sample_head.pooling)


def covariates_of(model: Classifier) -> list[str]:
    return list(model.sample_head.covariates.schema) if model.sample_head and model.sample_head.covariates else []


def chunks_of(model: Classifier, inputs: Inputs) -> Iterator[Tensor]:
    """All frames, as many at a time as fit in memory."""
    if isinstance(inputs, Tensor):
        return iter([inputs])
    return map(inputs.frames, inputs.chunks(model.input.channels * model.input.size**2))


def layout_and_covariates(model: Classifier, inputs: Inputs, device: torch.device) -> tuple[Layout, Tensor | None]:
    if isinstance(inputs, Tensor):
        return Layout.of([1] * len(inputs), device), None
    if max(inputs.counts) > 1 and not is_pooled(model):
        raise ValueError(
            "These samples have several frames, and the model takes single images. Train a model on such samples, or "
            "pass data.sample=none."
        )
    terms = model.sample_head and model.sample_head.covariates
    covariates = encode_covariates(terms.schema, inputs.cells).to(device) if terms and inputs.cells else None
    return Layout.of(inputs.counts, device), covariates


def pool_frames(model: Classifier, frames: Output, layout: Layout, covariates: Tensor | None) -> Pooled:
    if (head := model.sample_head) is None:
        return Pooled(frames, torch.zeros_like(frames.logits)[:, None], layout.places[:, 0])
    log_weights = head.log_weights(frames.logits, frames.poses, layout)
    heaviest = layout.places.gather(1, log_weights.amax(2).argmax(1, keepdim=True))[:, 0]
    logits = head(frames.logits, log_weights, layout, covariates)
    activations = (log_weights.exp() * frames.activations[layout.places]).sum(1)
    poses = None if frames.poses is None else frames.poses[heaviest]
    return Pooled(Output(logits, activations, poses, {}), log_weights, heaviest)


def pool(model: Classifier, frames: Output, inputs: Inputs) -> Pooled:
    """From the network's output on all the frames of `inputs`."""
    return pool_frames(model, frames, *layout_and_covariates(model, inputs, frames.logits.device))


def joined(outputs: Iterable[Output]) -> Output:
    """Without the hidden layers, which are let go chunk by chunk."""
    logits, activations, poses = zip(*(output[:3] for output in outputs), strict=True)
    return Output(torch.cat(logits), torch.cat(activations), None if poses[0] is None else torch.cat(poses), {})


def sample_logits(model: Classifier, inputs: Inputs) -> Tensor:
    if isinstance(inputs, Tensor):
        return model(inputs)
    return pool(model, joined(map(model.run, chunks_of(model, inputs))), inputs).output.logits


def frames_to_learn(model: Classifier, batch: SampleBatch, run: RunFrames) -> SampleBatch:
    """Gradients for all frames of a large sample would not fit in memory, and a random few would miss its lesion."""
    if max(batch.counts) <= MOST_FRAMES_LEARNED:
        return batch
    with torch.no_grad():
        model.eval()
        chunks = batch.chunks(model.input.channels * model.input.size**2)
        weights = pool(model, joined(run(batch, ids) for ids in chunks), batch).log_weights.amax(2).cpu()
        model.train()
    kept = []
    for own, count in zip(weights, batch.counts, strict=True):
        order = torch.randperm(count)
        ranked = order[own[order].argsort(descending=True, stable=True)]
        chosen = torch.cat([ranked[:_HEAVIEST], order[~torch.isin(order, ranked[:_HEAVIEST])]])
        kept.append(chosen[:MOST_FRAMES_LEARNED].numpy())
    return batch.keeping(kept)


def fit_sample_head(model: Classifier, train: Split, class_weights: Tensor | None) -> None:
    """Before the first step: a network soon fits its few images, and would leave the covariates no gradient."""
    head, target = model.sample_head, target_of(model)
    if head is None or head.is_fitted:
        return
    labels = train.labels.to(head.is_fitted.device)
    if head.base_rates is not None:
        head.base_rates.copy_((((labels == 1).sum(0) + 0.5) / ((labels == 0).sum(0) + 0.5)).log())
    if (terms := head.covariates) is not None:
        if train.samples is None or set(terms.schema) - set(train.covariates):
            raise ValueError(f"The model takes the covariates {', '.join(terms.schema)}. Name them in data.covariates.")
        values = encode_covariates(terms.schema, train.samples.cells(train.covariates, train.rows)).to(terms.centre)
        terms.standardise_as(values)
        optimizer = torch.optim.LBFGS(terms.parameters(), max_iter=200, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            head.zero_grad()
            logits = head.offsets(values.new_zeros(len(values), model.num_classes), values)
            logits, weights = target.weighted(
                None if class_weights is None else class_weights.to(values), logits, labels
            )
            losses = target.losses({"nll": 1}, logits, logits, labels, 0)
            penalty = terms.linear.weight.square().sum() / 2 + terms.linear.bias.square().sum() / 200
            loss = ((losses if weights is None else losses * weights).sum() + penalty) / len(values)
            loss.backward()
            return loss.detach()

        optimizer.step(objective)
        head.zero_grad()
    head.is_fitted.fill_(True)
