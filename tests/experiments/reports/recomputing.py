"""Every score again, from the CSV files alone. Nothing here imports the product."""

import math

import numpy as np
import pandas as pd
from scipy import optimize, special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

TEXTS = "label", "prediction", "group", "fold", "prediction_set", "marginal_set", "per_class_set", "reason"


def read(path):
    return pd.read_csv(path, dtype=dict.fromkeys(TEXTS, str)) if path.exists() else None


def names_in(table):
    return [title[2:] for title in table if title.startswith("p_")]


def has_findings(table):
    return f"label_{names_in(table)[0]}" in table


def patients(table):
    return table["group"].fillna(table["path"])


def scorable(table):
    return table if has_findings(table) else table[table["label"].isin(names_in(table))]


def against_rest(table, name):
    """Returns the truth, the call and the probability."""
    if has_findings(table):
        table = table[table[f"label_{name}"].notna()]
        return table[f"label_{name}"] == 1, table[f"prediction_{name}"] == 1, table[f"p_{name}"]
    if name.endswith(" or worse"):
        worse = names_in(table)[names_in(table).index(name.removesuffix(" or worse")) :]
        p = table[[f"p_{grade}" for grade in worse]].sum(axis=1)
        return table["label"].isin(worse), table["prediction"].isin(worse), p
    return table["label"] == name, table["prediction"] == name, table[f"p_{name}"]


def fewest_patients(table, *sides):
    return min(patients(table)[side.index][side].nunique() for side in sides)


def scored_names(table):
    truths = {name: against_rest(table, name)[0] for name in names_in(table)}
    return [
        name for name, true in truths.items() if not has_findings(table) or fewest_patients(table, true, ~true) >= 5
    ]


def _line(table, name, title):
    true, _, p = against_rest(table, name)
    z = special.logit(p.clip(1e-6, 1 - 1e-6))
    if fewest_patients(table, true, ~true) < 5:
        return math.nan
    if title == "Calibration intercept":
        return optimize.brentq(lambda shift: (special.expit(z + shift) - true).sum(), -50, 50)
    if z[true].min() >= z[~true].max() or z[~true].min() >= z[true].max():
        return math.nan
    return LogisticRegression(C=1e12, solver="newton-cg", tol=1e-10).fit(z.to_frame(), true).coef_[0, 0]


def of_name(table, name, title):
    true, called, p = against_rest(table, name)
    rates = {"zero_division": np.nan}
    scores = {
        "Sensitivity": lambda: metrics.recall_score(true, called, **rates),
        "Specificity": lambda: metrics.recall_score(~true, ~called, **rates),
        "PPV": lambda: metrics.precision_score(true, called, **rates),
        "NPV": lambda: metrics.precision_score(~true, ~called, **rates),
        "AUROC": lambda: metrics.roc_auc_score(true, p),
        "Average precision": lambda: metrics.average_precision_score(true, p),
        "Calibration slope": lambda: _line(table, name, title),
        "Calibration intercept": lambda: _line(table, name, title),
        "Referred": lambda: table[f"refer_{name}"][true.index].mean(),
        "Errors that were referred": lambda: table[f"refer_{name}"][true.index][true != called].mean(),
    }
    return scores[title]() if name.removesuffix(" or worse") in scored_names(table) else math.nan


def questions(table, prefix="p_", sets="prediction_set"):
    """Yields the labels and the calls as numbers, the probabilities of all answers, and the sets' members."""
    if not has_findings(table):
        names = names_in(table)
        true, called = (table[title].map(names.index).to_numpy() for title in ("label", "prediction"))
        members = np.array([np.isin(names, cell.split("|")) for cell in table[sets].fillna("")])
        yield true, called, table[[prefix + name for name in names]].to_numpy(), members
        return
    for name in scored_names(table):
        true, called, p = against_rest(table, name)
        cells = table[f"set_{name}"][true.index].fillna("")
        members = np.array([np.isin(["absent", "present"], cell.split("|")) for cell in cells])
        yield true.to_numpy(int), called.to_numpy(int), np.stack([1 - p, p], 1), members


def _ece(true, p):
    gaps = pd.Series(p.max(1) - (p.argmax(1) == true))
    return gaps.groupby(np.minimum(p.max(1) * 15, 14).astype(int)).sum().abs().sum() / len(true)


def of_all(table, title, prefix="p_", sets="prediction_set"):
    kind, _, name = title.partition(" for ")
    if name:
        return of_name(table, name, kind)
    of_rows = {
        "Images": lambda: len(table),
        "Samples": lambda: len(table),
        "Groups": lambda: patients(table).nunique(),
        "Referred": lambda: table["refer"].mean(),
        "Referred to a person": lambda: table["refer"].mean(),
        "Flagged as OOD": lambda: table["ood"].mean(),
        "Accuracy where not referred": lambda: (table["label"] == table["prediction"])[~table["refer"]].mean(),
        "Macro AUROC": lambda: np.mean([of_name(table, name, "AUROC") for name in scored_names(table)]),
        "Mean average precision": lambda: np.mean(
            [of_name(table, name, "Average precision") for name in scored_names(table)]
        ),
    }
    if title in of_rows:
        return of_rows[title]()

    def of_question(true, called, p, members):
        covered, answers = members[np.arange(len(true)), true], list(range(p.shape[1]))
        p = p / p.sum(1, keepdims=True)
        brier = metrics.mean_squared_error(np.eye(len(answers))[true], p) * (1 if has_findings(table) else len(answers))
        return {
            "Accuracy": lambda: metrics.accuracy_score(true, called),
            "Balanced accuracy": lambda: metrics.balanced_accuracy_score(true, called),
            "Macro F1": lambda: metrics.f1_score(true, called, average="binary" if has_findings(table) else "macro"),
            "Quadratic kappa": lambda: metrics.cohen_kappa_score(true, called, weights="quadratic"),
            "Mean error in grades": lambda: metrics.mean_absolute_error(true, called),
            "Within one grade": lambda: (abs(true - called) <= 1).mean(),
            "NLL": lambda: metrics.log_loss(true, p, labels=answers),
            "Brier": lambda: brier,
            "Brier score": lambda: brier,
            "ECE": lambda: _ece(true, p),
            "Coverage": covered.mean,
            "Coverage of sets": covered.mean,
            "Coverage of ranges": covered.mean,
            "Worst class": lambda: pd.Series(covered).groupby(true).mean().min(),
            "Single class": lambda: (members.sum(1) == 1).mean(),
            "Mean size": lambda: members.sum(1).mean(),
        }[title]()

    return np.mean([of_question(*question) for question in questions(table, prefix, sets)])


def after_review(table, share):
    def kept(certainty):
        """Every answer that ties with the last reviewed one is reviewed in part."""
        is_kept = pd.Series(np.arange(len(certainty)) >= int(share * len(certainty)), certainty.sort_values().index)
        return is_kept.groupby(certainty).transform("mean")[certainty.index]

    if not has_findings(table):
        return metrics.accuracy_score(table["label"], table["prediction"], sample_weight=kept(table["confidence"]))
    scores = []
    for name in scored_names(table):
        true, called, p = against_rest(table, name)
        weights = kept((special.logit(p) - special.logit(table[f"threshold_{name}"][p.index])).abs())
        scores += [
            metrics.recall_score(true, called, pos_label=side, sample_weight=weights, zero_division=np.nan)
            for side in (False, True)
        ]
    return np.mean(scores)
