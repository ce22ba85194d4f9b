"""The predictions table: a row for each sample, with the model's answers and the manifest's columns."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from capsnets.targets import PRESENT, Target, target_of_table
from datamodules.columns import MARK

_OF_PAPER = "paper_confidence", "paper_aleatoric", "paper_epistemic"
SCORE_COLUMNS = "variance", "evidence", "density", "neighbours"
_OOD_SCORES = "ood_score", *(f"ood_{name}" for name in SCORE_COLUMNS)
NUMBERS = "confidence", "threshold", "aleatoric", "epistemic", "familiarity", *_OF_PAPER, *_OOD_SCORES
FLAGS = "ood", "refer"
_TEXTS = "prediction", "prediction_set", "marginal_set", "per_class_set", "error", "reason", "model", "fold", "repeat"
PER_CLASS = "p_", "paper_p_", "uncalibrated_"
_SET_MEMBER = re.compile(r'"(?:[^"\\]|\\.)*"|[^|]+')


def answer_columns(target: Target) -> list[str]:
    """What `task=predict` writes."""
    measures = ["aleatoric", "epistemic", "ood_score", "ood", "prediction_set", "refer", "error"]
    measures += ["reason", "familiarity", *_OF_PAPER]
    return ["path", "prediction", "confidence", *target.columns, *measures]


def own_column(name: str) -> str:
    """The name in the predictions of a user's column, which may be that of one of ours."""
    return f"table_{name}" if name in (*NUMBERS, *FLAGS, *_TEXTS) or name.startswith(PER_CLASS) else name


def is_users_column(name: str, target: Target) -> bool:
    """Or one of the manifest's."""
    return own_column(name) == name and name not in target.columns


def with_manifest(answers: pd.DataFrame, manifest: pd.DataFrame, target: Target) -> pd.DataFrame:
    """The rows side by side: `path`, the answers, the manifest's other columns, and the details last."""
    known = manifest.rename(columns=lambda name: name if is_users_column(name, target) else f"table_{name}")
    table = pd.concat([known.reset_index(drop=True), answers.reset_index(drop=True)], axis=1)
    first = [name for name in answer_columns(target) if name in table]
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
    """Or its findings."""
    return list(target_of_table(table.columns).names)


def has_findings(table: pd.DataFrame) -> bool:
    return target_of_table(table.columns).are_findings


def probabilities_of(table: pd.DataFrame, prefix: str = "p_") -> np.ndarray:
    return table[[prefix + name for name in classes_of(table)]].to_numpy(np.float32, copy=True)


def labels_of(table: pd.DataFrame, column: str = "label") -> np.ndarray:
    """Each row's class as a number, and -1 for one that the model does not know."""
    if column == "prediction" and column not in table:
        return probabilities_of(table).argmax(1)
    if column not in table:
        raise ValueError(f"Scores need the true classes. Add a column {column} to the predictions.")
    return pd.Index(classes_of(table)).get_indexer(table[column].astype(str)).astype(np.int64)


def _is_scorable(table: pd.DataFrame) -> np.ndarray:
    return (labels_of(table) >= 0) & np.isfinite(probabilities_of(table)).all(1)


def question_tables(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each question, the rows that can be scored, as a table of classes. The index is their place in `table`."""
    target = target_of_table(table.columns)
    if target.are_findings and not any(MARK + name in table for name in target.names):
        raise ValueError(f"Scores need the true findings. Add a column {MARK}NAME for each to the predictions.")
    tables = target.split_table(table.reset_index(drop=True))
    return {name: own[_is_scorable(own)] for name, own in tables.items()}


def scorable(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that have an answer, and a label that the model knows."""
    rows = table.iloc[np.unique(np.concatenate([own.index for own in question_tables(table).values()]))]
    if rows.empty:
        raise ValueError(f"No image has one of the model's classes as its label: {', '.join(classes_of(table))}.")
    return rows


def against_rest(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each class or finding, the rows that can be scored: `p`, `is_true`, `is_called` and `unit`."""
    units, contrasts = independent_units(table), {}
    for finding, own in question_tables(table).items():
        true, predicted = labels_of(own), labels_of(own, "prediction")
        for k, name in enumerate(classes_of(own)):
            if not finding or name == PRESENT:
                columns = {"p": own[f"p_{name}"].astype(float), "is_true": true == k, "is_called": predicted == k}
                contrasts[finding or name] = pd.DataFrame(columns | {"unit": units[own.index]})
    return contrasts


def decisions_of(table: pd.DataFrame) -> np.ndarray:
    """[rows, questions]."""
    tables = target_of_table(table.columns).split_table(table).values()
    return np.stack([labels_of(own, "prediction") for own in tables], 1)


def ood_scores(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Higher is stranger."""
    target = target_of_table(table.columns)
    questions = target.split_table(table).values()
    scores = {
        "max_probability": np.mean([1 - probabilities_of(own).max(1) for own in questions], 0),
        "entropy": table["aleatoric"] + table["epistemic"],
        "mutual_information": table["epistemic"],
        **{name: table[f"ood_{name}"] for name in SCORE_COLUMNS if f"ood_{name}" in table},
        "default": table["ood_score"],
    }
    if "paper_epistemic" in table and not target.are_findings:
        scores["paper_max_probability"] = 1 - probabilities_of(table, "paper_p_").max(1)
        scores["paper_entropy"] = table["paper_aleatoric"] + table["paper_epistemic"]
        scores["paper_mutual_information"] = table["paper_epistemic"]
    return {name: np.asarray(values) for name, values in scores.items() if np.isfinite(values).all()}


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
