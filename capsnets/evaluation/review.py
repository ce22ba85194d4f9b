"""What referral buys: the score of the answers that remain when a person reviews the least certain ones."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import logit

from capsnets.amounts import amount
from capsnets.predictions import Predictions
from capsnets.questions.answers import Answers
from capsnets.questions.scorer import Metrics
from capsnets.targets import Target

REVIEWED = {10: "tenth", 25: "quarter", 50: "half"}  # by percent


def review_keys(target: Target) -> list[str]:
    return [f"{target.reviewed_score}_after_review_{percent}" for percent in REVIEWED]


def _kept(certainty: np.ndarray, percent: int) -> np.ndarray:
    """Returns 1 for each answer that is not reviewed. Answers that tie at the limit share their places."""
    in_order = np.sort(certainty)
    below, through = in_order.searchsorted(certainty, "left"), in_order.searchsorted(certainty, "right")
    return np.clip((through - len(certainty) * percent // 100) / (through - below), 0, 1)


def _accuracy(answers: Answers, percent: int) -> float:
    confidence = np.asarray(answers.table.get("confidence", answers.confidence), np.float32)
    return float(np.average(answers.predicted == answers.labels, weights=_kept(confidence, percent)))


def _balanced_accuracy(answers: Answers, percent: int) -> float:
    """A rare finding is called at a low probability, so its doubtful answers are those near its threshold."""
    threshold = np.nan_to_num(np.asarray(answers.table.get("threshold", 0.5), float), nan=0.5)
    odds, limit = (logit(np.clip(p, 1e-12, 1 - 1e-12)) for p in (answers.probabilities[:, 1].astype(float), threshold))
    kept = _kept(np.abs(odds - limit), percent)
    totals, hits = (np.bincount(answers.labels, kept * rows, 2) for rows in (1, answers.predicted == answers.labels))
    return float(np.mean(hits / totals)) if totals.all() else math.nan


def _mae(answers: Answers, percent: int) -> float:
    return float(np.average(np.abs(answers.predicted - answers.labels), weights=_kept(answers.confidence, percent)))


_MEASURES = {"accuracy": _accuracy, "balanced_accuracy": _balanced_accuracy, "mae": _mae}


def review_scores(predictions: Predictions) -> Metrics:
    """Each finding is reviewed by itself. The mean is NaN if one of them has no case left."""
    target, questions = predictions.target, predictions.questions
    scored = target.scored_names(questions)
    averaged = [answers for name, answers in questions.items() if not name or name in scored]
    measure = _MEASURES[target.reviewed_score]
    return {
        key: float(np.mean([measure(answers, percent) for answers in averaged] or math.nan))
        for key, percent in zip(review_keys(target), REVIEWED, strict=True)
    }


def _either(parts: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def describe_review(target: Target, metrics: Mapping[str, Any], unit: str) -> str:
    """Says what a review buys, or returns '' if there is no such score."""
    values = zip(REVIEWED.values(), (metrics[f"test/{key}"] for key in review_keys(target)), strict=True)
    style = amount if target.reviewed_score == "mae" else "{:.0%}".format
    if not (known := {share: style(value) for share, value in values if not math.isnan(value)}):
        return ""
    start, scores = f"If a person reviews the least certain {_either(list(known))}", _either(list(known.values()))
    if target.reviewed_score == "mae":
        return f"{start} of the {unit}s, the mean absolute error of the rest is {scores}."
    if target.reviewed_score == "accuracy":
        return f"{start} of the {unit}s, the model is right for {scores} of the rest."
    return (
        f"{start} of the answers for each {target.wording.noun}, the mean of sensitivity and specificity on the rest "
        f"is {scores}. With no review, it is {metrics['test/balanced_accuracy']:.0%}."
    )


def review_cells(target: Target, metrics: Mapping[str, Any], split: str) -> dict[str, str]:
    """Returns the title and the text of one cell of a printed result."""
    shares = ", ".join(f"{percent}%" for percent in REVIEWED)
    score = target.reviewed_score.replace("_", " ").capitalize().replace("Mae", "MAE")
    title = f"{score} without the least certain {shares}"
    return {title: ", ".join(f"{metrics[f'{split}/{key}']:.3f}" for key in review_keys(target))}
