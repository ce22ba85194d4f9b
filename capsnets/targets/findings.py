"""Any of several findings. Labels are [samples, findings]: 1 for present, 0 for absent, and -1 for no label."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from capsnets.questions.answers import AMBIGUOUS, UNCONFIRMED, Questions, Rule, parse_set
from capsnets.questions.scaling import Background, Scales, fit_finding_scales
from capsnets.questions.scorer import ECE_NOISE, Metrics, Replicates, Scorer, macro_mean
from capsnets.questions.scores import (
    LEAST_CASES,
    doubt_means,
    effective_patients,
    patients_behind,
    referral_scores,
    referred_share,
    scorer_of,
    set_scores,
)
from capsnets.targets.base import Row, SayScore, ScoreTable, Target, Wording
from capsnets.targets.classes import Classes
from datamodules.columns import MARK, NO_FINDING

ANSWERS = ABSENT, PRESENT = "absent", "present"
_PREFIXES = "p_", "prediction_", "threshold_", "set_", "refer_", "epistemic_"  # before its name, its columns
_AVERAGED = "confidence", "aleatoric", "epistemic", "paper_confidence", "paper_aleatoric", "paper_epistemic"
_OF_ONE_QUESTION = "threshold", "marginal_set", "per_class_set"
_OF_AN_ANSWER = "p_", "paper_p_", "uncalibrated_"
DOUBTFUL_FINDING = "a finding is in doubt"
_OF_A_FINDING = "sensitivity", "specificity", "ppv", "npv", "auroc", "aupr"
_MEANS_OF_FINDINGS = {f"macro_{kind}": kind for kind in ("auroc", "aupr", "f1")}
_MEANS_OF_FINDINGS |= {kind: kind for kind in ("balanced_accuracy", "nll", "brier", "ece", ECE_NOISE, "coverage")}


def _numbers(column: pd.Series) -> pd.Series:
    return pd.to_numeric(column, errors="coerce").astype(float)


class _FindingsScorer(Scorer):
    """It has a scorer of absent against present for each finding, with the rows that have its label.

    Only scores of findings are averaged. Over all answers at once, the prevalences alone would score well.
    """

    def __init__(
        self,
        names: Sequence[str],
        parts: Mapping[str, tuple[np.ndarray, Scorer]],
        rows: int,
        means: Mapping[str, np.ndarray],
        is_whole: bool,
    ) -> None:
        self.is_whole = is_whole  # A mean that lacks one of its findings cannot be set beside the others.
        self.classes, self.parts, self.rows, self.means = names, parts, rows, dict(means)

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, weights: np.ndarray) -> Replicates:
        unknown = np.full(weights.shape[1], np.nan)
        each: dict[str, Replicates] = {name: {} for name in self.classes}
        for name, (rows, scorer) in self.parts.items():
            scores = scorer(weights[rows])
            each[name] = scores | {kind: scores[f"{kind}/{scorer.classes[1]}"] for kind in _OF_A_FINDING}
            hits, precision = each[name]["sensitivity"], np.nan_to_num(each[name]["ppv"])
            each[name] |= {"f1": np.nan_to_num(2 * hits * precision / (hits + precision)), "brier": scores["brier"] / 2}
        scores = {name: values @ weights / weights.sum(0) for name, values in self.means.items()}
        for name, kind in _MEANS_OF_FINDINGS.items():
            values = np.stack([of_one.get(kind, unknown) for of_one in each.values()])
            scores[name] = macro_mean(values) if self.is_whole else unknown
        return scores | {
            f"{kind}/{name}": of_one.get(kind, unknown) for kind in _OF_A_FINDING for name, of_one in each.items()
        }


@dataclass(frozen=True)
class Findings(Target):
    averaged: frozenset[str] | None = None  # the findings in each mean; by default, those with enough cases

    kind = label_kind = "findings"
    wording = Wording(
        noun="finding",
        plural="findings",
        having="with",
        task="look for the findings",
        scaling="A temperature and an offset for each finding were",
        flattened_to="prevalences",
        scored_for="finding from the cases that had its label, and then averaged",
        unknown="Those labels are not used.",
        lacking="labels for",
        means="Scores are means over the findings.",
        head=". Each finding had its own logit, and missing labels were left out of the loss",
    )
    model_options: ClassVar = {"findings": True}
    monitors: ClassVar = {"accuracy": "auroc"}  # The commonest answer would win an accuracy.
    main_scores = "macro_auroc", "macro_aupr"
    compared_scores = *main_scores, "nll"
    reviewed_score = "balanced_accuracy"
    referral_tables = (
        ScoreTable(
            "referral",
            "Thresholds and referral",
            {
                "Threshold": "operating_point/threshold",
                "Referred": "test/referred",
                "Errors that were referred": "test/errors_referred",
            },
        ),
    )

    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        """A loss is zero where there is no label."""
        pairs = nn.functional.pad(logits.reshape(-1, 1), (1, 0))
        each = Classes(ANSWERS).losses(weights, pairs, pairs.softmax(-1), labels.flatten().clamp_min(0), margin)
        return each.view_as(labels) * (labels >= 0)

    def regressands(self, labels: Tensor) -> Tensor:
        return labels.float().masked_fill(labels < 0, torch.nan)

    def class_weights(self, labels: Tensor, imbalance: float, by_frequency: bool) -> Tensor:
        """Only the positive samples of a finding are weighted."""
        ratios = (labels == 0).sum(0).clamp_min(1) / (labels == 1).sum(0).clamp_min(1)
        return ratios if by_frequency else (ratios / imbalance).clamp_min(1)

    def weighted(self, weights: Tensor | None, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss sees the odds that the weights imply, so that the model's own stay those of the data."""
        return (logits, None) if weights is None else (logits + weights.log(), torch.where(labels > 0, weights, 1))

    def describe_weights(self, imbalance: str, by_frequency: bool) -> str:
        return "The cases of rare findings were weighted up, and the logits corrected for that."

    def validation_scores(self, probabilities: Tensor, labels: Tensor) -> Metrics:
        columns = zip(probabilities.detach().cpu().float().numpy().T, labels.cpu().numpy().T, strict=True)
        each = [
            Scorer(np.stack([1 - p, p], 1)[true >= 0], true[true >= 0], ANSWERS).scores()
            for p, true in columns
            if (true >= 0).any()
        ]
        with_both = [scores for scores in each if not np.isnan(scores["macro_auroc"])]
        means = {name: float(np.mean([scores[name] for scores in each])) for name in ("nll", "ece")}
        ranked = {"auroc": "macro_auroc", "balanced_accuracy": "balanced_accuracy"} if with_both else {}
        return means | {name: float(np.mean([scores[key] for scores in with_both])) for name, key in ranked.items()}

    @property
    def questions(self) -> dict[str, Sequence[str]]:
        return dict.fromkeys(self.names, ANSWERS)

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [nn.functional.pad(logits[..., at : at + 1], (1, 0)) for at in range(len(self.names))]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(1e-30).log() - (1 - probabilities).clamp_min(1e-7).log()

    def log_odds(self, logits: Tensor) -> Tensor:
        return logits

    def join_probabilities(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack([part[..., 1] for part in parts], -1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(parts), 1)

    def clusters(self, labels: Tensor) -> Tensor:
        return labels.new_zeros(len(labels))

    def fit_scales(self, logits: Tensor, labels: Tensor, background: Background) -> tuple[float, Scales | None]:
        """A finding that a new site does not label keeps the scales that it had. The temperature is their mean."""
        marks = background.labels
        prevalences = ((marks > 0).sum(0) + 0.5) / ((marks >= 0).sum(0) + 1)
        scales = fit_finding_scales(logits, labels, prevalences, background.is_earlier)
        if background.scales is not None:
            pairs = zip(vars(scales).values(), vars(background.scales).values(), strict=True)
            scales = Scales(*(new.where((marks >= 0).any(0), old) for new, old in pairs))
        return float(scales.temperatures.log().mean().exp()), scales

    @property
    def label_columns(self) -> list[str]:
        return [MARK + name for name in self.names]

    def has_columns_in(self, titles: Sequence[Any]) -> bool:
        has_each = (all(prefix + name in titles for name in self.names) for prefix in ("prediction_", MARK))
        is_one_hot = "prediction" in titles and f"prediction_{self.names[0]}" not in titles  # a user's own columns
        return any(has_each) and not is_one_hot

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
        is_about_a_finding = reasons.isin([AMBIGUOUS, UNCONFIRMED])
        shared = {name: each(name).mean(axis=1) for name in _AVERAGED if name in first} | {
            "prediction": self._texts(is_called.to_numpy()),
            "prediction_set": self._texts(sets.map(lambda members: PRESENT in members).to_numpy()),
            "refer": refer.any(axis=1),
            "reason": reasons.mask(is_about_a_finding, DOUBTFUL_FINDING),
        }
        if MARK + self.names[0] in first:
            shared["label"] = self._texts(np.stack([_numbers(first[MARK + name]) > 0 for name in self.names], 1))
        of_each = each(f"p_{PRESENT}"), is_called.astype("Int8"), each("threshold"), sets, refer, each("epistemic")
        gone = [*_OF_ONE_QUESTION, *(prefix + answer for prefix in _OF_AN_ANSWER for answer in ANSWERS)]
        parts = (part.add_prefix(prefix) for prefix, part in zip(_PREFIXES, of_each, strict=True))
        return pd.concat([first.drop(columns=gone, errors="ignore").assign(**shared), *parts], axis=1)

    @property
    def columns(self) -> list[str]:
        return [prefix + name for prefix in _PREFIXES for name in self.names]

    def typed(self, title: str, cells: pd.Series) -> pd.Series:
        kind = title.partition("_")[0]
        if kind == "prediction":
            return pd.to_numeric(cells).astype("Int8")
        return (
            cells.str.lower() == "true" if kind == "refer" else cells if kind == "set" else super().typed(title, cells)
        )

    def leading(self, table: pd.DataFrame) -> np.ndarray:
        """It is the most probable of the findings that are predicted, or of all if none is."""
        merits = [table[f"p_{name}"] + table[f"prediction_{name}"] for name in self.names]
        return np.argmax([merit.to_numpy(float, na_value=0) for merit in merits], 0)

    def decided_columns(self, probabilities: Tensor, labels: Tensor, rules: Sequence[Rule]) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name, p, marks, rule in zip(self.names, probabilities.numpy().T, labels.numpy().T, rules, strict=True):
            columns |= {MARK + name: marks, f"prediction_{name}": p >= (rule[1] if isinstance(rule, tuple) else 0.5)}
        return columns

    def calls(self, row: Row) -> Iterator[tuple[str, bool]]:
        return ((name, bool(row[f"refer_{name}"])) for name in self.names if row[f"prediction_{name}"])

    def describe_label(self, label: Tensor) -> str:
        return self._texts(label[None].numpy() > 0)[0]

    def describe_answer(self, row: Row) -> str:
        called = sorted((name for name in self.names if row[f"prediction_{name}"]), key=lambda name: -row[f"p_{name}"])
        return ", ".join(f"{name} {row[f'p_{name}']:.0%}" for name in called) or "no finding"

    def shown_cells(self, row: Row) -> dict[str, str]:
        possible = ", ".join(parse_set(row["prediction_set"]))
        return {"Prediction": self.describe_answer(row), "Epistemic": f"{row['epistemic']:.3f}", "Set": possible}

    def describe_doubt(self, row: Row) -> str:
        in_doubt = ", ".join(name for name in self.names if row[f"refer_{name}"])
        return f"Referred for {in_doubt}" if row["reason"] == DOUBTFUL_FINDING else f"Referred: {row['reason']}"

    def ranks(self, order: Sequence[object] | None) -> None:
        if order is not None:
            raise ValueError("Findings are not grades, so they have no order. Leave eval.order out.")

    def _scored(self, questions: Questions) -> Questions:
        """Keeps the findings that enough patients have, and enough lack."""
        least = LEAST_CASES if self.averaged is None else 1
        return {
            name: answers
            for name, answers in questions.items()
            if name in (questions if self.averaged is None else self.averaged)
            and all(len(np.unique(answers.units[answers.labels == mark])) >= least for mark in (0, 1))
        }

    def for_parts_of(self, questions: Questions) -> Self:
        return replace(self, averaged=frozenset(self._scored(questions)))

    def scorer(
        self, questions: Questions, table: pd.DataFrame, ranks: Sequence[int] | None, ranked: np.ndarray | None
    ) -> Scorer:
        parts = {}
        for name, answers in self._scored(questions).items():
            order = None if ranked is None else ranked[answers.rows, self.names.index(name), None] * [-1, 1]
            parts[name] = answers.rows, scorer_of(answers, ranked=order)
        is_whole = self.averaged is None or self.averaged == parts.keys()
        return _FindingsScorer(self.names, parts, len(table), referred_share(table), is_whole)

    def patients_behind(self, questions: Questions, units: np.ndarray, ranks: Sequence[int] | None) -> Metrics:
        behind, rarest = {"accuracy": effective_patients(units)}, []
        for name, answers in self._scored(questions).items():
            counts = patients_behind(answers, None)
            behind |= {
                key.replace(PRESENT, name): count for key, count in counts.items() if key.endswith(f"/{PRESENT}")
            }
            rarest.append(behind[f"auroc/{name}"])
        means = "macro_auroc", "macro_aupr", "macro_f1", "balanced_accuracy"
        return behind | dict.fromkeys(means, len(rarest) * min(rarest, default=1))

    def further_scores(self, questions: Questions, table: pd.DataFrame, split: str) -> Metrics:
        scored = self._scored(questions)
        metrics: Metrics = {f"{split}/scored_findings": len(scored)}
        for name, answers in questions.items():
            is_first = ~answers.table["path"].duplicated().to_numpy() if "repeat" in table else slice(None)
            metrics[f"{split}/positives/{name}"] = int(answers.labels[is_first].sum())
            metrics |= {} if name in scored else {f"{split}/too_rare/{name}": 1}
        for name, answers in scored.items():
            doubt = doubt_means(answers.table) | referral_scores(answers)
            metrics |= {f"{split}/{key}/{name}": doubt[key] for key in ("referred", "errors_referred") if key in doubt}
        sets = pd.DataFrame([set_scores(answers) for answers in scored.values() if "prediction_set" in answers.table])
        return metrics | {
            f"conformal/{key}": float(each.min() if "worst" in key else each.mean()) for key, each in sets.items()
        }

    def scored_names(self, questions: Questions) -> set[str]:
        return set(self._scored(questions))

    def decision_score(self, decisions: Tensor, labels: Tensor) -> tuple[str, float]:
        rates = [((decisions == mark) & (labels == mark)).sum(0) / (labels == mark).sum(0) for mark in (0, 1)]
        return "balanced_accuracy", float(torch.stack(rates).mean(0).nanmean())

    def describe_result(self, metrics: Row, say: SayScore, table: pd.DataFrame, disease: str | None, unit: str) -> str:
        scored = {name: auroc for name in self.names if pd.notna(auroc := metrics[f"test/auroc/{name}"])}
        if not scored:
            return "No finding had enough cases to be scored."
        worst, best = (choose(scored, key=scored.__getitem__) for choose in (min, max))
        return (
            f"The mean AUROC of the findings was {say('macro_auroc')}, from {scored[worst]:.2f} for {worst} "
            f"to {scored[best]:.2f} for {best}. An AUROC of 0.5 is guessing, and 1 is perfect."
        )
