"""`python -m tools.spots write FOLDER`, `python -m tools.spots rank RUN`: a small lesion in one frame of many.

`write` makes 300 patients from the X-rays of data=covid, each with 5 to 30 frames that no other patient has. In
half of them, one frame gets a dark spot. `rank` says how often a run or a study gives that frame the largest share.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from capsnets.explain.lesions import KINDS, Lesions
from datamodules import DataOptions, ImageDataModule

_PATIENTS = 300
_SIDE = 64


def write(folder: Path) -> None:
    data = ImageDataModule(DataOptions(name="covid", image_size=_SIDE, channels=1))
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    scans = np.unique(np.asarray(data.read().copies), return_index=True)[1]
    counts = random.integers(5, 31, _PATIENTS)
    folder.mkdir(parents=True)
    rows = []
    for patient, own in enumerate(np.split(random.choice(scans, counts.sum(), replace=False), counts.cumsum()[:-1])):
        kinds = torch.zeros(len(own), dtype=torch.long)
        kinds[random.integers(len(own))] = KINDS.index("dark") * (patient % 2)
        frames = Lesions().plant(torch.from_numpy(data.read().pictures.images[own]) / 255, kinds, generator).images
        for number, (frame, kind) in enumerate(zip(frames, kinds, strict=True)):
            name = f"{patient}_{number}{'_spot' * bool(kind)}.png"
            Image.fromarray((255 * frame[0]).round().byte().numpy()).save(folder / name)
            rows.append({"file": name, "patient": patient, "label": ["clear", "spot"][patient % 2]})
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)


def rank(run: Path) -> None:
    frames = pd.read_csv(run / "frames.csv").assign(has_spot=lambda own: own["path"].str.endswith("_spot.png"))
    samples = frames[frames.groupby("sample")["has_spot"].transform("any")].groupby("sample")
    for column in "share", "share_spot":
        print(f"First by {column}: {frames['has_spot'][samples[column].idxmax()].mean():.1%} of {samples.ngroups}")


def main() -> None:
    steps = {"write": write, "rank": rank}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    steps[arguments.step](arguments.folder)


if __name__ == "__main__":
    main()
