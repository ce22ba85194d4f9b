"""One or more models, sampled and calibrated."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnets.checkpoint import read_checkpoint, restore_model
from capsnets.checks import require_choice, require_count, require_number
from capsnets.layers.stochastic import is_stochastic, sampling
from capsnets.models import Classifier
from capsnets.uncertainty.calibration import conformal_quantile, fit_temperature, images_needed
from capsnets.uncertainty.density import Gaussian, embed, fit_gaussian, log_distance
from capsnets.uncertainty.measures import Uncertainty, measure_uncertainty

log = logging.getLogger(__name__)

OOD_SCORES = ("max_probability", "entropy", "mutual_information", "variance", "evidence", "density")
Batches = Iterable[tuple[Tensor, Tensor]]


class Draws(NamedTuple):
    """What the networks gave, before any calibration."""

    logits: Tensor  # [samples, batch, classes]
    evidence: Tensor  # [batch]: the best class's logit at the posterior mean
    features: list[Tensor]  # [batch, features] for each model, at the posterior mean


class Prediction(NamedTuple):
    classes: Tensor  # [batch]
    samples: Tensor  # [samples, batch, classes]: probabilities, after the temperature
    uncertainty: Uncertainty
    ood_scores: dict[str, Tensor]  # higher is stranger; `default` repeats the one that decides `ood`
    ood: Tensor  # [batch] bool
    prediction_set: Tensor  # [batch, classes] bool

    @property
    def probabilities(self) -> Tensor:
        return self.uncertainty.probabilities

    @property
    def refer(self) -> Tensor:
        """Whether a person should look: the image is unfamiliar, or its set is not a single class."""
        return self.ood | (self.prediction_set.sum(1) != 1)


@dataclass(kw_only=True)
class Calibration:
    """What is fitted after training. The held-out scores are kept, so that any coverage can be asked for later."""

    temperature: float = 1.0
    coverage: float = 0.9
    sets: str = "marginal"
    ood_score: str = "density"
    ood_keep: float = 0.95
    density: list[Gaussian] = field(default_factory=list)  # one for each model
    conformal_scores: Tensor = field(default_factory=lambda: torch.zeros(0))  # 1 - p of the true class
    conformal_labels: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    ood_scores: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_number("coverage", self.coverage, above=0, below=1)
        require_number("ood_keep", self.ood_keep, above=0, below=1)
        require_choice("sets", self.sets, ("marginal", "per_class"))
        require_choice("ood_score", self.ood_score, OOD_SCORES)

    def set_bounds(self, classes: int, per_class: bool) -> Tensor:
        """For each class, the largest 1 - p at which it is in the set."""
        if not per_class:
            return torch.full((classes,), conformal_quantile(self.conformal_scores, self.coverage))
        own = [self.conformal_scores[self.conformal_labels == label] for label in range(classes)]
        return torch.tensor([conformal_quantile(scores, self.coverage) for scores in own])

    def ood_threshold(self) -> float:
        """With too few known images for the quantile, their largest score: an infinite one would flag nothing."""
        known = self.ood_scores.get(self.ood_score)
        return torch.inf if known is None else min(conformal_quantile(known, self.ood_keep), float(known.max()))


class Predictor:
    """Averages `samples` draws of each stochastic model's weights. Every image gets the same draws."""

    def __init__(
        self,
        models: Classifier | Sequence[Classifier],
        samples: int = 100,
        seed: int = 0,
        calibration: Calibration | None = None,
    ) -> None:
        require_count("samples", samples)
        self.models = [model.eval() for model in ([models] if isinstance(models, Classifier) else models)]
        self.samples, self.seed, self.calibration = samples, seed, calibration or Calibration()
        self.classes, self.input = self.models[0].classes, self.models[0].input
        for model in self.models[1:]:
            if (model.classes, model.input) != (self.classes, self.input):
                raise ValueError(
                    f"An ensemble's models must share classes and image shape, and one has other classes or another "
                    f"shape: {model.classes}, {model.input} against {self.classes}, {self.input}."
                )

    @classmethod
    def load(cls, path: str | Path, samples: int = 100, seed: int = 0, backend: str = "auto") -> "Predictor":
        """A checkpoint's model, with the calibration that training stored in best.ckpt."""
        checkpoint = read_checkpoint(path)
        return cls(restore_model(checkpoint, backend), samples, seed, stored_calibration(checkpoint))

    @property
    def is_calibrated(self) -> bool:
        return bool(self.calibration.ood_scores)

    @torch.no_grad()
    def draw(self, images: Tensor, sample: bool = True) -> Draws:
        logits, evidence, features = [], [], []
        # Members get equal weight: beside a stochastic one, a deterministic one is repeated.
        repeats = self.samples if sample and any(is_stochastic(model) for model in self.models) else 1
        for member, model in enumerate(self.models):
            stem = model.encode(images.to(next(model.parameters()).device))
            mean = model.classify(stem)
            evidence.append(mean.logits.amax(1))
            features.append(embed(mean).cpu())
            if sample and is_stochastic(model):
                with sampling(model, self.seed + member):
                    logits += [model.classify(stem).logits for _ in range(repeats)]
            else:
                logits += [mean.logits] * repeats
        return Draws(torch.stack(logits).float().cpu(), torch.stack(evidence).mean(0).float().cpu(), features)

    def draw_all(self, batches: Batches, sample: bool = True) -> tuple[Draws, Tensor]:
        """The draws and the labels of all batches."""
        draws, labels = zip(*((self.draw(images, sample), labels) for images, labels in batches), strict=True)
        logits, evidence, features = zip(*draws, strict=True)
        members = [torch.cat(member) for member in zip(*features, strict=True)]
        return Draws(torch.cat(logits, 1), torch.cat(evidence), members), torch.cat(labels)

    def interpret(self, draws: Draws) -> Prediction:
        calibration = self.calibration
        samples = (draws.logits / calibration.temperature).softmax(-1)
        uncertainty = measure_uncertainty(samples)
        confidence, classes = uncertainty.probabilities.max(1)
        scores = {
            "max_probability": 1 - confidence,
            "entropy": uncertainty.entropy,
            "mutual_information": uncertainty.epistemic,
            "variance": uncertainty.variance,
            "evidence": -draws.evidence,
        }
        if calibration.density:
            scores["density"] = torch.stack(list(map(log_distance, calibration.density, draws.features))).mean(0)
        scores["default"] = scores.get(calibration.ood_score, torch.full_like(confidence, torch.nan))
        bounds = calibration.set_bounds(len(self.classes), calibration.sets == "per_class")
        ood = scores["default"] > calibration.ood_threshold()
        return Prediction(classes, samples, uncertainty, scores, ood, 1 - uncertainty.probabilities <= bounds)

    def __call__(self, images: Tensor) -> Prediction:
        """For floats [batch, channels, size, size] in [0, 1]."""
        return self.interpret(self.draw(images))

    def calibrate(self, train: Batches, val: Batches, held_out: Batches, **settings: Any) -> tuple[Prediction, Tensor]:
        """Fit the density on `train`, the temperature on `val`, and the prediction sets on `held_out`.

        `held_out` must have chosen nothing else. The OOD threshold uses it and `val`. `settings` are `coverage`,
        `sets`, `ood_score` and `ood_keep`. Returns the calibrated prediction on `val`, and its labels.
        """
        fitted = self.calibration = Calibration(**settings)
        draws, labels = self.draw_all(train, sample=False)
        fitted.density = [fit_gaussian(features, labels) for features in draws.features]
        draws, labels = self.draw_all(val)
        fitted.temperature = fit_temperature(draws.logits, labels)
        known = [self.interpret(draws)]
        remaining = iter(held_out)
        if (first := next(remaining, None)) is not None:
            held_draws, fitted.conformal_labels = self.draw_all(itertools.chain([first], remaining))
            known.append(self.interpret(held_draws))
            fitted.conformal_scores = 1 - known[1].probabilities.gather(1, fitted.conformal_labels[:, None])[:, 0]
        fitted.ood_scores = {name: torch.cat([part.ood_scores[name] for part in known]) for name in OOD_SCORES}
        self.warn_of_thin_calibration()
        return self.interpret(draws), labels

    def warn_of_thin_calibration(self) -> None:
        calibration = self.calibration
        needed = f"fewer than the {images_needed(calibration.coverage)} calibration images that"
        if calibration.set_bounds(1, per_class=False).isinf().all():
            log.warning(f"There are {needed} prediction sets need, so every set holds every class.")
        elif (thin := calibration.set_bounds(len(self.classes), per_class=True).isinf()).any():
            names = ", ".join(name for name, is_thin in zip(self.classes, thin, strict=True) if is_thin)
            log.warning(f"These classes have {needed} per-class sets need, and are always in those sets: {names}.")
        if (known := len(calibration.ood_scores["density"])) < images_needed(calibration.ood_keep):
            log.warning(f"The OOD threshold rests on only {known} images, so it will flag more known ones than asked.")

    def calibration_state(self) -> dict[str, Any]:
        """The entry of a checkpoint that `load` reads."""
        return {"calibration": asdict(self.calibration)}


def stored_calibration(checkpoint: dict[str, Any]) -> Calibration | None:
    return Calibration(**checkpoint["calibration"]) if "calibration" in checkpoint else None
