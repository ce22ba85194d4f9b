"""A study's plan: its models' settings and its folds. And its results, from the folds' predictions."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from hydra.core.hydra_config import HydraConfig

from capsnets.evaluation import compare_models, read_predictions
from capsnets.evaluation.comparison import COMPARED
from capsnets.evaluation.subgroups import subgroup_column
from capsnets.models.registry import default_options
from datamodules import ImageDataModule
from datamodules.folds import Fold, leave_one_out_folds, split_around, stratified_folds
from experiments.config.composing import as_tree, compose_with, key_of
from experiments.config.initial import with_initial_model
from experiments.config.rules import as_list
from experiments.config.schema import Config, EvalSettings
from experiments.config.tree import Tree, resolve, to_tree
from experiments.runs.records import read_metrics
from experiments.steps.scoring import Scored, grades, score_table


@dataclass
class Plan:
    data: ImageDataModule
    folds: list[Fold]
    whole: np.ndarray  # the split of the model that is trained last, with no test images

    @property
    def fingerprint(self) -> str:
        source = self.data.source
        keys = source.digests + source.labels.astype(np.uint64)
        digest = hashlib.sha256()
        for split in *(fold.split for fold in self.folds), self.whole:
            for part in "train", "val", "calibration", "test":
                digest.update(np.sort(keys[split == part]).tobytes() + b"|")
        return digest.hexdigest()[:16]

    def table(self, split: np.ndarray) -> pd.DataFrame:
        """A manifest, to be given as `data.csv`."""
        table = self.data.listing.copy()
        table.insert(list(table.columns).index("group") + 1, "split", split)
        return table


def plan_folds(config: Config) -> Plan:
    data = ImageDataModule(config.data)
    study = config.study
    if study.leave_out is None:
        folds = list(stratified_folds(data, study.folds, study.repeats))
    else:
        columns = list(data.listing.columns)
        column = study.leave_out if study.leave_out in columns else subgroup_column(columns, study.leave_out)
        folds = list(leave_one_out_folds(data, column))
    return Plan(data, folds, split_around(data, np.zeros(0, int), "the set as a whole"))


def _composed(name: str, overrides: Sequence[str]) -> Tree:
    return as_tree(compose_with([*overrides, f"model={name}"], HydraConfig.get().job.config_name or "config"))


def model_trees(config: Config) -> dict[str, Tree]:
    """What `model=NAME` would give with the command's other overrides. An option goes to the models that have it."""
    names = [str(name) for name in as_list(config.study.models)]
    if not names:
        return {config.model.name: to_tree(config)}
    if len(set(names)) < len(names):
        raise ValueError("study.models names a model twice. Name each once.")
    overrides = [str(text) for text in HydraConfig.get().overrides.task]
    if any(key_of(text) == "model" and text.partition("=")[2] not in names for text in overrides):
        raise ValueError("study.models lists all of a study's models. Add that of model= to it, or leave model= out.")
    options = [text for text in overrides if key_of(text).startswith("model.")]
    shared = [text for text in overrides if text not in options and key_of(text) != "model"]
    trees = {}
    applied = set()
    for name in names:
        model = _composed(name, shared)["model"]
        known = {*model, *default_options(model["name"])}
        own = [text for text in options if key_of(text).split(".")[1] in known]
        applied |= set(own)
        trees[name] = resolve(with_initial_model(_composed(name, [*shared, *own]), {*config.given, "model"}, ()))
    for text in set(options) - applied:
        raise ValueError(f"None of study.models has the option {key_of(text)}. See a model's with --help model=NAME.")
    return trees


@dataclass
class Results:
    predictions: pd.DataFrame  # of all models and folds
    scored: dict[str, Scored]  # each model's, pooled over its folds
    folds: pd.DataFrame  # a row for each model and fold: its metrics.json
    comparisons: pd.DataFrame | None

    @property
    def subgroups(self) -> pd.DataFrame | None:
        tables = {name: own.subgroups for name, own in self.scored.items() if own.subgroups is not None}
        return pd.concat(tables, names=["model"]).reset_index(0).reset_index(drop=True) if tables else None


def gather(runs: Mapping[tuple[str, int], Path], folds: Sequence[Fold], settings: EvalSettings) -> Results:
    """`runs` has the folder for each model and place in `folds`."""
    tables = []
    rows: list[dict[str, Any]] = []
    for (model, place), folder in runs.items():
        where = {"model": model, "repeat": folds[place].repeat, "fold": folds[place].name}
        tables.append(read_predictions(folder / "predictions.csv").assign(**where))
        rows.append(where | read_metrics(folder))
    predictions = pd.concat(tables, ignore_index=True)
    scored = {str(name): score_table(own, settings) for name, own in predictions.groupby("model", sort=False)}
    comparisons = None
    if len(scored) > 1:
        is_graded = "test/quadratic_kappa" in next(iter(scored.values())).metrics
        comparisons = compare_models(predictions, [*COMPARED, *["quadratic_kappa"] * is_graded], grades(settings))
    return Results(predictions, scored, pd.DataFrame(rows), comparisons)
