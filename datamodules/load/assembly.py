"""A manifest's samples as a batch, cut straight from the cache of pixels."""

import numpy as np
from torch import Tensor

from datamodules.load.batch import Batch, as_floats
from datamodules.manifest import Manifest


def batch_of(manifest: Manifest, leads: np.ndarray, labels: Tensor) -> Batch:
    pictures = manifest.pictures
    ids, counts = leads, [1] * len(leads)
    if manifest.has_frames:
        frames = [pictures.frame_ids(manifest.members[lead]) for lead in leads.tolist()]
        ids, counts = np.concatenate(frames), list(map(len, frames))
    sequences, positions = manifest.frame_sequences, manifest.frame_positions
    return Batch(
        lambda wanted: as_floats(pictures.pixels(wanted)),
        ids,
        counts,
        manifest.covariates(leads.tolist()),
        labels,
        sequences=None if sequences is None else sequences[ids],
        positions=None if positions is None else positions[ids],
    )
