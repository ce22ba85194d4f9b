"""The numbers of metrics.json, from the predictions alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from capsnets.evaluation.bootstrap import scored_findings, scorer_of
from capsnets.evaluation.calibration_line import calibration_line
from capsnets.evaluation.curves import risk_curve
from capsnets.evaluation.intervals import intervals
from capsnets.evaluation.metrics import Scorer, prefixed
from capsnets.predictions.table import (
    against_rest,
    classes_of,
    has_findings,
    independent_units,
    labels_of,
    probabilities_of,
    question_tables,
    scorable,
    set_members,
)
from capsnets.targets import Target, target_of_table

Metrics = dict[str, float]
_SETS = {"conformal": "prediction_set", "conformal/marginal": "marginal_set", "conformal/per_class": "per_class_set"}
_GRADES = range(3, 8)  # more numbered classes are most likely names, as digits are


def grade_ranks(classes: Sequence[str], order: Sequence[object] | None = None) -> list[int] | None:
    """Each class's place in `order`. With none, three to seven classes that are named by numbers are grades."""
    if order is None:
        numbers = pd.to_numeric(pd.Series(classes), errors="coerce")
        is_graded = len(classes) in _GRADES and numbers.notna().all()
        return [int(rank) for rank in numbers.argsort().argsort()] if is_graded else None
    names = [str(name) for name in order]
    if sorted(names) != sorted(classes):
        raise ValueError(f"The order of the grades must name each class once: {', '.join(classes)}.")
    return [names.index(name) for name in classes]


def ranks_for(target: Target, order: Sequence[object] | None) -> list[int] | None:
    if target.are_findings and order is not None:
        raise ValueError("Findings are not grades, so they have no order. Leave eval.order out.")
    return None if target.are_findings else grade_ranks(target.names, order)


def _calibration_lines(table: pd.DataFrame, with_intervals: bool) -> Metrics:
    ends = ("", "_low", "_high") if with_intervals else ("",)
    return {
        f"{kind}/{name}{end}": value
        for name, contrast in against_rest(table).items()
        for kind, values in calibration_line(contrast).items()
        for end, value in zip(ends, values, strict=False)
    }


def _doubt_scores(table: pd.DataFrame) -> Metrics:
    columns = {"aleatoric": "aleatoric", "epistemic": "epistemic", "variance": "ood_variance"}
    columns |= {"flagged": "ood", "referred": "refer"}
    columns |= {name: name for name in ("confidence", "paper_confidence", "paper_aleatoric", "paper_epistemic")}
    scores = {name: float(table[column].astype(float).mean()) for name, column in columns.items() if column in table}
    if has_findings(table):
        return scores
    scores["entropy"] = float(special.entr(probabilities_of(table)).sum(1).mean())
    if "refer" in table:
        is_right = pd.Series(labels_of(table) == labels_of(table, "prediction"))
        scores["accuracy_not_referred"] = float(is_right[~table["refer"].to_numpy(bool)].mean())
        scores["errors_referred"] = float(table["refer"].astype(float)[~is_right.to_numpy()].mean())
    return scores


def _set_scores(table: pd.DataFrame, column: str) -> Metrics:
    members = set_members(table, column)
    labels = labels_of(table)
    covered = pd.Series(members[np.arange(len(labels)), labels])
    sizes = members.sum(1)
    return {
        "coverage": float(covered.mean()),
        "worst_class_coverage": float(covered.groupby(labels).mean().min()),
        "singletons": float((sizes == 1).mean()),
        "empty": float((sizes == 0).mean()),
        "set_size": float(sizes.mean()),
    }


def _unseen_scores(table: pd.DataFrame) -> Metrics:
    scores: Metrics = {}
    unseen = table[(labels_of(table) < 0) & table["label"].notna() & (table["label"] != "")]
    for name, rows in unseen.groupby("label", sort=False):
        doubt = {key: value for key, value in _doubt_scores(rows).items() if key in ("flagged", "referred")}
        scores |= prefixed(f"unseen/{name}", {"images": len(rows)} | doubt)
    return scores


