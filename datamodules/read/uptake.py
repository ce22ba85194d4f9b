"""PET, in which a few voxels are many times as bright as all tissue, and how many times is the finding."""

import numpy as np

from datamodules.read.depth import in_strips

SUV_RANGE = 1.0, 30.0  # for a single slice
_SUV_OF_TISSUE = 0.05, 20
_SPOT = 4  # voxels


def tissue_level(ordered: np.ndarray) -> float:
    """Returns the usual value inside the body from sorted values, or zero if they are no amounts."""
    tissue = ordered[ordered > ordered.mean() / 2]
    level = float(tissue[len(tissue) // 2]) if len(tissue) else 0
    return level if ordered[len(ordered) // 1000] >= -0.05 * level else 0


def peak_of(values: np.ndarray, high: float) -> float:
    """Returns the value that the brightest spot reaches, which is at least `high`. A lone voxel is no spot."""
    flat = values.ravel("K")
    above = flat[(flat > high) & (flat < np.inf)]
    return float(np.partition(above, -_SPOT)[-_SPOT]) if len(above) >= _SPOT else high


def is_suv(level: float) -> bool:
    return _SUV_OF_TISSUE[0] < level < _SUV_OF_TISSUE[1]


def uptake_curve(values: np.ndarray, tissue: float, white: float) -> np.ndarray:
    """Returns greys that rise evenly up to the level of `tissue`, and by equal steps for equal ratios above it."""
    gain = np.float32(255 / np.log1p(white / tissue))
    return in_strips(lambda strip: np.rint(gain * np.log1p(strip.clip(0, white) / np.float32(tissue))), values)
