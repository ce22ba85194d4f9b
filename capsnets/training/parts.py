"""Fitting the parts and their head, with no gradient step. Only training samples have a part in it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnets.layers.parts import cell_places
from capsnets.layers.parts_head import PartsHead
from capsnets.models.with_parts import WithParts
from capsnets.samples import chunks_of, layout_and_covariates
from capsnets.targets import Target, target_of
from capsnets.training.mixing import mix_with, share_prior
from capsnets.training.regression import Regression, fit_regression, gram, unexplained
from capsnets.training.small_fits import minimise, total_loss
from datamodules.load.batch import Batch
from datamodules.load.subset import Subset

Encode = Callable[[Batch, int], Tensor]  # from frames and the number of a view, or 0 for themselves, to features
_CELLS = 12_000  # that the parts are learned from
_FRAMES_OF_CELLS = 400
_MOST_ROWS = 8000  # The regression's time grows with their cube.
_MOST_ENTRIES = 2**29  # of all rows together
_COVARIATE_VARIANCE = 0.3  # of a standardised covariate's effect, where that of the whole image is one
_VIEWS_MAY_COST = 0.04  # of the left-out error. They pay at other hospitals, which left-out patients cannot show.
_VIEWS_MAY_BE_HARDER = 2.5  # times. Beyond that, a view has changed the answer.
# The prior variance of what differs between a sample's sequences, against that of the anatomy that they share.
_CONTRASTS = 1.0, 6.0, 36.0
_LEAST_GAIN = 0.3  # nats a sample. Weak covariates settle nothing, however little the parts add to them.
_LOG_SCALE_DEVIATIONS = 2.0, 0.25  # of all logits together, and of each beside the others


class _Rows(NamedTuple):
    poses: Tensor  # [samples, blocks, pose entries]
    presence: Tensor  # [samples, blocks]: whether the sample has that block's sequence
    design: Tensor  # [samples, columns of covariates]


class _Logits(NamedTuple):
    scales: Tensor
    terms: Tensor  # the weights of the covariates
    biases: Tensor
    loss: float  # for each sample


def _learn_parts(model: WithParts, head: PartsHead, train: Subset, encode: Encode, seed: int) -> None:
    random, cells, places = np.random.default_rng(seed), [], []
    batch = train.take(random.permutation(train.size)[:_FRAMES_OF_CELLS])
    chosen = random.permutation(len(batch.ids))[:_FRAMES_OF_CELLS]
    for frames in np.array_split(chosen, -(-len(chosen) // 16)):
        features = encode(batch.frames(frames), 0)
        every = features.permute(0, 2, 3, 1).flatten(0, 2)
        drawn = torch.from_numpy(random.permutation(len(every))[: _CELLS * len(frames) // len(chosen)]).to(every.device)
        cells.append(every[drawn].float())
        places.append(cell_places(features.shape[2:], cells[-1]).repeat(len(frames), 1)[drawn])
    order = torch.from_numpy(random.permutation(sum(map(len, cells)))).to(cells[0].device)
    head.parts.fit(torch.cat(cells)[order], torch.cat(places)[order])


def _rows(model: WithParts, head: PartsHead, train: Subset, encode: Encode, views: int) -> _Rows:
    """The samples come first, and then each view of them."""
    device, count = head.biases.device, train.size * (1 + views)
    rows = _Rows(
        torch.empty(count, len(head.weights), head.parts.width, dtype=torch.half),
        torch.zeros(count, len(head.weights)),
        torch.zeros(count, head.covariates.shape[1], dtype=torch.double),
    )
    done = 0
    for view in range(1 + views):
        for batch in train.for_device(device):
            poses = torch.cat([head.parts(encode(chunk, view)).poses.flatten(1) for chunk in chunks_of(model, batch)])
            layout, covariates = layout_and_covariates(model, batch, device)
            weights, these = head.frame_weights(layout), slice(done, done := done + batch.size)
            rows.poses[these] = (weights.mT @ poses[layout.places]).cpu()
            rows.presence[these, : head.sequences] = weights.sum(1)[:, : head.sequences].cpu()
            if model.sample_head and (design := model.sample_head.design(weights[:, 0], covariates)) is not None:
                rows.design[these] = design.cpu()
    return rows


def _centre(rows: _Rows) -> Tensor:
    """Takes each sequence's mean from it, and returns those. A missing sequence then counts as a usual one."""
    shares = rows.presence / rows.presence.sum(0).clamp_min(1)
    pairs = list(zip(rows.poses.split(256), rows.presence.split(256), shares.split(256), strict=True))
    means = torch.stack([(share[..., None] * poses).sum(0) for poses, _, share in pairs]).sum(0)
    for poses, presence, _ in pairs:
        poses -= presence[..., None] * means
    return means


