"""From the networks' draws to a calibrated answer. It is all tensor arithmetic, which the ONNX export traces."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnets.questions.evidence import Evidence
from capsnets.targets import Target
from capsnets.uncertainty.calibration import Novelty
from capsnets.uncertainty.density import log_distance, main_axes
from capsnets.uncertainty.drawing import Draws
from capsnets.uncertainty.flattening import familiarity_at, flatten, flatten_uncertainty
from capsnets.uncertainty.measures import Uncertainty, measure_uncertainty
from capsnets.uncertainty.neighbours import blended_signs, gap, isolation
from capsnets.uncertainty.questions import Question
from capsnets.uncertainty.thresholds import confidence_in


class Prediction(NamedTuple):
    """For findings, `classes` and the uncertainties have a column for each, and the sets are [batch, findings, 2].

    For a number, `classes` are the values, each set is the two ends of an interval, and the probabilities are the value
    and its spread. The uncertainties are standard deviations.
    """

    classes: Tensor  # [batch]
    samples: Tensor  # [samples, batch, classes]: probabilities, after the temperature and flattening
    uncertainty: Uncertainty  # after flattening
    ood_scores: dict[str, Tensor]  # higher is stranger; `default` repeats the one that decides `ood`
    ood: Tensor  # [batch] bool
    prediction_set: Tensor  # [batch, classes] bool
    unsure: Tensor  # [batch] bool: the set holds another class, or the confidence is too low
    familiarity: Tensor  # [batch]: 1 where the probabilities are the network's own, and near 0 where they are flat
    paper: Uncertainty  # the VMG paper's measures: of the draws alone, with no flattening
    signature: Tensor  # [batch, ...]: the image's place in the density, for finding a shift
    probabilities: Tensor  # [batch, classes]: calibrated, and not flattened, so that they rank and decide
    confidence: Tensor  # [batch]: the probability of the predicted class, lowered by flattening
    findings: Sequence[Any] = ()  # a Prediction for each, with the classes absent and present
    strata: Tensor | None = None  # [batch]: what a test for a shift compares within, if not the most probable class

    @property
    def alike(self) -> Tensor:
        """Images share a number here if their answers are alike."""
        return self.probabilities.argmax(1) if self.strata is None else self.strata

    @property
    def of_questions(self) -> Sequence["Prediction"]:
        return self.findings or [self]

    @property
    def refer(self) -> Tensor:
        """Whether a person should look."""
        return self.ood | self.unsure


Answer = Callable[[Tensor, Question, Tensor, Tensor], Prediction]


def choose_answer(logits: Tensor, question: Question, familiarity: Tensor, signature: Tensor) -> Prediction:
    """All but what is said of unfamiliar images, which the questions share."""
    calibration = question.calibration
    logits = logits / calibration.temperature
    samples = (logits if calibration.scales is None else logits + calibration.scales.offsets).softmax(-1)
    paper = measure_uncertainty(samples)
    uncertainty = flatten_uncertainty(paper, familiarity, calibration.prevalence)
    scores = {
        "max_probability": 1 - uncertainty.probabilities.amax(1),
        "entropy": uncertainty.entropy,
        "mutual_information": uncertainty.epistemic,
        "variance": uncertainty.variance,
    }
    probabilities = (uncertainty if calibration.options.is_earlier else paper).probabilities
    classes, members, unsure = question.thresholds.judge(probabilities, calibration.options, uncertainty.probabilities)
    confidence = confidence_in(classes, probabilities, uncertainty.probabilities)
    samples = flatten(samples, familiarity, calibration.prevalence)
    return Prediction(
        classes,
        samples,
        uncertainty,
        scores,
        unsure,
        members,
        unsure,
        familiarity,
        paper,
        signature,
        probabilities,
        confidence,
    )


def _joined(target: Target, parts: Sequence[Prediction]) -> Prediction:
    def side_by_side(measures: Sequence[Uncertainty]) -> Uncertainty:
        probabilities, *others = zip(*measures, strict=True)
        return Uncertainty(target.join_probabilities(probabilities), *map(target.join, others))

    return parts[0]._replace(
        classes=target.join([part.classes for part in parts]),
        samples=target.join_probabilities([part.samples for part in parts]),
        uncertainty=side_by_side([part.uncertainty for part in parts]),
        prediction_set=target.join([part.prediction_set for part in parts]),
        unsure=torch.stack([part.unsure for part in parts], 1).sum(1) > 0,
        paper=side_by_side([part.paper for part in parts]),
        probabilities=target.join_probabilities([part.probabilities for part in parts]),
        confidence=target.join([part.confidence for part in parts]),
        findings=parts,
    )


def evidence_of(draws: Draws, novelty: Novelty) -> Evidence:
    best_logit = draws.evidence[None]
    unknown = torch.full_like(best_logit, torch.nan)
    if not novelty.density:
        return Evidence(draws.logits, best_logit, unknown, unknown, unknown[:0])
    distances = torch.stack(list(map(log_distance, novelty.density, draws.features)))
    gaps = list(map(gap, novelty.density, novelty.neighbours, draws.features))
    axes = main_axes(novelty.density[0], draws.features[0]).T
    return Evidence(draws.logits, best_logit, distances, torch.stack(gaps) if gaps else unknown, axes)


def signatures_of(evidence: Evidence) -> Tensor:
    return torch.cat([evidence.distances.mean(0, keepdim=True), evidence.axes]).T


def interpret(
    draws: Draws | Evidence, target: Target, questions: Sequence[Question], answer: Answer = choose_answer
) -> Prediction:
    novelty, options = questions[0].calibration.novelty, questions[0].calibration.options
    evidence = draws if isinstance(draws, Evidence) else evidence_of(draws, novelty)
    signature = signatures_of(evidence)
    distance = signature[:, 0]
    familiarity = familiarity_at(distance, novelty.ramp)
    asked = zip(target.split_logits(draws.logits), questions, strict=True)
    parts = [answer(logits, question, familiarity, signature) for logits, question in asked]
    scores = {name: torch.stack([part.ood_scores[name] for part in parts]).mean(0) for name in parts[0].ood_scores}
    scores["evidence"] = -evidence.best_logit[0]
    if novelty.density:
        scores["density"] = distance
    if novelty.neighbours:
        scores["neighbours"] = isolation(novelty.neighbours, evidence.gaps, evidence.distances)
        scores["neighbours"] = scores["neighbours"] + blended_signs(novelty.neighbours, evidence)
    scores["default"] = scores.get(options.ood_score, distance)
    parts = [part._replace(ood_scores=scores, ood=scores["default"] > questions[0].thresholds.ood) for part in parts]
    return _joined(target, parts) if len(parts) > 1 else parts[0]
