"""Pure functions of a predictions table: none needs a model, a run or a page."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capsnets.evaluation.comparison import compare_models
    from capsnets.evaluation.curves import precision_recall_curve, roc_curve
    from capsnets.evaluation.methods import describe_statistics
    from capsnets.evaluation.mistakes import confident_mistakes, likely_wrong_labels
    from capsnets.evaluation.scores import score
    from capsnets.evaluation.subgroups import score_subgroups
    from capsnets.evaluation.table import read_predictions

__all__ = [
    "compare_models",
    "confident_mistakes",
    "describe_statistics",
    "likely_wrong_labels",
    "precision_recall_curve",
    "read_predictions",
    "roc_curve",
    "score",
    "score_subgroups",
]
_HOMES = {
    "compare_models": "comparison",
    **dict.fromkeys(["precision_recall_curve", "roc_curve"], "curves"),
    **dict.fromkeys(["confident_mistakes", "likely_wrong_labels"], "mistakes"),
    "describe_statistics": "methods",
    "score": "scores",
    "score_subgroups": "subgroups",
    "read_predictions": "table",
}


def __getattr__(name: str) -> Any:
    # On demand, so that writing a table does not import the libraries that score one.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
