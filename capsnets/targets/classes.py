"""One of several classes. Labels are [samples], and -1 is a class that the model does not know."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from capsnets import losses
from capsnets.questions.answers import AMBIGUOUS, Questions, Rule, decide, describe_decision, parse_set
from capsnets.questions.scaling import Background, Scales, fit_class_scales, fit_temperature
from capsnets.questions.scorer import Metrics, Scorer, basic_scores, prefixed
from capsnets.questions.scores import doubt_means, patients_behind, referral_scores, risk_curve, scorer_of, set_scores
from capsnets.targets.base import Row, SayScore, Target, Wording

_SETS = {"conformal": "prediction_set", "conformal/marginal": "marginal_set", "conformal/per_class": "per_class_set"}
_GRADES = range(3, 8)  # More numbered classes are most likely names, as digits are.
_HEALTHY = re.compile(
    r"(^|[^a-z])(normal|healthy|benign|negative|neg|absent|controls?|clear|uninfected|false|no|non|not|none|without)([^a-z]|$)"
    r"|^(0|n|no[nt]?(tum|cancer|covid|dr|disease|finding|demen|fract).*)$"
)


class Classes(Target):
    kind = label_kind = "classes"
    wording = Wording(
        noun="class",
        plural="classes",
        having="of class",
        task="tell apart",
        scaling="A temperature was",
        flattened_to="uniform distribution",
        scored_for="class against the rest",
        unknown="Those images count as unseen, not as errors.",
        lacking="images of",
        per_name="Each class against the rest.",
    )
    main_scores: ClassVar[Sequence[str]] = "accuracy", "balanced_accuracy", "macro_auroc", "macro_f1", "quadratic_kappa"
    compared_scores: ClassVar[Sequence[str]] = "accuracy", "balanced_accuracy", "macro_auroc", "nll"
    sections = "confusion", "reliability", "sets", "referral"

    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        terms = {
            "nll": lambda: losses.nll_loss(logits, labels),
            "spread": lambda: losses.spread_loss(activations, labels, margin),
            "margin": lambda: losses.margin_loss(activations, labels),
        }
        first, *others = (weight * terms[name]() for name, weight in weights.items() if weight)
        return sum(others, first)

    def regressands(self, labels: Tensor) -> Tensor:
        return (labels[:, None] == torch.arange(len(self.names), device=labels.device)).float()

    def class_weights(self, labels: Tensor, imbalance: float, by_frequency: bool) -> Tensor:
        counts = labels.bincount(minlength=len(self.names))
        if by_frequency:
            return counts.sum() / (len(counts) * counts)
        weights = (counts.max() / (imbalance * counts.clamp_min(1))).clamp_min(1)
        return weights * counts.sum() / (weights * counts).sum()

    def weighted(self, weights: Tensor | None, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        return logits, None if weights is None else weights[labels]

    def describe_weights(self, imbalance: str, by_frequency: bool) -> str:
        rare = f"Rare classes were weighted up to 1/{imbalance} of the commonest."
        return "Classes were weighted by inverse frequency." if by_frequency else rare

    def correct_answers(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.argmax(1) == labels).sum()

    def validation_scores(self, probabilities: Tensor, labels: Tensor) -> Metrics:
        return basic_scores(probabilities, labels, self.names)

    @property
    def questions(self) -> dict[str, Sequence[str]]:
        return {"": self.names}

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [logits]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(1e-30).log()

    def log_odds(self, logits: Tensor) -> Tensor:
        is_own = torch.eye(len(self.names), dtype=torch.bool, device=logits.device)
        return logits - logits[..., None, :].masked_fill(is_own, -torch.inf).logsumexp(-1)

    def join_probabilities(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def clusters(self, labels: Tensor) -> Tensor:
        return labels

    def fit_scales(self, logits: Tensor, labels: Tensor, background: Background) -> tuple[float, Scales | None]:
        if background.is_earlier:
            return fit_temperature(logits, labels), None
        counts = background.labels.bincount(minlength=len(self.names)) + 0.5
        scales = fit_class_scales(logits, labels, counts / counts.sum(), background.class_weights)
        return float(scales.temperatures), scales

    @property
    def label_columns(self) -> list[str]:
        return ["label"]

    def split_table(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        return {"": table}

    def join_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        return tables[0]

    @property
    def columns(self) -> list[str]:
        return self.probability_columns

    def leading(self, table: pd.DataFrame) -> np.ndarray:
        return pd.Index(self.names).get_indexer(table["prediction"])

    def decided_columns(self, probabilities: Tensor, labels: Tensor, rules: Sequence[Rule]) -> dict[str, Any]:
        names = np.array(self.names, object)
        return {"label": names[labels.numpy()], "prediction": names[decide(probabilities, rules[0]).numpy()]}

    def calls(self, row: Row) -> Iterator[tuple[str, bool]]:
        yield row["prediction"], row["refer"]

    def describe_label(self, label: Tensor) -> str:
        return self.names[int(label)]

    def describe_answer(self, row: Row) -> str:
        return describe_decision(row)

    def shown_cells(self, row: Row) -> dict[str, str]:
        cells = {"Prediction": row["prediction"], "Probability": f"{row['confidence']:.1%}"}
        return cells | {"Epistemic": f"{row['epistemic']:.3f}", "Set": ", ".join(parse_set(row["prediction_set"]))}

    def describe_doubt(self, row: Row) -> str:
        possible = " or ".join(parse_set(row["prediction_set"] or ""))
        return f"Referred: {possible if row['reason'] == AMBIGUOUS else row['reason']}"

    def ranks(self, order: Sequence[object] | None) -> list[int] | None:
        """With no order, three to seven classes that are named by numbers are grades."""
        if order is None:
            numbers = pd.to_numeric(pd.Series(self.names), errors="coerce")
            is_graded = len(self.names) in _GRADES and numbers.notna().all()
            return [int(rank) for rank in numbers.argsort().argsort()] if is_graded else None
        grades = [str(name) for name in order]
        if sorted(grades) != sorted(self.names):
            raise ValueError(f"The order of the grades must name each class once: {', '.join(self.names)}.")
        return [grades.index(name) for name in self.names]

    def scorer(
        self, questions: Questions, table: pd.DataFrame, ranks: Sequence[int] | None, ranked: np.ndarray | None
    ) -> Scorer:
        return scorer_of(questions[""], ranks, ranked)

    def patients_behind(self, questions: Questions, units: np.ndarray, ranks: Sequence[int] | None) -> Metrics:
        return patients_behind(questions[""], ranks)

    def further_scores(self, questions: Questions, table: pd.DataFrame, split: str) -> Metrics:
        answers = questions[""]
        scores = {"entropy": float(special.entr(answers.probabilities).sum(1).mean())} | referral_scores(answers)
        scores["aurc"] = float(risk_curve(answers).mean())
        for stage, prefix in ("uncalibrated", "uncalibrated_"), ("paper", "paper_p_"):
            if prefix + self.names[0] in table:
                staged = Scorer(answers.by_class(prefix), answers.labels, self.names).scores()
                scores |= {f"{name}_{stage}": staged[name] for name in ("nll", "ece", "brier")}
        metrics = prefixed(split, scores)
        for prefix, column in _SETS.items():
            metrics |= prefixed(prefix, set_scores(answers, column)) if column in table else {}
        is_unseen = ~table["label"].astype(str).isin([*self.names, ""]) & table["label"].notna()
        for name, rows in table[is_unseen].groupby("label", sort=False):
            doubt = {key: value for key, value in doubt_means(rows).items() if key in ("flagged", "referred")}
            metrics |= prefixed(f"unseen/{name}", {"images": len(rows)} | doubt)
        return metrics

    def scored_names(self, questions: Questions) -> set[str]:
        return {self.names[label] for label in questions[""].labels}

    def decision_score(self, decisions: Tensor, labels: Tensor) -> tuple[str, float]:
        return "accuracy", float((decisions == labels).double().mean())

    def baseline_scores(self, train_labels: Tensor, test_labels: Tensor) -> Metrics:
        return {"majority_accuracy": float((test_labels == train_labels.bincount().argmax()).double().mean())}

    def disease(self, table: pd.DataFrame, positive: str | None) -> str | None:
        """Of two classes, it is that of the operating point, or the one not named as healthy, or else the rarer."""
        if len(self.names) > 2:
            return None
        counts = table["label"].value_counts()
        return min(
            self.names[::-1],
            key=lambda name: (name != positive, bool(_HEALTHY.search(name.casefold())), counts.get(name, 0)),
        )

    def describe_result(self, metrics: Row, say: SayScore, table: pd.DataFrame, disease: str | None, unit: str) -> str:
        if disease and say(f"auroc/{disease}"):
            return (
                f"It found {say(f'sensitivity/{disease}')} of the {unit}s labelled “{disease}” (its sensitivity), and "
                f"cleared {say(f'specificity/{disease}')} of the others (its specificity)."
            )
        rates = {name: rate for name in self.names if pd.notna(rate := metrics[f"test/sensitivity/{name}"])}
        worst = min(rates, key=rates.__getitem__)
        commonest = table["label"].value_counts(normalize=True).iloc[0]
        return (
            f"It was right for {say('accuracy')} of the {unit}s; always naming the commonest class would give "
            f"{commonest:.1%}. The hardest class was {worst}, of which it found {say(f'sensitivity/{worst}')}."
        )
