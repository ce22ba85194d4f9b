"""One answer for each patient, from the answers for their samples."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from capsnets.predictions import Predictions, is_manifests_column
from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.columns import UNREADABLE

LEAST_SHARE_ALIKE = 0.8  # of the patients with several samples must have one label, or the label is not a patient's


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
    labels = known.labels.where(known.labels != -1, 0).unique(dim=0, return_inverse=True)[1]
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
    of_samples = predictions.with_table(table[is_read]).answers
    joined = model.judge.decide_groups(of_samples, places, familiarity, ood)
    joined = joined.set_axis(read.size().index).assign(ood_score=read["ood_score"].median())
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
