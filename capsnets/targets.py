"""What is predicted: one of several classes, or any of several findings.

A target is a list of questions, each with one right answer. Classes are one question, and each finding is one, with
the answers absent and present. Losses, calibration, decisions and scores are written once, for a question.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from capsnets import losses
from datamodules.columns import MARK, NO_FINDING

if TYPE_CHECKING:
    from capsnets.models import Classifier
    from datamodules.load.module import ImageDataModule

ANSWERS = ABSENT, PRESENT = "absent", "present"
OF_A_FINDING = "p_", "prediction_", "threshold_", "set_", "refer_", "epistemic_"  # before its name, its columns
_AVERAGED = "confidence", "aleatoric", "epistemic", "paper_confidence", "paper_aleatoric", "paper_epistemic"
_OF_ONE_QUESTION = "threshold", "marginal_set", "per_class_set"
_OF_AN_ANSWER = "p_", "paper_p_", "uncalibrated_"
DOUBTFUL_FINDING = "a finding is in doubt"


@dataclass(frozen=True)
class Target:
    """One of several classes. Labels are [samples], and -1 is a class that the model does not know."""

    names: Sequence[str]
    are_findings = False
    title = "Class"

    @property
    def questions(self) -> dict[str, Sequence[str]]:
        """The answers to each."""
        return {"": self.names}

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        """From [..., names] to [..., answers] for each question."""
        return [logits]

    def split_labels(self, labels: Tensor) -> list[Tensor]:
        return [labels]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(1e-30).log()

    def log_odds(self, logits: Tensor) -> Tensor:
        """Of each name against its alternatives."""
        is_own = torch.eye(len(self.names), dtype=torch.bool, device=logits.device)
        return logits - logits[..., None, :].masked_fill(is_own, -torch.inf).logsumexp(-1)

    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        """For each sample. `weights` are those of `nll`, `spread` and `margin`."""
        terms = {
            "nll": lambda: losses.nll_loss(logits, labels),
            "spread": lambda: losses.spread_loss(activations, labels, margin),
            "margin": lambda: losses.margin_loss(activations, labels),
        }
        first, *others = (weight * terms[name]() for name, weight in weights.items() if weight)
        return sum(others, first)

    def class_weights(self, labels: Tensor, imbalance: float, by_frequency: bool) -> Tensor:
        """With a mean of one over the samples."""
        counts = labels.bincount(minlength=len(self.names))
        if by_frequency:
            return counts.sum() / (len(counts) * counts)
        weights = (counts.max() / (imbalance * counts.clamp_min(1))).clamp_min(1)
        return weights * counts.sum() / (weights * counts).sum()

    def weighted(self, weights: Tensor | None, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits that the loss is of, and the weight of each of its terms."""
        return logits, None if weights is None else weights[labels]

    def describe(self, label: Tensor) -> str:
        return self.names[int(label)]

    def split_table(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """For each question, a predictions table with its answers as the classes."""
        return {"": table}

    def join_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        return tables[0]

    @property
    def columns(self) -> list[str]:
        """Those of the predictions that are particular to this target."""
        return [f"p_{name}" for name in self.names]

    def leading(self, table: pd.DataFrame) -> np.ndarray:
        """For each row of predictions, the place of the name that an explanation is of unless another is asked for."""
        return pd.Index(self.names).get_indexer(table["prediction"])


class Findings(Target):
    """Any of several findings. Labels are [samples, findings]: 1 for present, 0 for absent, -1 for no label."""

    are_findings = True
    title = "Finding"

    @property
    def questions(self) -> dict[str, Sequence[str]]:
        return dict.fromkeys(self.names, ANSWERS)

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [nn.functional.pad(logits[..., at : at + 1], (1, 0)) for at in range(len(self.names))]

    def split_labels(self, labels: Tensor) -> list[Tensor]:
        return list(labels.unbind(1))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(1e-30).log() - (1 - probabilities).clamp_min(1e-7).log()

    def log_odds(self, logits: Tensor) -> Tensor:
        return logits

    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        """[samples, findings], and zero where there is no label."""
        pairs = nn.functional.pad(logits.reshape(-1, 1), (1, 0))
        each = super().losses(weights, pairs, pairs.softmax(-1), labels.flatten().clamp_min(0), margin)
        return each.view_as(labels) * (labels >= 0)

    def class_weights(self, labels: Tensor, imbalance: float, by_frequency: bool) -> Tensor:
        """Of each finding's positive samples."""
        ratios = (labels == 0).sum(0).clamp_min(1) / (labels == 1).sum(0).clamp_min(1)
        return ratios if by_frequency else (ratios / imbalance).clamp_min(1)

    def weighted(self, weights: Tensor | None, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss sees the odds that the weights imply, so that the model's own stay those of the data."""
        return (logits, None) if weights is None else (logits + weights.log(), torch.where(labels > 0, weights, 1))

    def describe(self, label: Tensor) -> str:
        return self._texts(label[None].numpy() > 0)[0]

    def _texts(self, is_present: np.ndarray) -> list[str]:
        names = np.array(self.names, object)
        return ["|".join(names[row]) or NO_FINDING for row in is_present]

    def _question(self, table: pd.DataFrame, name: str) -> pd.DataFrame:
        p = table[f"p_{name}"].astype(np.float32)
        is_called = _numbers(table[f"prediction_{name}"]) > 0 if f"prediction_{name}" in table else p >= 0.5
        columns: dict[str, Any] = {f"p_{ABSENT}": 1 - p, f"p_{PRESENT}": p, "confidence": p.where(is_called, 1 - p)}
        columns["prediction"] = is_called.map(dict(zip((False, True), ANSWERS, strict=True)))
        marks = _numbers(table[MARK + name]) if MARK + name in table else p * np.nan
        columns["label"] = marks.map(dict(enumerate(ANSWERS))).fillna("")
        for column, prefix in (
            ("threshold", "threshold_"),
            ("prediction_set", "set_"),
            ("refer", "refer_"),
            ("epistemic", "epistemic_"),
        ):
            columns |= {column: table[prefix + name]} if prefix + name in table else {}
        if "reason" in table and "refer" in columns:
            columns["reason"] = table["reason"].astype(object).where(columns["refer"], None)
        return table.drop(columns=[*self.columns, "prediction_set", "refer"], errors="ignore").assign(**columns)

    def split_table(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        return {name: self._question(table, name) for name in self.names}

    def join_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        def each(column: str) -> pd.DataFrame:
            return pd.concat([table[column] for table in tables], axis=1, keys=self.names)

        first = tables[0]
        is_called, sets, refer = each("prediction") == PRESENT, each("prediction_set"), each("refer")
        reasons = each("reason").astype(object).where(refer, None).bfill(axis=1).iloc[:, 0]
        is_about_a_finding = reasons.fillna("").astype(str).str.startswith("several")
        shared = {name: each(name).mean(axis=1) for name in _AVERAGED if name in first} | {
            "prediction": self._texts(is_called.to_numpy()),
            "prediction_set": self._texts(sets.map(lambda members: PRESENT in members).to_numpy()),
            "refer": refer.any(axis=1),
            "reason": reasons.mask(is_about_a_finding, DOUBTFUL_FINDING),
        }
        if MARK + self.names[0] in first:
            shared["label"] = self._texts(np.stack([_numbers(first[MARK + name]) > 0 for name in self.names], 1))
        own = each(f"p_{PRESENT}"), is_called.astype("Int8"), each("threshold"), sets, refer, each("epistemic")
        gone = [*_OF_ONE_QUESTION, *(prefix + answer for prefix in _OF_AN_ANSWER for answer in ANSWERS)]
        parts = (part.add_prefix(prefix) for prefix, part in zip(OF_A_FINDING, own, strict=True))
        return pd.concat([first.drop(columns=gone, errors="ignore").assign(**shared), *parts], axis=1)

    @property
    def columns(self) -> list[str]:
        return [prefix + name for prefix in OF_A_FINDING for name in self.names]

    def leading(self, table: pd.DataFrame) -> np.ndarray:
        """The most probable of the findings that are predicted, or of all if none is."""
        merits = [table[f"p_{name}"] + table[f"prediction_{name}"] for name in self.names]
        return np.argmax([own.to_numpy(float, na_value=0) for own in merits], 0)


def _numbers(column: pd.Series) -> pd.Series:
    return pd.to_numeric(column, errors="coerce").astype(float)


def target_of(model: "Classifier") -> Target:
    return (Findings if model.sample_head and model.sample_head.has_findings else Target)(model.classes)


def target_of_data(data: "ImageDataModule") -> Target:
    return (Findings if data.has_findings else Target)(data.classes)


def target_of_table(titles: Sequence[Any] | pd.Index) -> Target:
    """From the columns of predictions."""
    names = [name[2:] for name in titles if isinstance(name, str) and name.startswith("p_")]
    if len(names) < 2:
        raise ValueError("A predictions table needs a column p_NAME with the probability of each class.")
    has_own = (all(prefix + name in titles for name in names) for prefix in ("prediction_", MARK))
    is_marked_class = "prediction" in titles and "prediction_" + names[0] not in titles  # one-hot columns of a user's
    return (Findings if any(has_own) and not is_marked_class else Target)(names)
