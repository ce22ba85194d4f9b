"""The learned parts that spoke most for an answer, and patches of the training images that look like them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from capsnets.explain.integrated_gradients import cells_in_view, side_of_grid
from capsnets.explain.sample_slopes import sample_slopes
from capsnets.explain.trace import device_of
from capsnets.layers.parts_head import PartsHead
from capsnets.models import Classifier
from capsnets.models.with_parts import parts_head_of
from capsnets.targets import target_of
from datamodules.load.stream import ReadSample, as_batch
from datamodules.load.subset import Subset

_NAMED = 3
_PATCH = 3 / 16  # of the image's side: a cell and its neighbours
_SIMILAR = 5
_SEARCHED_FRAMES = 256
_FEWEST_SEARCHED_SAMPLES = 16


class Part(NamedTuple):
    number: int  # among this model's parts, from 1
    effect: float  # on the log-odds of the explained answer, or on a number's own scale
    box: tuple[int, int, int]  # the patch's top, left and side, in the pixels of the heat map
    patch: Tensor  # [channels, side, side], around the part's cell that counted most
    look: Tensor  # that cell's features, less the part's mean

    def __repr__(self) -> str:
        return f"Part(number={self.number}, effect={self.effect:.3g}, box={self.box})"

    def within(self, box: tuple[slice, slice]) -> "Part":
        """Moves the patch's box into a heat map that is cut to this box."""
        top, left, side = self.box
        return self._replace(box=(top - (box[0].start or 0), left - (box[1].start or 0), side))


class Similar(NamedTuple):
    patch: Tensor
    label: Tensor  # of the training sample that it is cut from


def routed_head(model: Classifier) -> PartsHead | None:
    """Returns the model's head of parts, if it has a say and there are several parts to tell apart."""
    head = parts_head_of(model)
    return head if head and head.parts.count > 1 and head.is_fitted and head.mix[1].any() else None


def _patch_at(model: Classifier, image: Tensor, cell: int, cells_a_side: int) -> tuple[tuple[int, int, int], Tensor]:
    size, padded = model.input.size, side_of_grid(model)
    side = math.ceil(_PATCH * size)
    centres = ((index + 0.5) * padded / cells_a_side - (padded - size) // 2 for index in divmod(cell, cells_a_side))
    top, left = (min(max(round(centre - side / 2), 0), size - side) for centre in centres)
    return (top, left, side), image[:, top : top + side, left : left + side].cpu().clone()


@torch.inference_mode(False)
def deciding_parts(model: Classifier, sample: ReadSample, place: int, explained: int) -> list[Part]:
    """These are of the frame at this `place`, the strongest first. A part that counts by its absence has no patch."""
    if (head := routed_head(model)) is None:
        return []
    batch = as_batch([sample])
    of_blocks = sample_slopes(model, batch, [explained]).parts
    assert of_blocks is not None
    weights = torch.einsum("sk,ske->e", of_blocks[place], head.weights.to(of_blocks)).view(head.parts.count, -1)
    image = batch.frames([place]).pixels.to(device_of(model))
    with torch.no_grad():
        features = model.encode(image).clone()
    with torch.enable_grad():
        couplings, poses = head.parts(features.requires_grad_())
        effects = (poses[0] * weights).sum(-1).unbind()
    cells = features.detach()[0].flatten(1).T
    is_member = nn.functional.one_hot(couplings[0].argmax(1), len(effects)).bool()
    is_member &= cells_in_view(model, image, features).flatten()[:, None]
    signed = torch.stack(effects).detach()
    strengths = (signed.abs() if target_of(model).is_signed else signed) * is_member.any(0)
    parts = []
    for part in strengths.argsort(descending=True)[: min(_NAMED, int((strengths > 0).sum()))].tolist():
        (slopes,) = torch.autograd.grad(effects[part], features, retain_graph=True)
        looks = cells - head.parts.means[part]
        votes = signed[part].sign() * (slopes[0].flatten(1).T * looks).sum(1)
        cell = int(votes.masked_fill(~is_member[:, part], -torch.inf).argmax())
        box, patch = _patch_at(model, image[0], cell, features.shape[-1])
        parts.append(Part(part + 1, float(signed[part]), box, patch, looks[cell].cpu()))
    return parts


@torch.no_grad()
def similar_patches(model: Classifier, parts: Sequence[Part], train: Subset) -> list[list[Similar]]:
    """For each part, finds the cells that were routed to it and look most like it, each of another patient."""
    head, device = routed_head(model), device_of(model)
    assert head is not None
    train = train.sample(max(_FEWEST_SEARCHED_SAMPLES, math.ceil(_SEARCHED_FRAMES / train.mean_frames)))
    batch = train.take(slice(None))
    owners = np.repeat(np.arange(train.size), batch.counts)
    frames = np.random.default_rng(0).permutation(len(owners))[:_SEARCHED_FRAMES]
    numbers = torch.tensor([part.number - 1 for part in parts], device=device)
    looks = nn.functional.normalize(torch.stack([part.look for part in parts]).to(device))
    found = []
    for chunk in np.array_split(frames, math.ceil(len(frames) / 16)):
        features = model.encode(images := batch.frames(chunk).pixels.to(device))
        routed = head.parts(features).couplings.argmax(-1)
        offsets = nn.functional.normalize(features.flatten(2).mT - head.parts.means[routed], dim=-1)
        is_member = (routed[..., None] == numbers) & cells_in_view(model, images, features).flatten(1)[..., None]
        found.append((offsets @ looks.T).masked_fill(~is_member, -torch.inf).max(1))
    likeness, cells = (torch.cat(columns).cpu().T for columns in zip(*found, strict=True))

    def most_alike(of_frames: Tensor, best_cells: Tensor) -> list[Similar]:
        ranked = of_frames.argsort(descending=True)[: int(of_frames.isfinite().sum())].numpy()
        firsts = np.sort(np.unique(train.units[owners[frames[ranked]]], return_index=True)[1])
        similar = []
        for at in ranked[firsts[:_SIMILAR]]:
            patch = _patch_at(model, batch.frames(frames[[at]]).pixels[0], int(best_cells[at]), features.shape[-1])[1]
            similar.append(Similar(patch, train.labels[owners[frames[at]]]))
        return similar

    return list(map(most_alike, likeness, cells))
