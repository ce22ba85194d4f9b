"""A calibration at work. A target names the judge that turns its evidence into answers, columns and words."""

from collections.abc import Sequence
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from capsnets.questions.answers import Questions
from capsnets.questions.evidence import Evidence
from capsnets.targets import Target
from capsnets.uncertainty import cautions
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut
from capsnets.uncertainty.columns import decisions, question_columns
from capsnets.uncertainty.drawing import Draws
from capsnets.uncertainty.flattening import Ramp, fit_ramp, flatten
from capsnets.uncertainty.group_pooling import for_groups
from capsnets.uncertainty.prediction import Prediction, choose_answer, interpret
from capsnets.uncertainty.questions import Question, questions_of
from capsnets.uncertainty.thresholds import Thresholds, find_thresholds, least_coverages


class Judge:
    """This one chooses one of each question's answers, with a set of those that are still possible."""

    outputs: ClassVar[Sequence[str]] = (  # of the ONNX graph
        *("probabilities", "ood", "ood_score", "prediction", "prediction_set", "refer", "confidence", "epistemic"),
        "paper_probabilities",
    )

    def __init__(self, calibration: Calibration, target: Target, unit: str = "image") -> None:
        self.calibration, self.target, self.unit = calibration, target, unit
        self.questions = questions_of(calibration, target, unit, self.find_thresholds)

    @staticmethod
    def find_thresholds(calibration: Calibration, answers: Sequence[str]) -> Thresholds:
        return find_thresholds(calibration, answers)

    @staticmethod
    def conformal(answers: HeldOut) -> ConformalScores:
        return ConformalScores.of(answers)

    def answer(self, logits: Tensor, question: Question, familiarity: Tensor, signature: Tensor) -> Prediction:
        return choose_answer(logits, question, familiarity, signature)

    def interpret(self, draws: Draws | Evidence) -> Prediction:
        return interpret(draws, self.target, self.questions, self.answer)

    def fit_ramp(self, prediction: Prediction) -> Ramp:
        asked = zip(prediction.of_questions, self.questions, strict=True)
        parts = [(answer.probabilities, question.calibration.prevalence) for answer, question in asked]
        return fit_ramp(prediction.ood_scores["density"], parts)

    def tabulate(self, logits: Tensor, prediction: Prediction) -> pd.DataFrame:
        parts = map(question_columns, self.questions, self.target.split_logits(logits), prediction.of_questions)
        return self.target.join_tables(list(parts))

    def decide_groups(self, samples: Questions, places: Tensor, familiarity: Tensor, ood: Tensor) -> pd.DataFrame:
        """Returns a row for each group. `places` numbers each sample's group, and the other tensors are of groups."""
        parts = []
        for answers, (pooling, question) in zip(samples.values(), map(for_groups, self.questions), strict=True):
            probabilities = pooling(torch.from_numpy(answers.probabilities), places)
            flattened = flatten(probabilities, familiarity, question.calibration.prevalence)
            epistemic = answers.table["epistemic"].groupby(places.numpy()).mean()
            parts.append(decisions(question, probabilities, flattened, ood).assign(epistemic=epistemic))
        return self.target.join_tables(parts)

    def coverage_facts(self) -> dict[str, float]:
        least = (least_coverages(question.calibration, question.thresholds.set_bounds) for question in self.questions)
        overall, by_class = zip(*least, strict=True)
        return {"conformal/least_coverage": min(overall), "conformal/least_class_coverage": min(map(min, by_class))}

    @property
    def basis(self) -> str:
        """The sets rest on these."""
        source = "out-of-fold answers" if self.calibration.out_of_fold else "images that chose nothing else"
        return f"{len(self.calibration.conformal.scores):,} {source}"

    def own_cautions(self) -> list[str]:
        """Returns what qualifies the sets and an operating point."""
        return cautions.of_sets_and_points(self.questions, self.calibration.options)

    def cautions(self, advice: bool = True) -> list[str]:
        """Without `advice`, they suit a paper's methods."""
        return cautions.cautions(self.questions, self.calibration.options, self.own_cautions, advice)

    def describe_decisions(self, questions: Sequence[Question]) -> str:
        return cautions.decision_rule(questions)

    @property
    def decision_rule(self) -> str:
        return self.describe_decisions(self.questions)

    @property
    def group_decision_rule(self) -> str:
        return self.describe_decisions([for_groups(question)[1] for question in self.questions])

    @property
    def referral_rule(self) -> str:
        return cautions.referral_rule(self.questions)
