"""What faint pixel noise costs finished runs: python -m tools.noise RUNS TABLE.csv

Each run's best checkpoint is scored at its mean weights, on its test images as they are and with noise.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import capsnets
from capsnets.evaluation.robustness import add_noise
from capsnets.formats.tables import write_table
from datamodules import DataOptions, ImageDataModule
from datamodules.load.batch import Batch
from experiments.runs.results import Result, find_runs

DEVIATION = 0.02  # five grey levels


@torch.no_grad()
def accuracies(model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
    generator, hits = torch.Generator().manual_seed(0), []
    for images, labels in batches:
        versions = images, add_noise(images, DEVIATION, generator)
        hits.append(torch.stack([model(version).argmax(1) == labels for version in versions]))
    return dict(zip(("clean", "noisy"), torch.cat(hits, 1).double().mean(1).tolist(), strict=True))


def _row(run: Result) -> dict[str, object]:
    options = {name: value for name, value in run.config["data"].items() if name != "epochs"}
    test = ImageDataModule(DataOptions(**options)).subset("test")
    scores = accuracies(capsnets.load(run.folder / "checkpoints" / "best.ckpt"), test)
    return {
        "experiment": run.config["name"],
        "model": run.model,
        "data": run.data,
        "seed": run.config["seed"],
        **scores,
    }


def main(runs: str, table: str) -> None:
    write_table(Path(table), pd.DataFrame(map(_row, find_runs(Path(runs)))).round(4))


if __name__ == "__main__":
    main(*sys.argv[1:])
