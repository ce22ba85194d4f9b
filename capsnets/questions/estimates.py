"""A model's answers where the answer is a number, and their scores.

An estimate is a logistic distribution: its centre is the value, and its scale the spread. Its tails are heavier than
a Gaussian's, so that one wrong label does not steer a fit.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from capsnets.questions.answers import Answers
from capsnets.questions.scorer import Replicates, Scorer

LOW, HIGH, SPREAD, BASELINE = "prediction_low", "prediction_high", "spread", "baseline"
DEVIATION = math.pi / math.sqrt(3)  # of a logistic distribution whose spread is one
_IMPLAUSIBLE = 0.002  # A label is suspect if so few of the estimate's values lie farther out.


def negative_log_likelihood(errors: Tensor, log_spread: Tensor) -> Tensor:
    scaled = errors * (-log_spread).exp()
    return torch.logaddexp(scaled / 2, -scaled / 2) * 2 + log_spread


def numbers_in(cells: pd.Series) -> np.ndarray:
    return np.asarray(pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan, copy=True))


class Estimates(Answers):
    """The table has `prediction` and `label`. A user's own table may lack all the other columns."""

    severity = "absolute_error"

    def column(self, title: str, default: float = math.nan) -> np.ndarray:
        return numbers_in(self.table[title]) if title in self.table else np.full(len(self.table), default)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.column("label")

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.column("prediction")

    @cached_property
    def probabilities(self) -> np.ndarray:
        return np.stack([self.predicted, self.column(SPREAD, 1)], 1).astype(np.float32)

    @property
    def errors(self) -> np.ndarray:
        return np.asarray(self.predicted - self.labels)

    @property
    def widths(self) -> np.ndarray:
        return np.asarray(self.column(HIGH) - self.column(LOW))

    @property
    def is_covered(self) -> np.ndarray:
        """The ends have single precision, so the labels are compared in that too."""
        labels, low, high = (part.astype(np.float32) for part in (self.labels, self.column(LOW), self.column(HIGH)))
        return np.asarray((low <= labels) & (labels <= high))

    @property
    def baseline(self) -> np.ndarray:
        """This is the mean that the model knew of. A table that does not say so gets the mean of its own labels."""
        known = self.column(BASELINE)
        return np.where(np.isnan(known), self.labels.mean(), known)

    @property
    def confidence(self) -> np.ndarray:
        return np.nan_to_num(-self.widths)

    def scorable(self) -> Self:
        is_scorable = np.isfinite(self.errors)
        return self if is_scorable.all() else replace(self, table=self.table[is_scorable])

    def mistakes(self) -> pd.DataFrame:
        missed = self.table.assign(absolute_error=np.abs(self.errors))[~self.is_covered]
        missed = missed.sort_values("absolute_error", ascending=False, kind="stable")
        return missed.drop_duplicates("path") if "path" in missed else missed

    def suspects(self) -> pd.DataFrame:
        """Every model and repeat must find a label implausible, and on the same side."""
        below = special.expit(-self.errors / self.column(SPREAD))
        rows = self.table[["path", "label"]].assign(suggested=self.predicted, below=below)
        images = rows.groupby(["path", "label"], as_index=False, sort=False).mean()
        images["label_probability"] = 2 * np.minimum(images["below"], 1 - images["below"])
        return images[images["label_probability"] < _IMPLAUSIBLE].drop(columns="below")


class EstimateScorer(Scorer):
    def __init__(self, estimates: Estimates, means: Mapping[str, np.ndarray]) -> None:
        self.rows, self.errors = len(estimates.table), estimates.errors
        self.centred = estimates.labels - estimates.labels.mean()
        self.of_baseline = estimates.baseline - estimates.labels
        self.means = dict(means)
        if LOW in estimates.table:
            self.means |= {"coverage": estimates.is_covered.astype(float), "interval_width": estimates.widths}

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, weights: np.ndarray) -> Replicates:
        shares = weights / weights.sum(0, dtype=float)
        squared, variance = np.square(self.errors) @ shares, np.square(self.centred) @ shares
        variance -= np.square(self.centred @ shares)
        scores = {
            "mae": np.abs(self.errors) @ shares,
            "rmse": np.sqrt(squared),
            "r2": np.where(variance > 0, 1 - squared / variance, np.nan),
            "bias": self.errors @ shares,
            "baseline_mae": np.abs(self.of_baseline) @ shares,
            "baseline_rmse": np.sqrt(np.square(self.of_baseline) @ shares),
        }
        scores["mae_gain"] = scores["baseline_mae"] - scores["mae"]
        return scores | {name: values @ shares for name, values in self.means.items()}
