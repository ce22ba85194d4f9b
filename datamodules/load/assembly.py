"""A manifest's samples as a batch, cut straight from the cache of pixels."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from datamodules.columns import TRAIN
from datamodules.load.batch import Batch, as_floats
from datamodules.manifest import Manifest, known_positions


def _training_masks(manifest: Manifest, ids: np.ndarray) -> Tensor:
    """A mask that could be read for a held-out sample could change its answer."""
    assert manifest.parts is not None
    masks = manifest.guiding_masks.of_frames(ids)
    masks[manifest.parts[manifest.frame_rows[ids]] != TRAIN] = np.nan
    return torch.from_numpy(masks).to(torch.get_default_dtype())


def batch_of(manifest: Manifest, leads: np.ndarray, labels: Tensor) -> Batch:
    pictures = manifest.pictures
    ids, counts, sequences, positions = leads, [1] * len(leads), None, None
    if manifest.has_frames:
        frames = [pictures.frame_ids(manifest.members[lead]) for lead in leads.tolist()]
        ids, counts = np.concatenate(frames), list(map(len, frames))
        positions = known_positions(manifest.positions_of(ids))
    if manifest.sequences:
        sequences = manifest.sequences_of(manifest.frame_rows[ids])
    return Batch(
        lambda wanted: as_floats(pictures.pixels(wanted)),
        ids,
        counts,
        manifest.covariates(leads.tolist()),
        labels,
        sequences=sequences,
        positions=positions,
        read_masks=partial(_training_masks, manifest) if manifest.offers_masks else None,
    )
