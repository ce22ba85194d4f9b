"""Classes with an order. The names run from the lowest grade to the highest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.questions.answers import WIDE_RANGE, Answers, Questions, parse_set
from capsnets.questions.order import CLEAR_ORDER, order_evidence
from capsnets.questions.scorer import Metrics, Replicates, Scorer
from capsnets.questions.scores import patients_behind
from capsnets.targets.base import Ends, Row, SayScore
from capsnets.targets.classes import Classes

EXPECTED = "expected_grade"  # the mean place among the grades, counted from 0
_BELOW = "below"
_OF_A_CUT = "sensitivity", "specificity", "ppv", "npv", "auroc", "aupr"
_CUTS_WEIGHT = 0.75  # of the loss, where the order is used. The grade's own cross-entropy has the rest.


class _GradesScorer(Scorer):
    def __init__(self, whole: Scorer, cuts: Mapping[str, Scorer]) -> None:
        self.rows, self.whole, self.cuts = whole.rows, whole, cuts

    def __call__(self, weights: np.ndarray) -> Replicates:
        scores = self.whole(weights)
        for name, scorer in self.cuts.items():
            of_cut = scorer(weights)
            scores |= {f"{kind}/{name}": of_cut[f"{kind}/{name}"] for kind in _OF_A_CUT}
        return scores


def _cut_logits(logits: Tensor) -> Tensor:
    """Returns [..., grades - 1]: the log-odds of each grade or a higher one, from the second grade on."""
    grades = torch.arange(logits.shape[-1], device=logits.device)
    is_below = grades < grades[1:, None]
    above, below = (logits[..., None, :].masked_fill(mask, -torch.inf).logsumexp(-1) for mask in (is_below, ~is_below))
    return above - below


@dataclass(frozen=True)
class Grades(Classes):
    uses_order: bool = field(default=False, compare=False, metadata={"stored": True})  # in its loss

    kind = "grades"
    judged_by = "ranges"
    wording = Classes.wording._replace(
        noun="grade",
        plural="grades",
        having="of grade",
        task="tell apart the grades",
        scored_for="grade against the rest, and for each grade or a worse one",
        per_name="Each grade against the rest, and each cut of the scale.",
        sets="ranges",
        further_calibration=(
            " Each set was a range of grades, grown from the most probable one by its more probable neighbours."
        ),
        referred="if it is unfamiliar, or if its range has more than two grades",
    )
    main_scores = "quadratic_kappa", "grade_error", "accuracy", "balanced_accuracy", "macro_auroc", "macro_f1"
    compared_scores = "quadratic_kappa", "grade_error", *Classes.compared_scores
    leading_score = "quadratic_kappa"

    def losses(
        self, weights: Mapping[str, float], logits: Tensor, activations: Tensor, labels: Tensor, margin: float
    ) -> Tensor:
        """The cross-entropies at the cuts cost more the farther off an answer is. They too are least at the truth."""
        if not (self.uses_order and (weight := weights.get("nll"))):
            return super().losses(weights, logits, activations, labels, margin)
        reaches = labels[:, None] >= torch.arange(1, len(self.names), device=labels.device)
        of_cuts = torch.nn.functional.softplus((1 - 2 * reaches.long()) * _cut_logits(logits)).sum(1)
        others = {**weights, "nll": weight * (1 - _CUTS_WEIGHT)}
        return super().losses(others, logits, activations, labels, margin) + weight * _CUTS_WEIGHT * of_cuts

    def recoding(self, left_out: Tensor, labels: Tensor) -> Tensor:
        """Where the order shows, a code falls with its distance from the label, so that all grades teach it."""
        if order_evidence(left_out.softmax(1), labels) <= CLEAR_ORDER:
            return super().recoding(left_out, labels)
        grades = torch.arange(left_out.shape[1]).to(left_out)
        nearness = -(grades - grades[:, None]).abs() / 2
        return nearness - nearness.mean(1, keepdim=True)

    def validation_scores(self, probabilities: Tensor, labels: Tensor) -> Metrics:
        p, true = probabilities.detach().cpu().float().numpy(), labels.cpu().numpy()
        kappa = Scorer(p, true, self.names, ranks=self.ranks(None)).scores()["quadratic_kappa"]
        scores = {
            "quadratic_kappa": float(np.nan_to_num(kappa)),
            "order_evidence": order_evidence(probabilities, labels),
        }
        return super().validation_scores(probabilities, labels) | scores

    def after_validation(self, scores: Metrics) -> Self:
        """The grades may be mere codes, so the next steps use their order only if this validation shows it."""
        return replace(self, uses_order=scores["order_evidence"] > CLEAR_ORDER)

    def explained_odds(self, logits: Tensor) -> Tensor:
        """Against all the others, a middle grade would mix what speaks against a low one and against a high one."""
        cuts = _cut_logits(logits)
        return torch.cat([-cuts[..., :1], cuts], -1)

    def describe_heatmap(self, name: str) -> str:
        return f"what speaks for {name if name == self.names[0] else self.positive_name(name)}"

    def describe_heatmap_of_answer(self) -> str:
        return "what speaks for the model's grade or a worse one"

    @property
    def columns(self) -> list[str]:
        return [*super().columns, EXPECTED]

    def join_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        places = np.arange(len(self.names), dtype=np.float32)
        return tables[0].assign(**{EXPECTED: tables[0][self.probability_columns].to_numpy() @ places})

    @property
    def positives(self) -> Sequence[str]:
        return self.names[1:]

    def positive_name(self, positive: str) -> str:
        return f"{positive} or worse"

    @property
    def cuts(self) -> list[str]:
        return list(map(self.positive_name, self.names[1:]))

    def _at_cuts(self, questions: Questions) -> dict[str, Answers]:
        answers, found = questions[""], {}
        for place, name in enumerate(self.cuts, 1):
            p, sides = answers.probabilities[:, place:].sum(1).clip(max=1), np.array([_BELOW, name], object)
            columns = {f"p_{_BELOW}": 1 - p, f"p_{name}": p, "label": sides[1 * (answers.labels >= place)]}
            columns["prediction"] = sides[1 * (answers.predicted >= place)]
            found[name] = Answers([_BELOW, name], pd.DataFrame(columns, answers.table.index), answers.all_units)
        return found

    def contrasts(self, questions: Questions) -> dict[str, pd.DataFrame]:
        of_cuts = {name: answers.against_rest(1) for name, answers in self._at_cuts(questions).items()}
        return super().contrasts(questions) | of_cuts

    def describe_threshold(self, row: Row, positive: str | None) -> str:
        if positive is None or pd.isna(threshold := row.get("threshold")):
            return ""
        p = sum(row[f"p_{name}"] for name in self.names[self.names.index(positive) :])
        return f"Probability of {self.positive_name(positive)} {p:.1%}, threshold in use {threshold:.1%}"

    def describe_doubt(self, row: Row) -> str:
        if row["reason"] != WIDE_RANGE:
            return super().describe_doubt(row)
        lowest, *_, highest = parse_set(row["prediction_set"])
        return f"Referred: {lowest} to {highest}"

    def ranks(self, order: Sequence[object] | None) -> list[int]:
        if order is not None and [name for name in map(str, order) if name in self.names] != list(self.names):
            raise ValueError(f"The model's grades have the order {', '.join(self.names)}. Leave eval.order out.")
        return list(range(len(self.names)))

    def scorer(
        self, questions: Questions, table: pd.DataFrame, ranks: Sequence[int] | None, ranked: np.ndarray | None
    ) -> Scorer:
        answers, whole = questions[""], super().scorer(questions, table, self.ranks(None), ranked)
        gaps = np.abs(answers.predicted - answers.labels).astype(np.float32)
        whole.means |= {"grade_error": gaps, "within_one_grade": (gaps <= 1).astype(np.float32)}
        cuts = self._at_cuts(questions).items()
        return _GradesScorer(
            whole, {name: Scorer(cut.probabilities, cut.labels, cut.classes, cut.predicted) for name, cut in cuts}
        )

    def patients_behind(self, questions: Questions, units: np.ndarray, ranks: Sequence[int] | None) -> Metrics:
        behind = super().patients_behind(questions, units, self.ranks(None))
        for name, answers in self._at_cuts(questions).items():
            counts = patients_behind(answers, None)
            behind |= {f"{kind}/{name}": counts[f"{kind}/{name}"] for kind in _OF_A_CUT}
        return behind

    def score_ends(self, questions: Questions, values: Metrics) -> dict[str, Ends]:
        most = len(self.names) - 1
        return super().score_ends(questions, values) | {"grade_error": Ends(0, most, 0, most)}

    def disease(self, table: pd.DataFrame, positive: str | None) -> str | None:
        return None if positive is None else self.positive_name(positive)

    def contrast_names(self, table: pd.DataFrame, positive: str | None) -> list[str]:
        return [*self.cuts, *self.names]

    def shown_contrasts(self, table: pd.DataFrame, positive: str | None) -> list[str]:
        return self.cuts

    def describe_task(self, disease: str | None) -> str:
        return super().describe_task(None)

    def describe_head(self) -> str:
        return (
            ". After each validation in which the grades near the true one were clearly more probable than the far "
            "ones, the cross-entropies at all cuts of the scale took three quarters of the cross-entropy's weight"
        )

    def describe_result(self, metrics: Row, say: SayScore, table: pd.DataFrame, disease: str | None, unit: str) -> str:
        text = (
            f"Its agreement with the labels, as quadratic kappa, was {say('quadratic_kappa') or 'undefined'}; 0 is "
            f"chance, and 1 is perfect. It was off by {say('grade_error')} grades on average, and by at most one grade "
            f"for {say('within_one_grade')} of the {unit}s."
        )
        is_scored = disease and say(f"auroc/{disease}")
        return f"{text} {super().describe_result(metrics, say, table, disease, unit)}" if is_scored else text
