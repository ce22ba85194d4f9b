"""The weights of a model's two heads, from what each says of patients that it was not fitted on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnets.models.with_parts import WithParts
from capsnets.samples import chunks_of, joined, layout_and_covariates
from capsnets.targets import target_of
from capsnets.training.small_fits import minimise, total_loss
from datamodules.load.subset import Subset

USUAL_SHARE = 0.55  # of the parts. The network is too sure of itself, so that is about an equal say.
_DEVIATION = 0.4  # of the share's log-odds. A few dozen held-out patients would choose worse than the usual share.


class HeldOutHeads(NamedTuple):
    logits: Tensor  # [2, samples, classes]: the network's and the parts'
    labels: Tensor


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
    change, log_scale = (torch.zeros((), requires_grad=True) for _ in range(2))

    def weights() -> Tensor:
        return mix_with((torch.tensor(USUAL_SHARE).logit() + change).sigmoid(), is_mixed)

    def objective() -> Tensor:
        # The scale is fitted so that it does not bend the share, and is then left to the calibration.
        loss = total_loss(target, log_scale.exp() * (weights()[:, None] * logits).sum(0), labels, class_weights)
        return (loss + ((change / _DEVIATION).square() + log_scale.square()) / 2) / len(labels)

    if logits.isfinite().all():  # A run that has diverged is reported as that.
        minimise(objective, [change, log_scale], 20)
    with torch.no_grad():
        for head in heads:
            head.mix.copy_(weights())
