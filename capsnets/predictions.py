"""A model's answers for the samples of a manifest, with their target. predictions.csv is their export."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.formats.tables import read_table
from capsnets.questions.answers import Questions
from capsnets.questions.evidence import Evidence
from capsnets.targets import Target, target_in_titles
from datamodules.ties import tie_rows

_OF_PAPER = "paper_confidence", "paper_aleatoric", "paper_epistemic"
SCORE_COLUMNS = "variance", "evidence", "density", "neighbours"
_OOD_SCORES = "ood_score", *(f"ood_{name}" for name in SCORE_COLUMNS)
_NUMBERS = "confidence", "threshold", "aleatoric", "epistemic", "familiarity", *_OF_PAPER, *_OOD_SCORES
_FLAGS = "ood", "refer"
_TEXTS = "prediction", "prediction_set", "marginal_set", "per_class_set", "error", "reason", "model", "fold", "repeat"
_PER_CLASS = "p_", "paper_p_", "uncalibrated_"


def answer_columns(target: Target) -> list[str]:
    """Returns the columns that every table of predictions starts with."""
    return ["path", *target.answer_columns]


def title_in_predictions(title: str) -> str:
    """A user's column may have the title of one of ours."""
    return f"table_{title}" if title in (*_NUMBERS, *_FLAGS, *_TEXTS) or title.startswith(_PER_CLASS) else title


def is_manifests_column(title: str, target: Target) -> bool:
    return title_in_predictions(title) == title and title not in target.columns


@dataclass(frozen=True, eq=False)
class Predictions:
    """The table has a row for each sample: its answers, and its columns of the manifest."""

    target: Target
    table: pd.DataFrame
    evidence: Evidence | None = None  # what the answers were made of, row by row

    @classmethod
    def of(cls, given: "Predictions | pd.DataFrame") -> "Predictions":
        """Takes a user's own table too, whose target shows only in its titles."""
        return given if isinstance(given, Predictions) else cls(target_in_titles(list(given.columns)), given)

    @classmethod
    def joined(cls, target: Target, answers: pd.DataFrame, samples: pd.DataFrame) -> Self:
        """Sets the answers beside the manifest's samples, row by row. The details come last."""
        renamed = samples.rename(
            columns=lambda title: title if is_manifests_column(title, target) else f"table_{title}"
        )
        table = pd.concat([renamed.reset_index(drop=True), answers.reset_index(drop=True)], axis=1)
        first = [title for title in answer_columns(target) if title in table]
        return cls(target, table[[*first, *(title for title in table if title not in first)]])

    @classmethod
    def read(cls, path: str | Path, target: Target | None = None) -> Self:
        table = read_table(Path(path).expanduser())
        target = target or target_in_titles(list(table.columns))
        for title in table.columns:
            if title in target.columns:
                table[title] = target.typed(title, table[title])
            elif title in _FLAGS:
                table[title] = table[title].str.lower() == "true"
            elif title in _NUMBERS or title.startswith(_PER_CLASS):
                table[title] = table[title].replace("", "nan").astype(np.float32)
        return cls(target, table)

    def __len__(self) -> int:
        return len(self.table)

    def with_table(self, table: pd.DataFrame) -> Self:
        return type(self)(self.target, table)

    @cached_property
    def probabilities(self) -> np.ndarray:
        return np.asarray(self.table.reindex(columns=self.target.probability_columns).to_numpy(np.float32, copy=True))

    @cached_property
    def units(self) -> np.ndarray:
        """Rows share a number if they are tied by a group, by being copies, or by being one image."""
        return tie_rows(len(self), [self.table[title] for title in ("group", "copies", "path") if title in self.table])

    @cached_property
    def answers(self) -> Questions:
        """Each question has all the rows here."""
        tables = self.target.split_table(self.table.reset_index(drop=True))
        return {name: self.target.answers_in(name, table, self.units) for name, table in tables.items()}

    @cached_property
    def questions(self) -> Questions:
        """Each question has the rows that can be scored."""
        if not any(title in self.table for title in self.target.label_columns):
            wanted = f"a column {' and '.join(self.target.label_columns[:2])}"
            raise ValueError(f"Scores need the true {self.target.wording.plural}. Add {wanted} to the predictions.")
        return {name: answers.scorable() for name, answers in self.answers.items()}

    @cached_property
    def scorable(self) -> Self:
        """These rows have an answer, and a label that the model knows."""
        rows = np.unique(np.concatenate([answers.rows for answers in self.questions.values()]))
        if not len(rows):
            raise ValueError(self.target.describe_unscorable())
        return self if len(rows) == len(self) else self.with_table(self.table.iloc[rows])

    @property
    def once(self) -> Self:
        """Each image has its first row here, since a repeat of a study brings no new image."""
        return self.with_table(self.table.drop_duplicates("path"))

    @cached_property
    def contrasts(self) -> dict[str, pd.DataFrame]:
        """Each class or finding stands against the rest, in a table of `p`, `is_true`, `is_called` and `unit`."""
        return self.target.contrasts(self.questions)

    @property
    def labels(self) -> Tensor:
        """These are numbered as in training. A label that is missing, or that the model does not know, is -1."""
        return self.target.join([torch.from_numpy(answers.labels) for answers in self.answers.values()])

    @property
    def decisions(self) -> np.ndarray:
        return np.stack([answers.predicted for answers in self.answers.values()], 1)

    def ood_scores(self) -> dict[str, np.ndarray]:
        """Higher is stranger."""
        table, questions = self.table, self.answers.values()
        scores = {}
        if self.target.has_probabilities:
            scores["max_probability"] = np.mean([1 - answers.probabilities.max(1) for answers in questions], 0)
        scores |= {
            "entropy": table["aleatoric"] + table["epistemic"],
            "mutual_information": table["epistemic"],
            **{name: table[f"ood_{name}"] for name in SCORE_COLUMNS if f"ood_{name}" in table},
            "default": table["ood_score"],
        }
        if (papers := table.filter(regex="^paper_p_")).columns.size:
            scores["paper_max_probability"] = 1 - papers.to_numpy(np.float32).max(1)
            scores["paper_entropy"] = table["paper_aleatoric"] + table["paper_epistemic"]
            scores["paper_mutual_information"] = table["paper_epistemic"]
        return {name: np.asarray(values) for name, values in scores.items() if np.isfinite(values).all()}

    def anonymous(self) -> dict[str, Tensor]:
        """Returns `probabilities`, `labels`, `ood` and numbered `groups` of each image. A checkpoint may hold these."""
        once = self.scorable.once
        arrays = {"probabilities": once.probabilities, "groups": once.units.astype(np.int64)}
        arrays["ood"] = once.table["ood"].to_numpy(bool, copy=True)
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | {"labels": once.labels}


def read_predictions(path: str | Path) -> pd.DataFrame:
    """Read a run's predictions.

    Args:
        path: The file predictions.csv.

    Returns:
        The table. Labels, groups and the user's columns are text.
    """
    return Predictions.read(path).table
