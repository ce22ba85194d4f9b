"""The heat maps that a user sees: of a model or an ensemble, for single frames and for all frames of a sample."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capsnets.explain.assessment import BATCH, main_method
from capsnets.explain.integrated_gradients import integrate_effects, smooth_effects
from capsnets.explain.methods import attribute, within_view
from capsnets.explain.relevance import DEFAULT_RULE, RelevancePath, as_heatmap
from capsnets.explain.sample_slopes import FrameSlopes, reads_layout, sample_slopes
from capsnets.explain.trace import device_of, has_capsules
from capsnets.models import Classifier
from capsnets.targets import target_of
from datamodules.load.batch import as_floats
from datamodules.load.stream import ReadSample, as_batch

_SHARE_POWER = 0.25  # Shares follow the odds, and those of a sure model would leave all slices but one dark.


@torch.no_grad()
def _in_samples(model: Classifier, images: Tensor, classes: Tensor, slopes: FrameSlopes) -> Tensor:
    """Returns the main method's maps of what these frames do for their samples."""
    pixels = images.to(device_of(model))
    effects = integrate_effects(model, pixels, model.encode(pixels), classes, model.has_grid, slopes).pixels
    is_path = has_capsules(model) and not target_of(model).is_signed
    return within_view(model, pixels, (as_heatmap if is_path else smooth_effects)(model, effects)).to(images.device)


def _slopes_of_members(
    models: Sequence[Classifier], samples: Sequence[ReadSample], classes: Sequence[int], method: str | None, rule: str
) -> list[FrameSlopes | None]:
    """Other methods and rules explain each frame by itself."""
    return [
        sample_slopes(model, as_batch(samples), classes)
        if reads_layout(model) and method in (None, main_method(model)) and rule == DEFAULT_RULE
        else None
        for model in models
    ]


def heatmaps_of(
    models: Sequence[Classifier],
    images: Tensor,
    classes: Tensor,
    method: str | None = None,
    rule: str = DEFAULT_RULE,
    first: RelevancePath | None = None,
    slopes: Sequence[FrameSlopes | None] = (),
) -> Tensor:
    """An ensemble's map is the mean of its members' maps, each scaled alike. The `first` one's path may be at hand."""

    def of_member(member: int, model: Classifier) -> Tensor:
        if slopes and (in_sample := slopes[member]):
            return _in_samples(model, images, classes, in_sample)
        if first and not member:
            return within_view(model, images, first.heatmap)
        return attribute(model, images, classes, method or main_method(model), rule)

    maps = torch.stack([of_member(member, model) for member, model in enumerate(models)])
    scales = maps.abs().mean((2, 3), keepdim=True).clamp_min(1e-20)
    return maps[0] if len(maps) == 1 else (maps / scales * scales.mean(0)).mean(0)


def shown_heatmaps(
    models: Sequence[Classifier],
    samples: Sequence[ReadSample],
    places: Sequence[int],
    classes: Sequence[int],
    method: str | None = None,
    rule: str = DEFAULT_RULE,
    first: RelevancePath | None = None,
) -> Tensor:
    """Returns, for each sample, the map of the frame at its place."""
    images = as_floats(np.stack([sample.pixels[place] for sample, place in zip(samples, places, strict=True)]))
    images = images.to(first.heatmap.device) if first else images
    frames = (np.cumsum([0, *(len(sample.pixels) for sample in samples[:-1])]) + places).tolist()
    slopes = [of_all and of_all.at(frames) for of_all in _slopes_of_members(models, samples, classes, method, rule)]
    return heatmaps_of(models, images, torch.tensor(classes), method, rule, first, slopes)


def scaled_to_shares(maps: Tensor, shares: Tensor, is_signed: bool) -> Tensor:
    """Each frame's peak rises with its share, so a sample's peak is in the frame that decided.

    An even map says that nothing in its frame speaks for the class, and stays dark.
    """
    maps = maps if is_signed else maps.relu()
    peaks = maps.abs().amax((1, 2))
    is_even = maps.abs().masked_fill(maps == 0, torch.inf).amin((1, 2)) >= peaks
    return maps * torch.where(is_even, 0, (shares / shares.max()) ** _SHARE_POWER / peaks)[:, None, None]


def frame_heatmaps(
    models: Sequence[Classifier],
    sample: ReadSample,
    shares: np.ndarray,
    explained: int,
    method: str | None = None,
    rule: str = DEFAULT_RULE,
) -> Tensor:
    """Returns [frames, size, size] for a sample, given its frames' shares in the class that is explained."""
    of_members, maps = _slopes_of_members(models, [sample], [explained], method, rule), []
    for start in range(0, len(sample.pixels), BATCH):
        images = as_floats(sample.pixels[frames := slice(start, start + BATCH)])
        slopes = [of_all and of_all.at(frames) for of_all in of_members]
        maps.append(heatmaps_of(models, images, torch.full((len(images),), explained), method, rule, slopes=slopes))
    return scaled_to_shares(torch.cat(maps), torch.tensor(shares).float(), target_of(models[0]).is_signed)
