"""A model's answers to one question, as arrays."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

AMBIGUOUS = "several classes are possible"
WIDE_RANGE = "more than two grades are possible"
UNCONFIRMED = "the predicted class is not probable enough"
_SET_MEMBER = re.compile(r'"(?:[^"\\]|\\.)*"|[^|]+')

Point = tuple[int, float]  # the positive class, and the least probability that predicts it
Rule = Point | Tensor | Callable[[Tensor], Tensor] | None  # A tensor has a factor for each class's probability.


def format_sets(members: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Joins each row's names by `|`. One that holds a `|` or a quote is written as a JSON string."""
    names = np.array([json.dumps(c, ensure_ascii=False) if {"|", '"'} & set(c) else c for c in classes], dtype=object)
    return ["|".join(names[row]) for row in members]


def parse_set(text: str) -> list[str]:
    return [json.loads(name) if name.startswith('"') else name for name in _SET_MEMBER.findall(text)]


def decide(probabilities: Tensor, rule: Rule) -> Tensor:
    """Takes the most probable class, after any factors; at an operating point, the positive one if it is reached."""
    if callable(rule):
        return rule(probabilities)
    if not isinstance(rule, tuple):
        return (probabilities if rule is None else probabilities * rule).argmax(1)
    is_positive = torch.arange(probabilities.shape[1]) == rule[0]
    return torch.where(is_positive, torch.where(probabilities >= rule[1], 2.0, -1.0), probabilities).argmax(1)


def describe_decision(row: Mapping[str, Any]) -> str:
    return f"{row['prediction']}, {row['confidence']:.0%}"


@dataclass(frozen=True, eq=False)
class Answers:
    classes: Sequence[str]
    table: pd.DataFrame  # with `p_<class>`, `label` and `prediction`, and indexed by its place in the predictions
    all_units: np.ndarray  # the independent unit of each row of the predictions

    severity: ClassVar[str] = "confidence"  # The worst mistakes have the most in this column.

    @property
    def rows(self) -> np.ndarray:
        return np.asarray(self.table.index)

    @property
    def units(self) -> np.ndarray:
        return self.all_units[self.rows]

    def by_class(self, prefix: str) -> np.ndarray:
        return np.asarray(self.table[[prefix + name for name in self.classes]].to_numpy(np.float32, copy=True))

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.by_class("p_")

    def _numbered(self, column: str) -> np.ndarray:
        return np.asarray(pd.Index(self.classes).get_indexer(self.table[column].astype(str)), np.int64)

    @cached_property
    def labels(self) -> np.ndarray:
        """A class that the model does not know is -1."""
        return self._numbered("label")

    @cached_property
    def predicted(self) -> np.ndarray:
        return self._numbered("prediction") if "prediction" in self.table else self.probabilities.argmax(1)

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.table)), self.predicted]

    def members(self, column: str = "prediction_set") -> np.ndarray:
        """Returns bool [rows, classes]."""
        codes, texts = pd.factorize(self.table[column].fillna(""))
        return np.array([np.isin(self.classes, parse_set(text)) for text in texts])[codes]

    def scorable(self) -> Self:
        """Keeps the rows that have an answer, and a label that the model knows."""
        is_scorable = (self.labels >= 0) & np.isfinite(self.probabilities).all(1)
        return self if is_scorable.all() else replace(self, table=self.table[is_scorable])

    def against_rest(self, label: int) -> pd.DataFrame:
        columns = {"is_true": self.labels == label, "is_called": self.predicted == label, "unit": self.units}
        return pd.DataFrame({"p": self.table[f"p_{self.classes[label]}"].astype(float)} | columns)

    def mistakes(self) -> pd.DataFrame:
        """Returns the wrong rows, the most confident first."""
        wrong = self.table.assign(confidence=self.confidence)[self.predicted != self.labels]
        wrong = wrong.sort_values("confidence", ascending=False, kind="stable")
        return wrong.drop_duplicates("path") if "path" in wrong else wrong

    def suspects(self) -> pd.DataFrame:
        """Returns the images whose label may be wrong."""
        classes = np.array(self.classes, dtype=object)
        images = self.table.groupby(["path", "label"], as_index=False, sort=False)[
            [f"p_{name}" for name in classes]
        ].mean()
        means = replace(self, table=images)
        probabilities, labels = means.probabilities, means.labels
        of_label = probabilities[np.arange(len(images)), labels]
        typical = pd.Series(of_label).groupby(labels).mean().reindex(range(len(classes))).to_numpy()
        leading = probabilities.argmax(1)
        listed = images[["path", "label"]].assign(
            suggested=classes[leading], label_probability=of_label, suggested_probability=probabilities.max(1)
        )
        return listed[(leading != labels) & (probabilities.max(1) >= typical[leading])]

    def decided_at(self, point: Point) -> pd.DataFrame:
        """Returns the table at an operating point. Where the default rule differs, a person should look."""
        predicted, rows = decide(torch.from_numpy(self.probabilities), point).numpy(), np.arange(len(self.table))
        is_changed = predicted != self.predicted
        names = np.array(self.classes, object)[predicted]
        table = self.table.assign(prediction=names, confidence=self.probabilities[rows, predicted])
        if f"paper_p_{self.classes[0]}" in table:
            table["paper_confidence"] = self.by_class("paper_p_")[rows, predicted]
        for column in table.columns.intersection(["prediction_set", "marginal_set", "per_class_set"]):
            members = self.members(column)
            members[rows, predicted] = True
            table[column] = format_sets(members, self.classes)
        table["reason"] = table["reason"].astype(object).mask(is_changed & ~table["refer"], AMBIGUOUS)
        return table.assign(refer=table["refer"] | is_changed, threshold=np.float32(point[1]))


Questions = Mapping[str, Answers]  # A target of one question leaves it unnamed.
