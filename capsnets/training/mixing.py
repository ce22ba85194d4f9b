"""The weights of a model's two heads, from what each says of patients that it was not fitted on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.layers.parts_head import PartsHead
from capsnets.models.with_parts import WithParts
from capsnets.samples import chunks_of, joined, layout_and_covariates
from capsnets.targets import target_of
from capsnets.training.small_fits import minimise, total_loss
from datamodules.load.subset import Subset

USUAL_SHARE = 0.55  # of the parts. The network is too sure of itself, so that is about an equal say.
_DEVIATION = 0.4  # of the share's log-odds. A few dozen held-out patients would choose worse than the usual share.
# Where the covariates nearly settle the answer, the network has learned the few images by heart, and would drown them.
_FORETOLD = 0.6, 0.9  # Between these, the parts take over.
_LEAD, _FURTHER_DEVIATION = 3.0, 1.0  # Validation can still give the answer back to a network that sees more.


class HeldOutHeads(NamedTuple):
    logits: Tensor  # [2, samples, classes]: the network's and the parts'
    labels: Tensor


def share_prior(head: PartsHead) -> tuple[Tensor, float]:
    """Returns the mean and the standard deviation of the log-odds of the parts' share."""
    taken_over = min(1.0, max(0.0, (float(head.foretold) - _FORETOLD[0]) / (_FORETOLD[1] - _FORETOLD[0])))
    return torch.tensor(USUAL_SHARE).logit() + _LEAD * taken_over, _DEVIATION + _FURTHER_DEVIATION * taken_over


def mix_with(share: Tensor, is_mixed: Tensor) -> Tensor:
    """Returns the weights [2, classes] of the network and the parts. The spread of a number is the network's alone."""
    return torch.stack([1 - share * is_mixed, share * is_mixed])


@torch.no_grad()
def heads_on(model: WithParts, held_out: Subset) -> HeldOutHeads:
    """The model is in evaluation mode."""
    device, logits = next(model.parameters()).device, []
    for batch in held_out.for_device(device):
        frames = joined(model.run(chunk.pixels) for chunk in chunks_of(model, batch.to(device)))
        logits.append(torch.stack(model.both_heads(frames, *layout_and_covariates(model, batch, device))[:2]))
    return HeldOutHeads(torch.cat(logits, 1).float().cpu(), held_out.labels)


@torch.inference_mode(False)
def mix_heads(models: Sequence[WithParts], folds: Sequence[HeldOutHeads], class_weights: Tensor | None) -> None:
    """Gives all models the same weights. Each must have been trained as those behind the `folds` were."""
    target, heads = target_of(models[0]), [model.parts for model in models if model.parts]
    logits, labels = torch.cat([fold.logits for fold in folds], 1), torch.cat([fold.labels for fold in folds])
    is_mixed = heads[0].mix[1].cpu() > 0
    usual, deviation = share_prior(heads[-1])
    change, log_scale = (torch.zeros((), requires_grad=True) for _ in range(2))

    def weights() -> Tensor:
        return mix_with((usual + change).sigmoid(), is_mixed)

    def objective() -> Tensor:
        # The scale is fitted so that it does not bend the share, and is then left to the calibration.
        loss = total_loss(target, log_scale.exp() * (weights()[:, None] * logits).sum(0), labels, class_weights)
        return (loss + ((change / deviation).square() + log_scale.square()) / 2) / len(labels)

    if logits.isfinite().all():  # A run that has diverged is reported as that.
        minimise(objective, [change, log_scale], 20)
    with torch.no_grad():
        for head in heads:
            head.mix.copy_(weights())
