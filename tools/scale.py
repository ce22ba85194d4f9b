"""`python -m tools.scale [OVERRIDE ...]`: the time and memory that one very large sample needs.

`python -m tools.scale reading` measures only the reading of 25 patients with four sequences, of the size of BraTS's.

A model is trained for a few steps on small samples, since neither figure depends on what it has learned. Each
measurement is a process of its own, and includes its start.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from PIL import Image

_RUN = Path(__file__).parents[1] / "run.py"
_RANDOM = np.random.default_rng(0)


def _write_volume(path: Path, slices: int, side: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    values = _RANDOM.integers(-1000, 1000, (side, side, slices), np.int16)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([0.7, 0.7, 2, 1])), path)


def _write_tiles(folder: Path, counts: list[int]) -> None:
    folder.mkdir()
    rows = []
    for slide, count in enumerate(counts):
        for tile in range(count):
            Image.fromarray(_RANDOM.integers(256, size=(256, 256, 3), dtype=np.uint8)).save(
                folder / f"{slide}_{tile}.jpg"
            )
            rows.append({"file": f"{slide}_{tile}.jpg", "slide": f"slide{slide}", "label": "ab"[slide % 2]})
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)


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
    from datamodules import DataOptions
    from datamodules.pipeline import build_manifest

    _write_brains(folder / "brains", 25)
    start = time.process_time()
    manifest = build_manifest(
        DataOptions(name="folder", root=folder / "brains", image_size=224, cache_dir=folder / "cache")
    )
    seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    disk = sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file()) / 1e6
    frames = manifest.pictures.frame_counts.sum()
    print(f"| Read 25 patients | {seconds:.0f} s | {memory:.1f} GB | {frames:,} frames | {disk:.0f} MB of cache |")


def _measure(title: str, folder: Path, *overrides: str) -> Path:
    out, start = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
    command = [sys.executable, str(_RUN), "logger=csv", f"data.cache_dir={folder}/cache", f"out={out}", *overrides]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed.")
    print(f"| {title} | {time.perf_counter() - start:.0f} s | {usage.ru_maxrss / 1e6:.1f} GB |", flush=True)
    return out / "checkpoints" / "best.ckpt"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if sys.argv[1:] == ["reading"]:
            return _measure_reading(folder)
        train = "data=folder", "trainer.max_steps=4", *sys.argv[1:]
        _write_tiles(folder / "slides", [1000, *[2] * 23])
        table = pd.read_csv(folder / "slides/labels.csv")
        splits = np.array(["train", "train", "train", "train", "val", "val", "test", "test"])
        table["split"] = splits[table["slide"].str[5:].astype(int) % 8]
        table.to_csv(folder / "slides/labels.csv", index=False)
        ckpt = _measure(
            "Train, with a slide of 1,000 tiles", folder, *train, f"data.root={folder}/slides", "data.sample=slide"
        )
        for count in 100, 1000:
            _write_tiles(tiles := folder / f"tiles{count}", [count])
            _measure(f"Predict {count:,} tiles", folder, "task=predict", f"ckpt={ckpt}", f"input={tiles}")
        for slices in 300, 3000:
            _write_volume(volume := folder / "volume.nii", slices, 512)
            _measure(
                f"Predict {slices:,} slices of 512 pixels", folder, "task=predict", f"ckpt={ckpt}", f"input={volume}"
            )


if __name__ == "__main__":
    main()
