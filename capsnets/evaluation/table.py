"""The predictions table: a row for each image, with the model's answers and the manifest's columns."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from capsnets.formats.tables import read_table

_OF_PAPER = "paper_confidence", "paper_aleatoric", "paper_epistemic"
SCORE_COLUMNS = "variance", "evidence", "density", "neighbours"
_OOD_SCORES = "ood_score", *(f"ood_{name}" for name in SCORE_COLUMNS)
_NUMBERS = "confidence", "threshold", "aleatoric", "epistemic", "familiarity", *_OF_PAPER, *_OOD_SCORES
_FLAGS = "ood", "refer"
_TEXTS = "prediction", "prediction_set", "marginal_set", "per_class_set", "error", "reason", "model", "fold", "repeat"
_PER_CLASS = "p_", "paper_p_", "uncalibrated_"
_SET_MEMBER = re.compile(r'"(?:[^"\\]|\\.)*"|[^|]+')


def answer_columns(classes: Sequence[str]) -> list[str]:
    """What `task=predict` writes."""
    measures = ["aleatoric", "epistemic", "ood_score", "ood", "prediction_set", "refer", "error"]
    measures += ["reason", "familiarity", *_OF_PAPER]
    return ["path", "prediction", "confidence", *(f"p_{name}" for name in classes), *measures]


def own_column(name: str) -> str:
    """The name in the predictions of a user's column, which may be that of one of ours."""
    return f"table_{name}" if name in (*_NUMBERS, *_FLAGS, *_TEXTS) or name.startswith(_PER_CLASS) else name


def with_manifest(answers: pd.DataFrame, manifest: pd.DataFrame) -> pd.DataFrame:
    """The rows side by side: `path`, the answers, the manifest's other columns, and the details last."""
    known = manifest.rename(columns=own_column).reset_index(drop=True)
    answers = answers.drop(columns=known.columns, errors="ignore").reset_index(drop=True)
    table = pd.concat([known, answers], axis=1)
    first = [name for name in answer_columns(classes_of(answers)) if name in table]
    return table[[*first, *(name for name in table if name not in first)]]


def format_sets(members: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Names joined by `|`; one that holds a `|` or a quote is written as a JSON string."""
    names = np.array([json.dumps(c, ensure_ascii=False) if {"|", '"'} & set(c) else c for c in classes], dtype=object)
    return ["|".join(names[row]) for row in members]


def parse_set(text: str) -> list[str]:
    return [json.loads(name) if name.startswith('"') else name for name in _SET_MEMBER.findall(text)]


def set_members(table: pd.DataFrame, column: str) -> np.ndarray:
    """bool [images, classes]."""
    classes = classes_of(table)
    codes, texts = pd.factorize(table[column].fillna(""))
    return np.array([np.isin(classes, parse_set(text)) for text in texts])[codes]


def classes_of(table: pd.DataFrame) -> list[str]:
    classes = [name[2:] for name in table.columns if isinstance(name, str) and name.startswith("p_")]
    if len(classes) < 2:
        raise ValueError("A predictions table needs a column p_NAME with the probability of each class.")
    return classes


def probabilities_of(table: pd.DataFrame, prefix: str = "p_") -> np.ndarray:
    return table[[prefix + name for name in classes_of(table)]].to_numpy(np.float32, copy=True)


def labels_of(table: pd.DataFrame, column: str = "label") -> np.ndarray:
    """Each row's class as a number, and -1 for one that the model does not know."""
    if column == "prediction" and column not in table:
        return probabilities_of(table).argmax(1)
    if column not in table:
        raise ValueError(f"Scores need the true classes. Add a column {column} to the predictions.")
    return pd.Index(classes_of(table)).get_indexer(table[column].astype(str)).astype(np.int64)


def scorable(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that have an answer, and a label that the model knows."""
    rows = table[(labels_of(table) >= 0) & np.isfinite(probabilities_of(table)).all(1)]
    if rows.empty:
        raise ValueError(f"No image has one of the model's classes as its label: {', '.join(classes_of(table))}.")
    return rows


def independent_units(table: pd.DataFrame) -> np.ndarray:
    """A number for each row, shared by all that are tied by a group, by being copies, or by being one image."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = np.arange(len(table))
    links = [np.stack([rows, rows])]
    for column in {"group", "copies", "path"} & set(table.columns):
        keys = pd.factorize(table[column].mask(table[column].astype(str) == ""))[0]
        known = rows[keys >= 0]
        _, first, which = np.unique(keys[known], return_index=True, return_inverse=True)
        links.append(np.stack([known, known[first][which]]))
    ends = np.concatenate(links, axis=1)
    return connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends))), directed=False)[1]


def read_predictions(path: str | Path) -> pd.DataFrame:
    """Read a run's predictions.

    Args:
        path: The file predictions.csv.

    Returns:
        The table. Labels, groups and the user's columns are text.
    """
    table = read_table(Path(path).expanduser())
    for name in table.columns:
        if name in _NUMBERS or name.startswith(_PER_CLASS):
            table[name] = table[name].replace("", "nan").astype(np.float32)
        elif name in _FLAGS:
            table[name] = table[name].str.lower() == "true"
    return table
