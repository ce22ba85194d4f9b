"""Predictions decided anew, at an operating point."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from capsnets.evaluation.table import (
    classes_of,
    format_sets,
    independent_units,
    labels_of,
    probabilities_of,
    scorable,
    set_members,
)

RULE_FREE = "images", "groups", "macro_auroc", "auroc", "aupr", "nll", "brier", "ece"  # no threshold changes these


def decide(probabilities: torch.Tensor, point: tuple[int, float] | None) -> torch.Tensor:
    """The most probable class; at an operating point, the positive one if it is probable enough, else another."""
    if point is None:
        return probabilities.argmax(1)
    is_positive = torch.arange(probabilities.shape[1]) == point[0]
    return torch.where(is_positive, torch.where(probabilities >= point[1], 2.0, -1.0), probabilities).argmax(1)


def decided_at(table: pd.DataFrame, point: tuple[int, float]) -> pd.DataFrame:
    """From rows that name their most probable class. Where the two rules differ, a person should look."""
    classes = classes_of(table)
    probabilities = probabilities_of(table)
    predicted = decide(torch.from_numpy(probabilities), point).numpy()
    rows = np.arange(len(table))
    changed = predicted != labels_of(table, "prediction")
    table = table.assign(prediction=np.array(classes, object)[predicted], confidence=probabilities[rows, predicted])
    table["paper_confidence"] = probabilities_of(table, "paper_p_")[rows, predicted]
    for column in "prediction_set", "marginal_set", "per_class_set":
        members = set_members(table, column)
        members[rows, predicted] = True
        table[column] = format_sets(members, classes)
    table["reason"] = table["reason"].astype(object).mask(changed & ~table["refer"], "several classes are possible")
    return table.assign(refer=table["refer"] | changed, threshold=np.float32(point[1]))


def anonymous_answers(predictions: pd.DataFrame) -> dict[str, torch.Tensor]:
    """`probabilities`, `labels` and numbered `groups`, with each image once. A checkpoint may hold these."""
    table = scorable(predictions).drop_duplicates("path")  # a repeat brings no new image
    parts = {"probabilities": probabilities_of(table), "labels": labels_of(table)}
    parts |= {"groups": independent_units(table).astype(np.int64), "ood": table["ood"].to_numpy(bool, copy=True)}
    return {name: torch.from_numpy(part) for name, part in parts.items()}


def table_of(answers: Mapping[str, Any], classes: Sequence[str], point: tuple[int, float] | None) -> pd.DataFrame:
    """A predictions table from `anonymous_answers`, decided by this rule."""
    names = np.array(classes, object)
    table = pd.DataFrame(answers["probabilities"].numpy(), columns=[f"p_{name}" for name in classes])
    predicted = decide(answers["probabilities"], point).numpy()
    return table.assign(
        label=names[answers["labels"].numpy()], prediction=names[predicted], group=answers["groups"].numpy()
    )


def describe_answer(row: Mapping[str, Any]) -> str:
    """A prediction in words. Under a threshold, a class may be predicted at a low probability."""
    if pd.isna(threshold := row.get("threshold")):
        return f"{row['prediction']}, {row['confidence']:.0%}"
    return f"{row['prediction']}: probability {row['confidence']:.1%}, threshold in use {threshold:.1%}"
