"""How often the heat maps of a model that has been tested point into the users' masks."""

import math
from collections.abc import Sequence

import numpy as np

from capsnets.explain.cases import batches_for
from capsnets.explain.heatmaps import shown_heatmaps
from capsnets.explain.outlines import outline_of
from capsnets.explain.pointing import Focus, FocusTally, strengths
from capsnets.explain.remembering import remembered_features
from capsnets.training.features import cached_features
from capsnets.uncertainty.predictor import Predictor
from datamodules.load.stream import ReadSample, as_batch
from datamodules.manifest import Manifest
from datamodules.progress import progress

_MOST_SAMPLES = 100  # Their share has a standard error of at most five points.
_FEWEST_SAMPLES = 25
_MOST_FRAMES = 2000


def samples_with_masks(manifest: Manifest, leads: np.ndarray) -> np.ndarray:
    """Returns the places among `leads` of those to measure: the same random few each time, where there are many."""
    rows = [row for row in range(len(manifest)) if manifest.masks_of(row)]
    places = np.flatnonzero(np.isin(leads, manifest.lead_of_row[rows]))
    if not len(places):
        return places
    affordable = math.ceil(_MOST_FRAMES / manifest.frame_counts[leads[places]].mean())
    return np.random.default_rng(0).permutation(places)[: np.clip(affordable, _FEWEST_SAMPLES, _MOST_SAMPLES)]


def _deciding_frames(predictor: Predictor, samples: Sequence[ReadSample], classes: Sequence[int]) -> list[int]:
    if not predictor.is_pooled or (shares := predictor.draw(as_batch(samples), sample=False).shares) is None:
        return [0] * len(samples)
    of_samples = shares.split([len(sample.pixels) for sample in samples])
    return [int(part[:, explained].argmax()) for part, explained in zip(of_samples, classes, strict=True)]


def measure_peaks(manifest: Manifest, tested: Sequence[tuple[Predictor, int, int]]) -> Focus | None:
    """`tested` has a sample's predictor, its lead and its predicted class. The maps are those of `explain`.

    A sample's peak lies in the frame that decided, so that frame's map is the only one needed.
    """
    tally = FocusTally()
    with progress(None, "Comparing heat maps with masks", len(tested), unit=manifest.unit[:-1]) as bar:
        for predictor in dict.fromkeys(predictor for predictor, _, _ in tested):
            predicted = {lead: explained for by, lead, explained in tested if by is predictor}
            with cached_features(predictor.models, manifest.options), remembered_features(predictor.models):
                for samples in batches_for(predictor.models[0], manifest, predicted):
                    classes = [predicted[sample.lead] for sample in samples]
                    places = _deciding_frames(predictor, samples, classes)
                    maps = shown_heatmaps(predictor.models, samples, places, classes)
                    outlines = enumerate(map(outline_of, samples, places))
                    tally.add(
                        strengths(maps, predictor.target), {index: outline for index, outline in outlines if outline}
                    )
                    bar.update(len(samples))
    return tally.result().get("mask")
