"""New views at matched accuracy on familiar ones: python -m benchmarks.viewpoints RUNS TABLE.csv

RUNS holds runs of `experiment=viewpoints`. As Hinton, Sabour and Frosst (2018) do, the better of two networks is
stopped where it matches the other on familiar views of the test toys. Both are then scored on those toys' new views,
at their mean weights.
"""

import itertools
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import capsnets
from capsnets.evaluation import compare_models
from capsnets.formats.tables import write_table
from datamodules import DataOptions, ImageDataModule
from datamodules.tables import row_table
from experiments.runs.results import Result, find_runs

_VIEWS = {"smallnorb_azimuth": "azimuths", "smallnorb_elevation": "elevations"}
_FAMILIAR_IMAGES = 2000
_CONTROLS = {"uniform_coupling=true", "capsules=false"}


@cache
def _toys() -> ImageDataModule:
    return ImageDataModule(DataOptions(name="smallnorb"))


@cache
@torch.no_grad()
def _predictions(checkpoint: Path, column: str, views: str) -> pd.DataFrame:
    data = _toys()
    test = data.subset("test")
    images = test.select(np.flatnonzero(row_table(data.split())[column].to_numpy()[test.leads] == views))
    images = images.sample(_FAMILIAR_IMAGES if views == "familiar" else None)
    model = capsnets.load(checkpoint)
    probabilities = torch.cat([model(batch).softmax(1) for batch, _ in images]).numpy()
    table = row_table(data.split()).loc[images.leads, ["path", "label", "group"]]
    table[[f"p_{name}" for name in data.classes]] = probabilities
    return table.assign(is_right=probabilities.argmax(1) == images.labels.numpy())


def _accuracy(checkpoint: Path, run: Result, views: str) -> float:
    return float(_predictions(checkpoint, _VIEWS[run.data], views)["is_right"].mean())


def _stages(run: Result) -> list[Path]:
    return sorted(run.folder.rglob("stage-*.ckpt"), key=lambda path: int(path.stem.rpartition("=")[2]))


def _matched(run: Result, accuracy: float) -> Path:
    return min(_stages(run), key=lambda stage: abs(_accuracy(stage, run, "familiar") - accuracy))


def _compare(run: Result, control: Result) -> dict[str, object]:
    pair = {"model": run, "control": control}
    finals = {side: _stages(own)[-1] for side, own in pair.items()}
    familiar = {side: _accuracy(finals[side], own, "familiar") for side, own in pair.items()}
    better = max(familiar, key=lambda side: familiar[side])
    stages = finals | {better: _matched(pair[better], min(familiar.values()))}
    row: dict[str, object] = {"data": run.data, "seed": run.config["seed"]}
    for side, own in pair.items():
        row |= {side: own.label, f"{side}_step": stages[side].stem.rpartition("=")[2]}
        row |= {f"{side}_{views}": _accuracy(stages[side], own, views) for views in ("familiar", "new")}
    tables = [_predictions(stage, _VIEWS[run.data], "new").assign(model=side) for side, stage in stages.items()]
    (difference,) = compare_models(pd.concat(tables), ["accuracy"]).to_dict("records")
    return row | {name: difference[name] for name in ("difference", "low", "high", "p")}


def _is_control_of(control: Result, run: Result) -> bool:
    """The CNN is every capsule network's control, and so is that network without routing or without capsules."""
    if run.model == "cnn" or run.departures or (run.data, run.config["seed"]) != (control.data, control.config["seed"]):
        return False
    changes = {f"{key.removeprefix('model.')}={value}" for key, value in control.departures.items()}
    return control.model == "cnn" or (control.model == run.model and bool(changes & _CONTROLS))


def comparisons(runs: list[Result]) -> Iterator[dict[str, object]]:
    runs = sorted((run for run in runs if run.data in _VIEWS), key=lambda run: (run.data, run.label))
    for run, control in itertools.product(runs, runs):
        if _is_control_of(control, run):
            yield _compare(run, control)


def main(folder: str, table: str) -> None:
    rows = pd.DataFrame(comparisons(find_runs(Path(folder))))
    write_table(Path(table), rows.round(4))
    print(rows.round(3).to_string(index=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