def _best_fit(rows: _Rows, sequences: int, codes: Tensor, units: np.ndarray) -> tuple[Regression, float, float]:
    """Also returns how much the sequences' differences were weighted, and the kernel's size before it was scaled.

    The views are left out if left-out patients show that they harm, as where size is the answer.
    """
    count, copies = len(codes), len(rows.poses) // len(codes)
    whole = common = gram(rows.poses.flatten(1))
    if sequences > 1:
        common = sequences * gram(rows.poses.unflatten(1, (-1, sequences)).mean(2).flatten(1))
    fits = []
    for contrast in _CONTRASTS if sequences > 1 else (1.0,):
        kernel = common.lerp(whole, contrast)
        size = float(kernel.diagonal().mean()) + 1e-9
        kernel = kernel.div_(size).add_(1).addmm_(rows.design, rows.design.T, alpha=_COVARIATE_VARIANCE)
        fit = fit_regression(kernel[:count, :count], codes, units, count)
        if copies > 1:
            with_views = fit_regression(kernel, codes.repeat(copies, 1), np.tile(units, copies), count)
            of_views = unexplained(with_views.left_out[count:], codes.repeat(copies - 1, 1))
            is_harmless = with_views.unexplained < (1 + _VIEWS_MAY_COST) * fit.unexplained
            fit = with_views if is_harmless and of_views < _VIEWS_MAY_BE_HARDER * fit.unexplained else fit
        fits.append((fit, contrast, size))
    return min(fits, key=lambda candidate: candidate[0].unexplained)


def _as_logits(
    target: Target, left_out: Tensor, design: Tensor, labels: Tensor, class_weights: Tensor | None
) -> _Logits:
    """Returns what makes the left-out predictions likeliest."""
    count = left_out.shape[1]
    first = -(left_out.std(0, correction=0).amax() + 0.05).log()
    of_all, of_each, terms, biases = parameters = [
        torch.zeros(shape, dtype=left_out.dtype, requires_grad=True)
        for shape in ((), (count,), (count, design.shape[1]), (count,))
    ]

    def scales() -> Tensor:
        return (first + of_all + of_each).exp()

    def objective() -> Tensor:
        loss = total_loss(target, scales() * left_out + design @ terms.T + biases, labels, class_weights)
        standard = of_all / _LOG_SCALE_DEVIATIONS[0], of_each / _LOG_SCALE_DEVIATIONS[1], terms, biases / 10
        return (loss + sum(part.square().sum() for part in standard) / 2) / len(labels)

    minimise(objective, parameters, 60)
    return _Logits(scales().detach(), terms.detach(), biases.detach(), float(objective()))


def _foretold(target: Target, loss: float, design: Tensor, labels: Tensor, class_weights: Tensor | None) -> float:
    """Returns the share of the way from guessing to this `loss` that the covariates go without the images."""
    if not design.shape[1]:
        return 0.0
    blind = design.new_zeros(len(design), len(target.names))
    guessing, alone = (_as_logits(target, blind, part, labels, class_weights).loss for part in (design[:, :0], design))
    return (guessing - alone) / max(guessing - loss, _LEAST_GAIN)


@torch.inference_mode(False)
@torch.no_grad()
def fit_parts(
    model: WithParts, train: Subset, encode: Encode, views: int, class_weights: Tensor | None, seed: int
) -> None:
    """The model is in evaluation mode."""
    head, target = model.parts, target_of(model)
    assert head is not None
    _learn_parts(model, head, train, encode, seed)
    train = train.sample(min(_MOST_ROWS, _MOST_ENTRIES // head.weights[:, 0].numel()) // (1 + views))
    rows, count = _rows(model, head, train, encode, views), train.size
    means = _centre(rows)
    codes = target.regressands(train.labels).double()
    codes = torch.nn.functional.pad(codes, (0, model.num_classes - codes.shape[1]))
    has_code = ~codes.isnan().all(0)
    codes = (codes - codes.nanmean(0)).nan_to_num()
    fit, contrast, size = _best_fit(rows, head.sequences, codes, train.units)
    recoding = target.recoding(fit.left_out[:count], train.labels)
    fit = fit._replace(dual=fit.dual @ recoding, left_out=fit.left_out @ recoding)
    design = rows.design[:count]
    scales, terms, biases, loss = _as_logits(target, fit.left_out[:count], design, train.labels, class_weights)
    head.foretold.fill_(_foretold(target, loss, design, train.labels, class_weights))
    dual = scales * fit.dual
    chunks = zip(dual.float().split(256), rows.poses[: len(dual)].flatten(1).split(256), strict=True)
    weights = torch.stack([part.T @ poses.float() for part, poses in chunks]).sum(0) / size
    weights = weights.view(len(weights), -1, head.sequences, head.parts.width)
    weights = weights.mean(2, keepdim=True).lerp(weights, contrast).flatten(1, 2).transpose(0, 1).half()
    head.weights.copy_(weights)
    head.block_biases.copy_(-(weights * means[:, None]).sum(-1))
    head.covariates.copy_(terms + _COVARIATE_VARIANCE * dual.T @ rows.design[: len(dual)])
    head.biases.copy_(biases + dual.sum(0))
    head.mix.copy_(mix_with(share_prior(head)[0].sigmoid(), has_code))
    head.views.fill_(len(dual) // count - 1)
    head.is_fitted.fill_(True)
