"""The images to look at: where the model erred most boldly, and where the label may be what is wrong."""

from collections.abc import Callable

import pandas as pd

from capsnets.predictions import Predictions
from capsnets.questions.answers import Answers


def _of_each_question(find: Callable[[Answers], pd.DataFrame], given: pd.DataFrame | Predictions) -> pd.DataFrame:
    questions = Predictions.of(given).scorable.questions.items()
    found = [
        find(answers).assign(**{"finding": name} if name else {}) for name, answers in questions if len(answers.table)
    ]
    return pd.concat(found, ignore_index=True)


def confident_mistakes(predictions: pd.DataFrame | Predictions) -> pd.DataFrame:
    """Find the misclassified images.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.

    Returns:
        The wrong rows, the most confident first, and each image once.
        Findings have a row for each wrong answer, with its `finding`. Of a number, these are the rows whose
        label lies outside the interval, with the largest `absolute_error` first.
    """
    predictions = Predictions.of(predictions)
    severity = next(iter(predictions.questions.values())).severity
    mistakes = _of_each_question(lambda answers: answers.mistakes(), predictions)
    return mistakes.sort_values(severity, ascending=False, kind="stable")


def likely_wrong_labels(predictions: pd.DataFrame | Predictions) -> pd.DataFrame:
    """Find the images whose label may be wrong.

    An image is listed if another class leads, and reaches the mean probability of that class's own images (Northcutt,
    Jiang and Chuang, 2021).

    Args:
        predictions: Out-of-fold predictions. They are averaged over models and repeats.

    Returns:
        `path`, `label`, `suggested` and the probability of each, the least probable label first.
        Findings add `finding`.
    """
    suspects = _of_each_question(lambda answers: answers.suspects(), predictions)
    return suspects.sort_values("label_probability", kind="stable", ignore_index=True)
