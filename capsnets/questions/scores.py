"""The scores of one question's answers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from capsnets.questions.answers import Answers
from capsnets.questions.scorer import Metrics, Scorer

LEAST_CASES = 5  # A finding is scored if so many patients have it, and so many lack it.


def referred_share(table: pd.DataFrame) -> dict[str, np.ndarray]:
    return {"referred": table["refer"].to_numpy(float)} if "refer" in table else {}


def scorer_of(answers: Answers, ranks: Sequence[int] | None = None, ranked: np.ndarray | None = None) -> Scorer:
    means, true = referred_share(answers.table), answers.labels
    if "prediction_set" in answers.table:
        means["coverage"] = answers.members()[np.arange(len(true)), true]
    return Scorer(answers.probabilities, true, answers.classes, answers.predicted, ranks, means, ranked)


def effective_patients(units: np.ndarray) -> float:
    """Returns Kish's count, which is the number of patients unless some have more rows than others."""
    return len(units) ** 2 / max(1.0, float(np.square(np.bincount(units)).sum()))


def patients_behind(answers: Answers, ranks: Sequence[int] | None) -> Metrics:
    """Returns for each score the n such that one more patient can move it by about 1/n. `accuracy` is for all means."""
    true, predicted, units = answers.labels, answers.predicted, answers.units
    behind = {"accuracy": effective_patients(units)}
    present = []
    for k, name in enumerate(answers.classes):
        rows = {"sensitivity": true == k, "specificity": true != k, "ppv": predicted == k, "npv": predicted != k}
        counts = {score: effective_patients(units[chosen]) for score, chosen in rows.items()}
        counts["auroc"] = min(counts["sensitivity"], counts["specificity"])
        counts["aupr"] = counts["sensitivity"]
        behind |= {f"{score}/{name}": count for score, count in counts.items()}
        if counts["sensitivity"]:
            present.append((counts["sensitivity"], counts["specificity"], counts["ppv"]))
    (rarest, _, _), *others = sorted(present)
    behind["balanced_accuracy"] = behind["macro_aupr"] = len(present) * rarest
    behind["macro_f1"] = len(present) * min(ill + called for ill, _, called in present) / 2
    behind["macro_auroc"] = len(present) / (1 / rarest + sum(1 / rest for _, rest, _ in others))
    if ranks is not None:
        first, second = np.array(ranks)[true], np.array(ranks)[predicted]
        by_chance = first.var() + second.var() + (first.mean() - second.mean()) ** 2
        behind["quadratic_kappa"] = behind["accuracy"] * by_chance / max(ranks) ** 2
    return behind


def largest_loss(answers: Answers) -> float:
    """NLL has no worst value. This is the largest seen or, if that is more, the loss of a typical mistake."""
    losses = -np.log(answers.probabilities.clip(1e-30))
    seen = losses[np.arange(len(losses)), answers.labels].max()
    return float(max(seen, np.sort(losses, 1)[:, 1].mean()))


def doubt_means(table: pd.DataFrame) -> Metrics:
    columns = {"aleatoric": "aleatoric", "epistemic": "epistemic", "variance": "ood_variance"}
    columns |= {"flagged": "ood", "referred": "refer"}
    columns |= {name: name for name in ("confidence", "paper_confidence", "paper_aleatoric", "paper_epistemic")}
    return {name: float(table[column].astype(float).mean()) for name, column in columns.items() if column in table}


def referral_scores(answers: Answers) -> Metrics:
    if "refer" not in answers.table:
        return {}
    is_right, is_referred = pd.Series(answers.labels == answers.predicted), answers.table["refer"].to_numpy(bool)
    return {
        "accuracy_not_referred": float(is_right[~is_referred].mean()),
        "errors_referred": float(pd.Series(is_referred)[~is_right].mean()),
    }


def set_scores(answers: Answers, column: str = "prediction_set") -> Metrics:
    members, labels = answers.members(column), answers.labels
    covered = pd.Series(members[np.arange(len(labels)), labels])
    sizes = members.sum(1)
    return {
        "coverage": float(covered.mean()),
        "worst_class_coverage": float(covered.groupby(labels).mean().min()),
        "singletons": float((sizes == 1).mean()),
        "empty": float((sizes == 0).mean()),
        "set_size": float(sizes.mean()),
    }


def risk_curve(answers: Answers) -> np.ndarray:
    """Returns the error rate among the n most confident images, for each n. Tied images share their errors."""
    errors = pd.Series(answers.predicted != answers.labels).groupby(answers.confidence).transform("mean").to_numpy()
    return errors[np.argsort(-answers.confidence)].cumsum() / np.arange(1, len(errors) + 1)
