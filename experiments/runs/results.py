"""Finished runs read back from their folders, and grouped so that only equal settings are averaged."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from capsnets.models.registry import default_options, list_models
from capsnets.training.recipe import Recipe
from experiments.config.identity import is_incidental
from experiments.config.schema import Config
from experiments.config.tree import Tree, flatten, to_tree, with_values
from experiments.runs.records import read_config, read_metrics, read_record

log = logging.getLogger(__name__)

_TRAINING_GROUPS = "model", "recipe", "trainer", "callbacks", "data", "uncertainty"
_IMPLIED = (  # by the number of images seen, and by the data's fingerprint
    *("data.epochs", "trainer.max_epochs", "trainer.max_steps", "data.root", "data.csv"),
    *("data.near_copies", "data.dicom_groups", "data.read_as", "data.split_as"),
    *("data.sample", "trainer.sparse_validation"),
)
_LATER_METRICS = "ood/", "explain/"  # what eval and explain runs add to their training run


@dataclass
class Result:
    folder: Path
    record: dict[str, Any]
    config: Tree  # unchecked, since a table may hold runs of models that are not installed
    metrics: dict[str, Any]
    marks: dict[str, str] = field(default_factory=dict)  # the settings that set it apart
    column: str = ""  # the data set, with whatever sets its images apart
    protocols: dict[str, str] = field(default_factory=dict)  # how each OOD or explanation metric was measured

    @property
    def model(self) -> str:
        return str(self.config["model"]["name"])

    @property
    def data(self) -> str:
        return str(self.config["data"]["name"])

    @property
    def data_name(self) -> str:
        return Path(self.config["data"]["root"]).name if self.data == "folder" else self.data

    @property
    def label(self) -> str:
        return f"{self.model} ({spell_out(self.marks)})" if self.marks else self.model

    @property
    def settings(self) -> dict[str, str]:
        """What decides the result, other than the seed and the images."""
        groups = {group: self.config[group] for group in _TRAINING_GROUPS}
        flat = flatten(groups) | {"images_seen": self.metrics["images_seen"]}
        return {key: _text(value) for key, value in flat.items() if not is_incidental(key) and key not in _IMPLIED}

    @property
    def departures(self) -> dict[str, str]:
        """The model's options that are not its defaults."""
        return self.departures_in("model")

    def departures_in(self, group: str) -> dict[str, str]:
        defaults = _defaults(self.model)
        of_group = {key: value for key, value in self.settings.items() if key.startswith(f"{group}.")}
        return {key: value for key, value in of_group.items() if value != defaults.get(key)}

    def history(self) -> list[dict[str, float]]:
        return list(pd.read_csv(self.folder / "metrics.csv", dtype=float).to_dict("records"))


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def spell_out(settings: dict[str, str]) -> str:
    return ", ".join(f"{key.removeprefix('model.')}={value}" for key, value in settings.items())


@cache
def _defaults(name: str) -> dict[str, str]:
    """The options and the recipe that `model=name` gives."""
    is_known = name in list_models()
    groups = {
        "model": {"name": name, "region": "all", "pooling": None} | (default_options(name) if is_known else {}),
        "recipe": Recipe.for_model(name) if is_known else Recipe(),
    }
    return {key: _text(value) for key, value in flatten(to_tree(groups)).items()}


def _folders(top: Path) -> Iterator[Path]:
    seen: set[Path] = set()
    for folder, below, files in os.walk(top, followlinks=True):
        is_new = Path(folder).resolve() not in seen
        seen.add(Path(folder).resolve())
        below[:] = sorted(name for name in below if is_new and name != "wandb" and name[0] != ".")
        if is_new and "run.json" in files:
            yield Path(folder)


def _with_later_settings(stored: Tree) -> Tree:
    return with_values(to_tree(Config(data={"augment": {}})), flatten(stored))  # type: ignore[arg-type]


def _read_all(top: Path) -> Iterator[Result]:
    for folder in _folders(top):
        try:
            record = read_record(folder)
            if record.get("study"):  # a fold; its study has the tables
                continue
            if record["status"] == "finished" and record["task"] in ("train", "eval", "explain"):
                yield Result(folder, record, _with_later_settings(read_config(folder)), read_metrics(folder))
            elif record["task"] == "train":
                log.warning(f"Left out of the tables, since it did not finish: {folder}")
        except (ValueError, OSError) as error:
            log.warning(f"Left out of the tables: {error}")


def _name_columns(runs: list[Result]) -> None:
    """Two runs of one set share a column only if they had the same images in the same split."""
    variants: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        variants[run.data].add(run.record["data"])
    for run in runs:
        run.column = run.data_name
        if len(variants[run.data]) > 1:
            size = run.config["data"]["train_size"]
            run.column += f" ({f'{size} images, ' if size else ''}{run.record['data'][:6]})"


def _name_rows(runs: list[Result]) -> None:
    peers: dict[tuple[object, ...], list[Result]] = defaultdict(list)
    for run in runs:
        peers[run.model, run.column, *sorted(run.departures.items())].append(run)
    for group in peers.values():
        settings = [run.settings for run in group]
        varying = [key for key in sorted(set().union(*settings)) if len({values.get(key) for values in settings}) > 1]
        for run, values in zip(group, settings, strict=True):
            run.marks = run.departures | {key: values.get(key, "null") for key in varying}


def _protocol(result: Result, metric: str) -> str:
    """How a later metric was measured."""
    config = result.config
    if metric.startswith("explain/"):
        return ", ".join(f"{key}={_text(config['explain'][key])}" for key in ("rule", "baseline", "steps", "images"))
    settings = {key: config["eval"][key] for key in ("images", "ood_images")} | config["uncertainty"]
    return ", ".join(f"{key}={_text(value)}" for key, value in settings.items())


def _ranked(runs: list[Result]) -> list[Result]:
    """The best on validation images first, by a row's mean place among those on the same data."""
    if not runs:
        return runs
    rows = [
        (
            run.label,
            run.column,
            run.metrics.get("val/accuracy", run.metrics.get("val/auroc")),
            run.metrics.get("val/nll"),
        )
        for run in runs
    ]
    scores = pd.DataFrame(rows, columns=["label", "column", "accuracy", "nll"]).astype(
        {"accuracy": float, "nll": float}
    )
    means = (
        scores.groupby(["column", "label"]).mean().round(9).sort_values(["accuracy", "nll"], ascending=[False, True])
    )
    places = means.groupby("column").cumcount().groupby("label").mean()
    return sorted(runs, key=lambda run: places[run.label])


def find_runs(*tops: Path) -> list[Result]:
    """The finished training runs, one for each seed of each setting, ranked on validation images."""
    results = sorted(
        (result for top in tops for result in _read_all(top)),
        key=lambda result: (result.folder / "run.json").stat().st_mtime,
    )
    trained = {result.record["id"]: result for result in results if result.record["task"] == "train"}
    for result in results:
        if training := trained.get(result.record.get("trained_run") or result.record["id"]):
            later = {key: value for key, value in result.metrics.items() if key.startswith(_LATER_METRICS)}
            training.metrics |= later
            training.protocols |= {key: _protocol(result, key) for key in later}
    runs = list(trained.values())
    _name_columns(runs)
    _name_rows(runs)
    latest = {(run.label, run.column, run.config["seed"]): run for run in runs}
    if len(latest) < len(runs):
        log.warning(f"{len(runs) - len(latest)} runs repeat another's settings and seed. Only the latest counts.")
    return _ranked([latest[key] for key in sorted(latest)])
