"""From a model and its test images to the predictions table, and from that to scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from capsnets.evaluation.ood import score_ood
from capsnets.evaluation.scores import Metrics, grade_ranks, score
from capsnets.evaluation.subgroups import score_subgroups, subgroup_column
from capsnets.evaluation.table import own_column
from experiments.config.rules import as_list
from experiments.config.schema import EvalSettings

_OF_SUBGROUPS = "accuracy", "balanced_accuracy", "macro_auroc"


@dataclass
class Scored:
    predictions: pd.DataFrame
    metrics: Metrics
    subgroups: pd.DataFrame | None


def grades(settings: EvalSettings) -> list[Any] | None:
    return None if settings.order is None else as_list(settings.order)


def require_scorable(settings: EvalSettings, classes: Sequence[str], manifest: pd.DataFrame) -> None:
    """Before any long work."""
    grade_ranks(classes, grades(settings))
    for name in as_list(settings.by):
        subgroup_column([own_column(column) for column in manifest.columns], name)


def score_table(predictions: pd.DataFrame, settings: EvalSettings) -> Scored:
    metrics = score(predictions, order=grades(settings))
    if not settings.by:
        return Scored(predictions, metrics, None)
    subgroups = score_subgroups(predictions, as_list(settings.by), grades(settings))
    names = ["images", "groups", *(name + end for name in _OF_SUBGROUPS for end in ("", "_low", "_high"))]
    for row in subgroups.to_dict("records"):
        metrics |= {f"by/{row['column']}/{row['value']}/{name}": row[name] for name in names}
    return Scored(predictions, metrics, subgroups)


def ood_metrics(test: pd.DataFrame, strange: Mapping[str, pd.DataFrame]) -> Metrics:
    scores = {name: score_ood(test, table) for name, table in strange.items()}
    return {f"ood/{name}/{key}": value for name, own in scores.items() for key, value in own.items()}


def headline_scores(metrics: Mapping[str, Any]) -> Metrics:
    """What a checkpoint keeps of its test, to set beside another site's."""
    return {key: value for key, value in metrics.items() if key.startswith("test/") and key != "test/images_per_second"}
