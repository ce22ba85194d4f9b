"""One answer for each patient, from the answers for their samples.

The samples' log-probabilities are averaged. Several samples know more than one, so the mean's distance from the prior
is stretched by a power of their number, which is fitted on held-out patients: 0 if they are as good as copies, and 1 if
they are independent. Sets, thresholds and a risk are then calibrated on those patients, as they are on samples.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.predictions import Predictions, is_manifests_column
from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut
from capsnets.uncertainty.flattening import flatten
from capsnets.uncertainty.questions import Question, known_with_flags
from capsnets.uncertainty.tabulate import UNREADABLE, decisions

LEAST_SHARE_ALIKE = 0.8  # of the patients with several samples must have one label, or the label is not a patient's
_POWERS = torch.linspace(0, 1, 21)
_POWER_DEVIATION = 0.5  # of its prior, which holds it back where no held-out patient is misclassified


def _means(values: Tensor, places: Tensor) -> Tensor:
    totals = values.new_zeros(int(places.max()) + 1, *values.shape[1:]).index_add_(0, places, values)
    return totals / places.bincount().view(-1, *[1] * (values.ndim - 1))


class GroupPooling(NamedTuple):
    log_prior: Tensor
    power: float = 0.0

    def __call__(self, probabilities: Tensor, places: Tensor) -> Tensor:
        """`places` numbers each sample's group, from 0."""
        evidence = _means(probabilities.double().clamp_min(1e-12).log(), places) - self.log_prior
        return (self.log_prior + evidence * places.bincount()[:, None] ** self.power).softmax(1).float()

    def of_held_out(self, answers: HeldOut) -> HeldOut:
        """The groups that have one label, in the order of their numbers."""
        if answers.groups is None or not len(answers.labels):
            return answers
        groups, places = answers.groups.unique(return_inverse=True)
        labels = _means(answers.labels.double(), places)
        kept = _means((answers.labels - labels[places]).abs(), places) < 1e-9
        ood = None if answers.ood is None else (_means(answers.ood.double(), places) >= 0.5)[kept]
        return HeldOut(self(answers.probabilities, places)[kept], labels[kept].round().long(), groups[kept], ood)


def _fit_pooling(calibration: Calibration, classes: int) -> GroupPooling:
    """On the validation patients, or on a study's folds. The calibration patients are left for the sets."""
    answers = calibration.out_of_fold
    if answers is None:
        known, rows = calibration.known, slice(len(calibration.known.labels) - len(calibration.conformal.labels))
        answers = HeldOut(
            known.probabilities[rows], known.labels[rows], None if known.groups is None else known.groups[rows]
        )
    counts = answers.labels.bincount(minlength=classes) + 1.0
    poolings = [GroupPooling((counts / counts.sum()).log(), power) for power in _POWERS.tolist()]

    def cost(pooling: GroupPooling) -> float:
        nll = -(1 - ConformalScores.of(pooling.of_held_out(answers)).scores).clamp_min(1e-7).log().sum()
        return float(nll) + (pooling.power / _POWER_DEVIATION) ** 2 / 2

    return min(poolings, key=cost)


def for_groups(question: Question) -> tuple[GroupPooling, Question]:
    calibration, folds = question.calibration, question.calibration.out_of_fold
    pooling = _fit_pooling(calibration, len(question.answers))
    conformal = calibration.conformal
    if conformal.groups is not None and conformal.probabilities is not None:
        conformal = ConformalScores.of(pooling.of_held_out(conformal.answers))
    known, operating = map(pooling.of_held_out, (known_with_flags(calibration), calibration.operating))
    if not len(known.labels) or len(operating.labels.unique()) < len(calibration.operating.labels.unique()):
        return pooling, question._replace(unit="patient")  # too few have one label, so the samples stand in
    parts = {"conformal": conformal, "known": known, "operating": operating}
    grouped = replace(calibration, **parts, out_of_fold=folds and pooling.of_held_out(folds))  # type: ignore[arg-type]
    return pooling, question.with_calibration(grouped)._replace(unit="patient")


