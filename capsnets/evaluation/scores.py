"""The numbers of metrics.json, from the predictions alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from capsnets.evaluation.bootstrap import scorer_for
from capsnets.evaluation.calibration_line import calibration_line
from capsnets.evaluation.intervals import intervals
from capsnets.evaluation.keys import with_ends
from capsnets.evaluation.review import review_scores
from capsnets.predictions import Predictions
from capsnets.questions.scorer import Metrics, prefixed
from capsnets.questions.scores import doubt_means


def _calibration_lines(predictions: Predictions, with_intervals: bool) -> Metrics:
    lines = {
        f"{kind}/{name}": values
        for name, contrast in predictions.contrasts.items()
        for kind, values in calibration_line(contrast).items()
    }
    ends = {key: (low, high) for key, (_, low, high) in lines.items() if with_intervals}
    return with_ends({key: values[0] for key, values in lines.items()}, ends)


def too_rare(metrics: Mapping[str, Any], split: str = "test") -> list[str]:
    """Returns the findings that have no scores."""
    return [key.removeprefix(f"{split}/too_rare/") for key in metrics if key.startswith(f"{split}/too_rare/")]


def score(
    predictions: pd.DataFrame | Predictions,
    split: str = "test",
    order: Sequence[object] | None = None,
    with_intervals: bool = True,
) -> Metrics:
    """Score one model's predictions.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class. Other columns add their scores. Rows that
            share a `group` are one patient. Findings have a `p_<finding>` and a `label_<finding>` each. A number has
            `label` and `prediction`, and perhaps `prediction_low` and `prediction_high`.
        split: The prefix of the keys.
        order: The classes from the lowest grade to the highest, for the quadratic kappa.
        with_intervals: Whether to add `<key>_low` and `<key>_high`, the ends of each 95% interval. Where a
            class `A` stands beside a class `A_low` or `A_high`, its ends are `<key>/ci_low` and `<key>/ci_high`.

    Returns:
        The scores, as `<split>/...` and `conformal/...`. Images of classes that the model does not know are counted
        under `unseen/`.
    """
    predictions = Predictions.of(predictions)
    if "model" in predictions.table and predictions.table["model"].nunique() > 1:
        raise ValueError("These predictions are of several models. Score the rows of one, or use compare_models.")
    target, scorable = predictions.target, predictions.scorable
    table, ranks = scorable.table, target.ranks(order)
    scores = scorer_for(scorable, ranks).scores() | doubt_means(table) | _calibration_lines(scorable, with_intervals)
    scores.pop("coverage", None)  # It stands with the other scores of the prediction sets.
    scores |= review_scores(scorable)
    scores["images"] = table["path"].nunique() if "repeat" in table else len(table)
    scores["groups"] = int(scorable.units.max()) + 1
    metrics = prefixed(split, scores) | target.further_scores(scorable.questions, predictions.table, split)
    ends = intervals(scorable, ranks) if with_intervals else {}
    return with_ends(metrics, {f"{'conformal' if name == 'coverage' else split}/{name}": ends[name] for name in ends})


def score_groups(groups: Predictions, order: Sequence[object] | None = None) -> Metrics:
    """Returns the keys `group/...`, from a row for each patient. Those whose labels differ are only counted."""
    metrics = {key.removeprefix("group/"): value for key, value in score(groups, "group", order).items()}
    once = groups.once.table
    metrics |= {"answers": metrics.pop("images"), "mixed_labels": int((once["label"] == "").sum())}
    return prefixed("group", metrics)
