"""What is fitted after training, in parts. The held-out scores are kept, so that any level can be asked for later."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from capsnets.checks import require_choice
from capsnets.questions.scaling import Scales
from capsnets.targets import Target
from capsnets.uncertainty.density import Gaussian
from capsnets.uncertainty.flattening import Ramp
from capsnets.uncertainty.neighbours import Neighbours
from capsnets.uncertainty.options import CalibrationOptions


def _no_labels() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True)
class HeldOut:
    """The answers for labelled images that the model did not train on. Findings have a column of labels each."""

    probabilities: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    labels: Tensor = field(default_factory=_no_labels)
    groups: Tensor | None = None  # a number for each patient; formats 1 and 2 counted images
    ood: Tensor | None = None  # where another model judged that, as a study's folds did


@dataclass(frozen=True)
class ConformalScores:
    scores: Tensor = field(default_factory=lambda: torch.zeros(0))  # 1 - p of the true class
    labels: Tensor = field(default_factory=_no_labels)
    groups: Tensor | None = None
    probabilities: Tensor | None = None

    @classmethod
    def of(cls, answers: HeldOut) -> Self:
        p, labels = answers.probabilities, answers.labels
        scores = torch.where(labels > 0, 1 - p, p) if labels.ndim > 1 else 1 - p.gather(1, labels[:, None])[:, 0]
        return cls(scores, labels, answers.groups, p)

    @property
    def answers(self) -> HeldOut:
        return HeldOut() if self.probabilities is None else HeldOut(self.probabilities, self.labels, self.groups)


@dataclass(frozen=True)
class Novelty:
    """What tells an unfamiliar image from a familiar one."""

    density: list[Gaussian] = field(default_factory=list)  # one for each model
    neighbours: list[Neighbours] = field(default_factory=list)  # likewise; formats 1 and 2 have none
    ramp: Ramp | None = None  # where probabilities go flat
    ood_scores: dict[str, Tensor] = field(default_factory=dict)  # of the `known` images
    signatures: dict[str, Tensor] = field(default_factory=dict)  # `values` and predicted `classes` of some of those


@dataclass(frozen=True, kw_only=True)
class Calibration:
    options: CalibrationOptions = field(default_factory=CalibrationOptions)
    seed: int = 0  # of the weight draws that all this was fitted with
    temperature: float = 1.0
    scales: Scales | None = None  # for findings, `temperature` is only the geometric mean of theirs
    prevalence: float | None = None  # in the calibration of one finding
    class_weights: Tensor | None = None  # in the loss
    novelty: Novelty = Novelty()
    conformal: ConformalScores = ConformalScores()
    known: HeldOut = HeldOut()  # the validation images, and then the calibration images
    operating: HeldOut = HeldOut()  # those that an operating point is chosen on
    out_of_fold: HeldOut | None = None

    @classmethod
    def stored_in(cls, checkpoint: Mapping[str, Any]) -> Self:
        parts = {"options": CalibrationOptions, "novelty": Novelty, "conformal": ConformalScores}
        parts["scales"] = Scales
        stored = checkpoint.get("calibration", {}).items()
        return cls(
            **{name: parts.get(name, HeldOut)(**part) if isinstance(part, dict) else part for name, part in stored}
        )

    @property
    def is_fitted(self) -> bool:
        return bool(self.novelty.ood_scores)

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))


def require_operating_point(options: CalibrationOptions, target: Target) -> None:
    """It must be whole or absent. With named questions, it is for each of them unless one is named."""
    for name in target.idle_options:
        if getattr(options, name) != getattr(CalibrationOptions(), name):
            raise ValueError(f"uncertainty.{name} has no meaning for a {target.kind}. Leave it out.")
    if options.ood_score in target.idle_ood_scores:
        raise ValueError(f"A {target.kind} has no {options.ood_score}. Choose another uncertainty.ood_score.")
    wanted = (options.sensitivity is not None) + (options.specificity is not None)
    if wanted != (options.positive is not None) and not (all(target.questions) and wanted == 1):
        raise ValueError(
            "An operating point needs the positive class and either a sensitivity or a specificity, as in "
            "uncertainty.positive=malignant uncertainty.sensitivity=0.95."
        )
    if options.positive is not None:
        require_choice("The positive class", options.positive, target.positives)
