"""The images to look at: where the model erred most boldly, and where the label may be what is wrong."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from capsnets.predictions.table import classes_of, has_findings, labels_of, probabilities_of, question_tables, scorable


def _for_each_finding(find: Callable[[pd.DataFrame], pd.DataFrame], predictions: pd.DataFrame) -> pd.DataFrame:
    found = [find(own).assign(finding=name) for name, own in question_tables(predictions).items() if len(own)]
    return pd.concat(found, ignore_index=True)


def confident_mistakes(predictions: pd.DataFrame) -> pd.DataFrame:
    """Find the misclassified images.

    Args:
        predictions: A table with `label` and a `p_<class>` for each class.

    Returns:
        The wrong rows, the most confident first, and each image once.
        Findings have a row for each wrong answer, with its `finding`.
    """
    if has_findings(predictions):
        return _for_each_finding(confident_mistakes, predictions).sort_values(
            "confidence", ascending=False, kind="stable"
        )
    table = scorable(predictions)
    predicted = labels_of(table, "prediction")
    table = table.assign(confidence=probabilities_of(table)[np.arange(len(table)), predicted])
    wrong = table[predicted != labels_of(table)].sort_values("confidence", ascending=False, kind="stable")
    return wrong.drop_duplicates("path") if "path" in wrong else wrong


def likely_wrong_labels(predictions: pd.DataFrame) -> pd.DataFrame:
    """Find the images whose label may be wrong.

    An image is listed if another class leads, and reaches the mean probability of that class's own images (Northcutt,
    Jiang and Chuang, 2021).

    Args:
        predictions: Out-of-fold predictions. They are averaged over models and repeats.

    Returns:
        `path`, `label`, `suggested` and the probability of each, the least probable label first.
        Findings add `finding`.
    """
    if has_findings(predictions):
        found = _for_each_finding(likely_wrong_labels, predictions)
        return found.sort_values("label_probability", kind="stable", ignore_index=True)
    table = scorable(predictions)
    classes = np.array(classes_of(table), dtype=object)
    images = table.groupby(["path", "label"], as_index=False, sort=False)[[f"p_{name}" for name in classes]].mean()
    probabilities = probabilities_of(images)
    labels = labels_of(images)
    of_label = probabilities[np.arange(len(images)), labels]
    usual = pd.Series(of_label).groupby(labels).mean().reindex(range(len(classes))).to_numpy()
    leading = probabilities.argmax(1)
    listed = images[["path", "label"]].assign(
        suggested=classes[leading], label_probability=of_label, suggested_probability=probabilities.max(1)
    )
    is_suspect = (leading != labels) & (probabilities.max(1) >= usual[leading])
    return listed[is_suspect].sort_values("label_probability", kind="stable", ignore_index=True)
