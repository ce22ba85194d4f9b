"""From the networks' draws to a calibrated answer. It is all tensor arithmetic, which the ONNX export traces."""

from typing import NamedTuple

from torch import Tensor

from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.conformal import prediction_sets
from capsnets.uncertainty.density import locate
from capsnets.uncertainty.flattening import familiarity_at, flatten, flatten_uncertainty
from capsnets.uncertainty.measures import Uncertainty, measure_uncertainty
from capsnets.uncertainty.neighbours import isolation
from capsnets.uncertainty.thresholds import Thresholds


class Draws(NamedTuple):
    """What the networks gave, before any calibration."""

    logits: Tensor  # [samples, batch, classes]
    evidence: Tensor  # [batch]: the best class's logit at the posterior mean
    features: list[Tensor]  # [batch, features] for each model, at the posterior mean


class Prediction(NamedTuple):
    classes: Tensor  # [batch]
    samples: Tensor  # [samples, batch, classes]: probabilities, after the temperature and flattening
    uncertainty: Uncertainty
    ood_scores: dict[str, Tensor]  # higher is stranger; `default` repeats the one that decides `ood`
    ood: Tensor  # [batch] bool
    prediction_set: Tensor  # [batch, classes] bool
    unsure: Tensor  # [batch] bool: the set is not a single class or, under a risk, the confidence is too low
    familiarity: Tensor  # [batch]: 1 where the probabilities are the network's own, and near 0 where they are flat
    paper: Uncertainty  # the VMG paper's measures: of the draws alone, with no flattening
    signature: Tensor  # [batch, ...]: the image's place in the density, for finding a shift

    @property
    def probabilities(self) -> Tensor:
        return self.uncertainty.probabilities

    @property
    def refer(self) -> Tensor:
        """Whether a person should look."""
        return self.ood | self.unsure


def interpret(draws: Draws, calibration: Calibration, thresholds: Thresholds) -> Prediction:
    samples = (draws.logits / calibration.temperature).softmax(-1)
    paper = measure_uncertainty(samples)
    signature = locate(calibration.novelty.density, draws.features)
    distance = signature[:, 0]
    familiarity = familiarity_at(distance, calibration.novelty.ramp)
    uncertainty = flatten_uncertainty(paper, familiarity)
    probabilities = uncertainty.probabilities
    scores = {
        "max_probability": 1 - probabilities.amax(1),
        "entropy": uncertainty.entropy,
        "mutual_information": uncertainty.epistemic,
        "variance": uncertainty.variance,
        "evidence": -draws.evidence,
    }
    if calibration.novelty.density:
        scores["density"] = distance
    if calibration.novelty.neighbours:
        scores["neighbours"] = isolation(calibration.novelty.density, calibration.novelty.neighbours, draws.features)
    scores["default"] = scores.get(calibration.options.ood_score, distance)
    ood = scores["default"] > thresholds.ood

    classes = thresholds.decide(probabilities)
    members = prediction_sets(probabilities, classes, thresholds.set_bounds, calibration.options.coverage)
    if thresholds.least_confidence is None:
        unsure = members.sum(1) > 1
    else:
        unsure = probabilities.gather(1, classes[:, None])[:, 0] < thresholds.least_confidence
    samples = flatten(samples, familiarity)
    return Prediction(classes, samples, uncertainty, scores, ood, members, unsure, familiarity, paper, signature)
