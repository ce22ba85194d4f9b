"""The check that follows the search for masks: no sample is a label map among real scans. It reads no name."""

import numpy as np

from datamodules.discover.label_maps import LABEL_LOOKS, Look, see
from datamodules.manifest import Manifest

_BLOCK = 1024
_SIDE = 32
_LEAST_FLAT = 0.45  # This share of a small label map's pixels equal their neighbours, at the least.
_LEAST_LEVEL = 0.12
_READ = 12  # So many files of each class are read again, at the most.
_MOST_DULL = 0.1
_LEAST_SHARE = 0.02  # Fewer maps than this share of a class cannot move a score far.


def _coarseness(images: np.ndarray) -> np.ndarray:
    """Returns for each cached picture the share of its foreground that is level. It is 0 for most scans."""
    step = max(1, images.shape[-1] // _SIDE)
    shares = []
    for start in range(0, len(images), _BLOCK):
        block = np.asarray(images[start : start + _BLOCK, :, ::step, ::step]).max(1)
        is_level = block[..., 1:] == block[..., :-1]
        is_inside = block[..., 1:] != block[:, :1, :1]
        inside = (1 + (is_level & is_inside).sum((1, 2))) / (2 + is_inside.sum((1, 2)))
        shares.append(np.where(is_level.mean((1, 2)) >= _LEAST_FLAT, inside, 0))
    return np.concatenate(shares)


def require_no_label_maps(manifest: Manifest) -> None:
    """The cached pictures show where to look, and the files themselves decide."""
    if not (paths := manifest.paths):
        return
    coarseness, options = _coarseness(manifest.pictures.images), manifest.options
    # A volume is slow to read, and its labels are thick enough to stay level in a small picture.
    coarseness[(manifest.pictures.frame_counts > 1) & (coarseness < _LEAST_LEVEL)] = 0
    by_coarseness = np.lexsort([manifest.pictures.digests, -coarseness])
    maps: list[int] = []
    is_common = False
    for stratum in manifest.labels.strata_in_use(manifest.classes):
        rows = by_coarseness[manifest.strata[by_coarseness] == stratum]
        # The ranks double, so that a few files tell how far down the maps reach.
        ranks = np.unique(np.geomspace(1, max(1, len(rows)), _READ).astype(int))[: len(rows)]
        misses = 0
        for rank, row in zip(ranks, rows[ranks - 1], strict=True):
            if not coarseness[row] or misses == 3:
                break
            look = Look.SCAN if paths[row] in manifest.series else see(paths[row]).look
            # The last slices of a head look like faint or blurred labels, but they are few.
            if look is Look.LABELS or (look in LABEL_LOOKS and rank >= max(3, _MOST_DULL * len(rows))):
                maps.append(row)
                is_common |= rank >= _LEAST_SHARE * len(rows)
            misses += look in (Look.SCAN, Look.MOSTLY_FLAT)
    finest = by_coarseness[-3:].tolist() if maps else []
    if sum(see(paths[row]).look is Look.SCAN for row in finest) < 2:
        return
    problem = "Some samples are label maps, among real scans. A model would read its answer from them."
    if not is_common or options.csv is not None or options.class_level is not None:
        manifest.remarks.warn(problem, [paths[row] for row in maps], most=3)
        return
    raise ValueError(
        f"{problem} One is {paths[maps[0]]}. Name each after its scan, as NAME_mask beside NAME, or move them out of "
        "data.root. If they are meant as samples, say where the classes are, with data.class_level or data.csv."
    )
