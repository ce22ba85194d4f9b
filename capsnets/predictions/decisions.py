"""Predictions decided anew, at an operating point."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from capsnets.predictions.table import (
    classes_of,
    format_sets,
    independent_units,
    labels_of,
    probabilities_of,
    scorable,
    set_members,
)
from capsnets.targets import Target, target_of_table
from datamodules.columns import MARK

RULE_FREE = (  # no threshold changes these
    *("images", "groups", "macro_auroc", "auroc", "macro_aupr", "aupr", "nll", "brier", "ece"),
    *("calibration_slope", "calibration_intercept"),
)


def decide(probabilities: torch.Tensor, point: tuple[int, float] | None) -> torch.Tensor:
    """The most probable class; at an operating point, the positive one if it is probable enough, else another."""
    if point is None:
        return probabilities.argmax(1)
    is_positive = torch.arange(probabilities.shape[1]) == point[0]
    return torch.where(is_positive, torch.where(probabilities >= point[1], 2.0, -1.0), probabilities).argmax(1)


def decided_at(table: pd.DataFrame, point: tuple[int, float]) -> pd.DataFrame:
    """From rows of one question, decided by its default rule. Where the two rules differ, a person should look."""
    classes = classes_of(table)
    probabilities = probabilities_of(table)
    predicted = decide(torch.from_numpy(probabilities), point).numpy()
    rows = np.arange(len(table))
    changed = predicted != labels_of(table, "prediction")
    table = table.assign(prediction=np.array(classes, object)[predicted], confidence=probabilities[rows, predicted])
    if f"paper_p_{classes[0]}" in table:
        table["paper_confidence"] = probabilities_of(table, "paper_p_")[rows, predicted]
    for column in table.columns.intersection(["prediction_set", "marginal_set", "per_class_set"]):
        members = set_members(table, column)
        members[rows, predicted] = True
        table[column] = format_sets(members, classes)
    table["reason"] = table["reason"].astype(object).mask(changed & ~table["refer"], "several classes are possible")
    return table.assign(refer=table["refer"] | changed, threshold=np.float32(point[1]))


def _labels(table: pd.DataFrame) -> np.ndarray:
    target = target_of_table(table.columns)
    labels = np.stack([labels_of(own) for own in target.split_table(table).values()], 1)
    return labels if target.are_findings else labels[:, 0]


def anonymous_answers(predictions: pd.DataFrame) -> dict[str, torch.Tensor]:
    """`probabilities`, `labels` and numbered `groups`, with each image once. A checkpoint may hold these."""
    table = scorable(predictions).drop_duplicates("path")  # a repeat brings no new image
    parts = {"probabilities": probabilities_of(table), "labels": _labels(table)}
    parts |= {"groups": independent_units(table).astype(np.int64), "ood": table["ood"].to_numpy(bool, copy=True)}
    return {name: torch.from_numpy(part) for name, part in parts.items()}


def table_of(answers: Mapping[str, Any], target: Target, points: Sequence[tuple[int, float] | None]) -> pd.DataFrame:
    """A predictions table from `anonymous_answers`, decided by each question's rule."""
    p, labels = answers["probabilities"], answers["labels"].numpy()
    columns = {f"p_{name}": own for name, own in zip(target.names, p.numpy().T, strict=True)}
    if target.are_findings:
        for name, marks, point in zip(target.names, labels.T, points, strict=True):
            columns |= {MARK + name: marks, f"prediction_{name}": columns[f"p_{name}"] >= (point[1] if point else 0.5)}
    else:
        names = np.array(target.names, object)
        columns |= {"label": names[labels], "prediction": names[decide(p, points[0]).numpy()]}
    return pd.DataFrame(columns | {"group": answers["groups"].numpy()})


def describe_answer(row: Mapping[str, Any]) -> str:
    """A prediction in words. Under a threshold, a class may be predicted at a low probability."""
    if (target := target_of_table(list(row))).are_findings:
        called = sorted(
            (name for name in target.names if row[f"prediction_{name}"]), key=lambda name: -row[f"p_{name}"]
        )
        return ", ".join(f"{name} {row[f'p_{name}']:.0%}" for name in called) or "no finding"
    if pd.isna(threshold := row.get("threshold")):
        return f"{row['prediction']}, {row['confidence']:.0%}"
    return f"{row['prediction']}: probability {row['confidence']:.1%}, threshold in use {threshold:.1%}"


def describe_frame(row: Mapping[str, Any]) -> str:
    """The one that is shown of a sample, if it has several."""
    if row.get("frames", 1) == 1:
        return ""
    which = (
        f"{row['plane']} slice {row['frame']}"
        if row["plane"]
        else f"frame {row['frame']}"
        if row["frame"]
        else "this frame"
    )
    return f"{which.capitalize()} has the largest share of {row['frames']:,}: {row['share']:.0%}"