def _share_alike(groups: np.ndarray, labels: np.ndarray) -> float:
    """Of the groups with several samples. It is 1 if there are none."""
    rows = pd.DataFrame({"group": groups, "label": labels}).groupby("group")["label"].agg(["size", "nunique"])
    return float((rows["nunique"][rows["size"] > 1] == 1).mean()) if (rows["size"] > 1).any() else 1.0


def has_group_answers(model: CalibratedModel, table: pd.DataFrame, is_labelled: bool = True) -> bool:
    """Whether patients have several samples, and one label. Without labels, the held-out patients say."""
    if "group" not in table or not (named := table[table["group"] != ""])["group"].duplicated().any():
        return False
    if is_labelled:
        return _share_alike(named["group"].to_numpy(), named["label"].to_numpy()) >= LEAST_SHARE_ALIKE
    known = model.calibration.out_of_fold or model.calibration.known
    if known.groups is None:
        return True
    labels = known.labels.clamp_min(0).unique(dim=0, return_inverse=True)[1]
    return _share_alike(known.groups.numpy(), labels.numpy()) >= LEAST_SHARE_ALIKE


def _shared(rows: pd.api.typing.DataFrameGroupBy, titles: Sequence[str]) -> pd.DataFrame:
    """Each column's value where a patient's samples agree on it."""
    return rows[list(titles)].first().astype(object).where(rows[list(titles)].nunique() == 1, "")


def answer_groups(model: CalibratedModel, predictions: Predictions) -> Predictions:
    """Returns a row for each group. A sample with no group is one by itself."""
    target = model.target
    table = predictions.table.sort_values("path", kind="stable", ignore_index=True)
    keys = table["group"].where(table["group"] != "", pd.Series(range(len(table)), dtype=object))
    numbers = pd.Series(pd.factorize(keys)[0])
    rows = table.groupby(numbers)
    facts = rows[["group", "path"]].first().assign(samples=rows.size())
    is_read = np.isfinite(predictions.with_table(table).probabilities).all(1)
    if not is_read.any():
        return Predictions(target, facts.assign(refer=True, reason=UNREADABLE))
    read = table[is_read].astype({"ood": float, "familiarity": float}).groupby(numbers[is_read])
    places, ood = torch.tensor(read.ngroup().to_numpy()), torch.tensor((read["ood"].mean() >= 0.5).to_numpy())
    familiarity = torch.tensor(read["familiarity"].mean().to_numpy(np.float32))
    if model.calibration.options.is_earlier:  # The samples' probabilities are flattened already.
        familiarity = torch.ones_like(familiarity)
    parts = []
    of_samples = predictions.with_table(table[is_read]).answers.values()
    for answers, (pooling, question) in zip(of_samples, map(for_groups, model.questions), strict=True):
        probabilities = pooling(torch.from_numpy(answers.probabilities), places)
        flattened = flatten(probabilities, familiarity, question.calibration.prevalence)
        epistemic = answers.table["epistemic"].groupby(places.numpy()).mean()
        parts.append(decisions(question, probabilities, flattened, ood).assign(epistemic=epistemic))
    joined = target.join_tables(parts).set_axis(read.size().index).assign(ood_score=read["ood_score"].median())
    joined = joined.reindex(facts.index)
    is_whole = pd.Series(is_read).groupby(numbers).all()
    joined["refer"] = joined["refer"].where(is_whole, True).astype(bool)
    joined["reason"] = joined["reason"].astype(object).where(is_whole, UNREADABLE)
    titles = [title for title in table if title not in facts and is_manifests_column(title, target)]
    shared = _shared(rows, titles)
    if "copies" in table:  # it ties patients together in the statistics
        shared["copies"] = rows["copies"].max()
    kept = [title for title in shared if title in ("label", *target.label_columns) or (shared[title] != "").any()]
    return Predictions(target, pd.concat([facts, joined, shared[kept]], axis=1).reset_index(drop=True))
