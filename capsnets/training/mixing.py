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

# The network is too sure of itself, and the parts are calibrated. A few held-out patients barely move these.
USUAL_MIX = 0.4, 0.6
_LOG_DEVIATION = 0.7


class HeldOutHeads(NamedTuple):
    logits: Tensor  # [2, samples, classes]: the network's and the parts'
    labels: Tensor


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
    is_mixed = heads[0].mix[1].cpu() > 0  # The spread of a number is the network's alone.
    changes = torch.zeros(2, 1, requires_grad=True)

    def weights() -> Tensor:
        return torch.where(is_mixed, torch.tensor(USUAL_MIX)[:, None] * changes.exp(), torch.tensor([[1.0], [0.0]]))

    def objective() -> Tensor:
        loss = total_loss(target, (weights()[:, None] * logits).sum(0), labels, class_weights)
        return (loss + (changes / _LOG_DEVIATION).square().sum() / 2) / len(labels)

    if logits.isfinite().all():  # A run that has diverged is reported as that.
        minimise(objective, [changes], 20)
    with torch.no_grad():
        for head in heads:
            head.mix.copy_(weights())
