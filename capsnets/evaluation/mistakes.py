"""The images to look at: where the model erred most boldly, and where the label may be what is wrong."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from capsnets.predictions import Predictions
from capsnets.questions.answers import Answers


def _of_each_question(find: Callable[[Answers], pd.DataFrame], given: pd.DataFrame | Predictions) -> pd.DataFrame:
    questions = Predictions.of(given).scorable.questions.items()
    found = [
        find(answers).assign(**{"finding": name} if name else {}) for name, answers in questions if len(answers.table)
    ]
    return pd.concat(found, ignore_index=True)


def _mistakes(answers: Answers) -> pd.DataFrame:
    wrong = answers.table.assign(confidence=answers.confidence)[answers.predicted != answers.labels]
    wrong = wrong.sort_values("confidence", ascending=False, kind="stable")
    return wrong.drop_duplicates("path") if "path" in wrong else wrong


def _suspects(answers: Answers) -> pd.DataFrame:
    classes = np.array(answers.classes, dtype=object)
    images = answers.table.groupby(["path", "label"], as_index=False, sort=False)[
        [f"p_{name}" for name in classes]
    ].mean()
    means = replace(answers, table=images)
    probabilities, labels = means.probabilities, means.labels
    of_label = probabilities[np.arange(len(images)), labels]
    typical = pd.Series(of_label).groupby(labels).mean().reindex(range(len(classes))).to_numpy()
    leading = probabilities.argmax(1)
    listed = images[["path", "label"]].assign(
        suggested=classes[leading], label_probability=of_label, suggested_probability=probabilities.max(1)
    )
    return listed[(leading != labels) & (probabilities.max(1) >= typical[leading])]


def confident_mistakes(predictions: pd.DataFrame | Predictions) -> pd.DataFrame:
    """Find the misclassified images.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.

    Returns:
        The wrong rows, the most confident first, and each image once.
        Findings have a row for each wrong answer, with its `finding`.
    """
    return _of_each_question(_mistakes, predictions).sort_values("confidence", ascending=False, kind="stable")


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
    return _of_each_question(_suspects, predictions).sort_values("label_probability", kind="stable", ignore_index=True)
