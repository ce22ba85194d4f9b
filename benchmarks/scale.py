"""`python -m benchmarks.scale`: the time and memory for reading 25 patients with four sequences of BraTS's size."""

import resource
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np

from datamodules import DataOptions
from datamodules.pipeline import build_manifest

_RANDOM = np.random.default_rng(0)


def _write_brains(folder: Path, patients: int) -> None:
    """Each is texture and noise in an ellipsoid of a brain's size, with zeros around it."""
    axes = (np.linspace(-1, 1, side) * side / span for side, span in [(240, 140), (240, 174), (155, 138)])
    is_inside = sum(np.square(np.meshgrid(*axes, indexing="ij"))) < 1
    for patient in range(patients):
        (place := folder / "ab"[patient % 2] / f"p{patient}").mkdir(parents=True)
        for sequence in "t1", "t1ce", "t2", "flair":
            texture = np.kron(_RANDOM.integers(200, 1000, (48, 48, 31), np.int16), np.ones((5, 5, 5), np.int16))
            values = is_inside * (texture + _RANDOM.integers(40, size=texture.shape, dtype=np.int16))
            nibabel.save(
                nibabel.Nifti1Image(values, np.diag([-1.0, -1, 1, 1])), place / f"p{patient}_{sequence}.nii.gz"
            )


def _measure_reading(folder: Path) -> None:
    _write_brains(folder / "brains", 25)
    start = time.process_time()
    manifest = build_manifest(
        DataOptions(name="folder", root=folder / "brains", image_size=224, cache_dir=folder / "cache")
    )
    seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    disk = sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file()) / 1e6
    frames = manifest.pictures.frame_counts.sum()
    print(f"| Read 25 patients | {seconds:.0f} s | {memory:.1f} GB | {frames:,} frames | {disk:.0f} MB of cache |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        _measure_reading(Path(name))
