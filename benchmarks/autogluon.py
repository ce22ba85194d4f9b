"""`python -m benchmarks.autogluon FOLDER OVERRIDE...`: AutoGluon on the split of that finished command.

It needs older libraries than capsnets does, so $AUTOGLUON_PYTHON names the Python of an environment that has it.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

from benchmarks.peer import fits_of, names_of, write_predictions
from benchmarks.settings import config_of
from datamodules.load.subset import Subset

SETTINGS = {"presets": "medium_quality"}  # The default preset's backbone is too large for a CPU.


def _as_files(samples: Subset, part: str, folder: Path) -> pd.DataFrame:
    """It gets the very pixels that our models read, since some sets have no files."""
    files = [folder / f"{part}{place}.png" for place in range(samples.size)]
    for file, lead in zip(files, samples.leads, strict=True):
        Image.fromarray(samples.manifest.pictures.images[lead].transpose(1, 2, 0).squeeze()).save(file)
    return pd.DataFrame({"image": files, "label": samples.labels.numpy(), "part": part})


def main() -> None:
    if not (python := os.environ.get("AUTOGLUON_PYTHON")):
        sys.exit("Install autogluon.multimodal in an environment of its own, and set AUTOGLUON_PYTHON to its python.")
    folder, *arguments = sys.argv[1:]
    asked = config_of(arguments)
    ((_, manifest),) = fits_of(Path(asked.out), asked)
    parts = {part: Subset.of(manifest, part) for part in ("train", "val", "test")}
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        pd.concat([_as_files(samples, part, work) for part, samples in parts.items()]).to_csv(work / "images.csv")
        subprocess.run([python, "-m", "benchmarks.autogluon_fit", work, json.dumps(SETTINGS)], check=True)
        answers = pd.read_csv(work / "probabilities.csv").set_axis(names_of(parts["test"]))
    write_predictions(Path(folder), Path(asked.out), answers)


if __name__ == "__main__":
    main()