def _of_classes(table: pd.DataFrame, split: str) -> Metrics:
    scores = {"aurc": float(risk_curve(table).mean())}
    classes = classes_of(table)
    for stage, prefix in ("uncalibrated", "uncalibrated_"), ("paper", "paper_p_"):
        if prefix + classes[0] in table:
            staged = Scorer(probabilities_of(table, prefix), labels_of(table), classes).scores()
            scores |= {f"{name}_{stage}": staged[name] for name in ("nll", "ece", "brier")}
    metrics = prefixed(split, scores)
    for prefix, column in _SETS.items():
        if column in table:
            metrics |= prefixed(prefix, _set_scores(table, column))
    return metrics


def _of_findings(table: pd.DataFrame, split: str) -> Metrics:
    scored = scored_findings(table)
    metrics: Metrics = {f"{split}/scored_findings": len(scored)}
    for name, own in question_tables(table).items():
        once = own.drop_duplicates("path") if "repeat" in own else own
        metrics[f"{split}/positives/{name}"] = int(labels_of(once).sum())
        metrics |= {} if name in scored else {f"{split}/too_rare/{name}": 1}
    for name, own in scored.items():
        doubt = _doubt_scores(own)
        metrics |= {f"{split}/{key}/{name}": doubt[key] for key in ("referred", "errors_referred") if key in doubt}
    sets = pd.DataFrame([_set_scores(own, "prediction_set") for own in scored.values() if "prediction_set" in own])
    return metrics | {
        f"conformal/{key}": float(own.min() if "worst" in key else own.mean()) for key, own in sets.items()
    }


def too_rare(metrics: Mapping[str, Any], split: str = "test") -> list[str]:
    """The findings that have no scores."""
    return [key.removeprefix(f"{split}/too_rare/") for key in metrics if key.startswith(f"{split}/too_rare/")]


def score(
    predictions: pd.DataFrame, split: str = "test", order: Sequence[object] | None = None, with_intervals: bool = True
) -> Metrics:
    """Score one model's predictions.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class. Other columns add their scores. Rows that
            share a `group` are one patient. Findings have a `p_<finding>` and a `label_<finding>` each.
        split: The prefix of the keys.
        order: The classes from the lowest grade to the highest, for the quadratic kappa.
        with_intervals: Whether to add `<key>_low` and `<key>_high`, the ends of each 95% interval.

    Returns:
        The scores, as `<split>/...` and `conformal/...`. Images of classes that the model does not know are counted
        under `unseen/`.
    """
    if "model" in predictions and predictions["model"].nunique() > 1:
        raise ValueError("These predictions are of several models. Score the rows of one, or use compare_models.")
    table = scorable(predictions)
    ranks = ranks_for(target_of_table(table.columns), order)
    scores = scorer_of(table, ranks).scores() | _doubt_scores(table) | _calibration_lines(table, with_intervals)
    scores.pop("coverage", None)  # it stands with the other scores of the prediction sets
    scores["images"] = table["path"].nunique() if "repeat" in table else len(table)
    scores["groups"] = int(independent_units(table).max()) + 1
    metrics = prefixed(split, scores) | (_of_findings if has_findings(table) else _of_classes)(table, split)
    for name, (low, high) in intervals(table, ranks).items() if with_intervals else ():
        key = "conformal/coverage" if name == "coverage" else f"{split}/{name}"
        metrics |= {f"{key}_low": float(low), f"{key}_high": float(high)}
    return metrics if has_findings(table) else metrics | _unseen_scores(predictions)


def score_groups(groups: pd.DataFrame, order: Sequence[object] | None = None) -> Metrics:
    """The keys `group/...`, from a table with a row for each patient. Those whose labels differ are only counted."""
    metrics = {key.removeprefix("group/"): value for key, value in score(groups, "group", order).items()}
    once = groups.drop_duplicates("path")
    metrics |= {"answers": metrics.pop("images"), "mixed_labels": int((once["label"] == "").sum())}
    return prefixed("group", metrics)
