"""One or more networks with their calibration: from batches to answers as tensors."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from capsnets.checks import require_count
from capsnets.models import Classifier
from capsnets.questions.evidence import Evidence
from capsnets.samples import covariates_of, is_pooled
from capsnets.targets import target_of
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.drawing import Draws, draw, joined_draws
from capsnets.uncertainty.judge import Judge
from capsnets.uncertainty.judges import judge_for
from capsnets.uncertainty.prediction import Prediction
from capsnets.uncertainty.questions import Question
from capsnets.uncertainty.thresholds import Thresholds
from datamodules.load.batch import Batch
from datamodules.load.subset import Subset
from datamodules.progress import progress

log = logging.getLogger(__name__)


def comparable_draws(models: Sequence[Classifier], logits: Tensor) -> Tensor:
    """Each member has the same number of draws among `logits`, in turn."""
    of_members = zip(models, logits.chunk(len(models)), strict=True)
    return torch.cat([target_of(model).comparable(part) for model, part in of_members])


class CalibratedModel:
    """`Predictor` adds files and tables to it."""

    def __init__(
        self,
        models: Classifier | Sequence[Classifier],
        samples: int | None = None,
        seed: int | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.calibration = calibration or Calibration()
        self.samples = (self.calibration.options.samples or 100) if samples is None else samples
        self.seed = self.calibration.seed if seed is None else seed
        require_count("samples", self.samples)
        self.models = [model.eval() for model in ([models] if isinstance(models, Classifier) else models)]
        self.classes = self.models[0].classes
        self.input = self.models[0].input
        self.target = target_of(self.models[0])
        self.is_pooled, self.covariates = is_pooled(self.models[0]), covariates_of(self.models[0])
        self._judge: Judge | None = None
        for model in self.models[1:]:
            if (model.classes, model.input) != (self.classes, self.input):
                raise ValueError(
                    f"An ensemble's models must share classes and image shape, and one has other classes or another "
                    f"shape: {model.classes}, {model.input} against {self.classes}, {self.input}."
                )
        if len({(is_pooled(model), target_of(model).kind, *covariates_of(model)) for model in self.models}) > 1:
            raise ValueError("An ensemble's models must take the same samples and covariates. Train them on one set.")

    def to(self, device: str | torch.device) -> Self:
        """Move the networks to a device. Answers still arrive on the CPU."""
        self.models = [model.to(device) for model in self.models]
        return self

    @property
    def name(self) -> str:
        names = [model.spec.get("name", type(model).__name__) for model in self.models]
        kinds = names if len(set(names)) > 1 else [f"{len(names)} {names[0]}"]
        return names[0] if len(names) == 1 else f"ensemble of {', '.join(kinds)}"

    @property
    def is_calibrated(self) -> bool:
        return self.calibration.is_fitted

    @property
    def unit(self) -> str:
        """This is what gets an answer."""
        return "sample" if self.is_pooled else "image"

    @property
    def judge(self) -> Judge:
        if self._judge is None or self._judge.calibration is not self.calibration:
            self._judge = judge_for(self.target)(self.calibration, self.target, self.unit)
        return self._judge

    @property
    def questions(self) -> list[Question]:
        return self.judge.questions

    @property
    def thresholds(self) -> Thresholds:
        """These are the first question's."""
        return self.questions[0].thresholds

    @property
    def offsets(self) -> list[float]:
        """These are added to the logits after the temperature. There are none where each question has its own."""
        scales = self.calibration.scales
        return [] if scales is None or len(self.questions) > 1 else scales.offsets.tolist()

    def draw(self, batch: Batch, sample: bool = True, layers: str | None = None) -> Draws:
        count = self.samples if sample else None
        draws = draw(self.models, batch, count, self.seed, layers or self.calibration.options.layers)
        return draws._replace(logits=comparable_draws(self.models, draws.logits))

    def draw_all(self, batches: Iterable[Any], sample: bool = True, layers: str | None = None) -> tuple[Draws, Tensor]:
        """Returns the draws and the labels of all batches."""
        if isinstance(batches, Subset):
            batches = batches.for_device(next(self.models[0].parameters()).device)
        shown = map(Batch.of, progress(batches, "Predicting", unit="batch"))
        draws, labels = zip(*((self.draw(batch, sample, layers), batch.labels.cpu()) for batch in shown), strict=True)
        return joined_draws(draws), torch.cat(labels)

    def interpret(self, draws: Draws | Evidence) -> Prediction:
        return self.judge.interpret(draws)

    def cautions(self, advice: bool = True) -> list[str]:
        return self.judge.cautions(advice)

    def warn_of_thin_calibration(self) -> None:
        for caution in self.cautions():
            log.warning(caution)

    @property
    def decision_rule(self) -> str:
        return self.judge.decision_rule

    @property
    def referral_rule(self) -> str:
        return self.judge.referral_rule

    def count_parameters(self) -> int:
        return sum(map(torch.numel, {weight for model in self.models for weight in model.parameters()}))

    def facts(self) -> dict[str, float]:
        """Returns the keys of metrics.json that are of the model and its calibration, and not of its answers."""
        calibration, questions = self.calibration, self.questions
        facts: dict[str, float] = {"params": self.count_parameters()}
        facts |= {"temperature": calibration.temperature, "conformal/target": calibration.options.coverage}
        if self.is_calibrated:
            facts |= self.judge.coverage_facts()
        for question in questions:
            if question.thresholds.operating_point is not None:
                facts[f"operating_point/threshold/{question.name}".removesuffix("/")] = (
                    question.thresholds.operating_point[1]
                )
        if calibration.options.risk is not None:
            facts["risk/target"] = calibration.options.risk
            if (least := max(question.thresholds.least_confidence or 0 for question in questions)) <= 1:
                facts["risk/least_confidence"] = least
        return facts
