"""Fitting a calibration on evidence: of held-out images, or of a cross-validation."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from capsnets.questions.evidence import Evidence, joined_evidence
from capsnets.questions.scaling import Background
from capsnets.targets import Target
from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.calibration import Calibration, HeldOut, Novelty, require_operating_point
from capsnets.uncertainty.density import fit_gaussian
from capsnets.uncertainty.judge import Judge
from capsnets.uncertainty.judges import judge_for
from capsnets.uncertainty.neighbours import blending, fit_neighbours, with_far
from capsnets.uncertainty.options import CalibrationOptions, OodScore
from capsnets.uncertainty.prediction import Prediction, evidence_of
from capsnets.uncertainty.shift import MOST_IMAGES
from capsnets.uncertainty.thresholds import unfamiliar_known
from datamodules.load.subset import Subset

Batches = Iterable[Any]  # Each is a `Batch` or a pair (images, labels).


class Labelled(NamedTuple):
    """These samples were answered by a model that had not trained on them."""

    evidence: Evidence
    labels: Tensor
    groups: Tensor  # a number for each patient

    def take(self, rows: Tensor) -> "Labelled":
        return Labelled(self.evidence.take(rows), self.labels[rows], self.groups[rows])


def joined_labelled(parts: Sequence[Labelled]) -> Labelled:
    evidence, labels, groups = zip(*parts, strict=True)
    return Labelled(joined_evidence(evidence), torch.cat(labels), torch.cat(groups))


def _labelled(model: CalibratedModel, batches: Batches, novelty: Novelty, layers: str, first: int) -> Labelled:
    """The patients are numbered from `first`. Plain batches name none, so each image is its own."""
    draws, labels = model.draw_all(batches, layers=layers)
    units = torch.from_numpy(batches.units) if isinstance(batches, Subset) else torch.arange(len(labels))
    return Labelled(evidence_of(draws, novelty), labels, first + units.unique(return_inverse=True)[1])


def _plain_judge(calibration: Calibration, target: Target) -> Judge:
    """An operating point and a risk rest on what is fitted here, so they play no part in it."""
    plain = replace(calibration, options=replace(calibration.options.without_point(), risk=None))
    return judge_for(target)(plain, target)


def _answer(calibration: Calibration, target: Target, evidence: Evidence) -> Prediction:
    return _plain_judge(calibration, target).interpret(evidence)


def _scaled(start: Calibration, target: Target, samples: Labelled, background: Background) -> Calibration:
    """Fits the scales and the flattening."""
    temperature, scales = target.fit_scales(
        samples.evidence.logits, samples.labels, background._replace(groups=samples.groups)
    )
    fitted = replace(start, temperature=temperature, scales=scales)
    if not start.options.flatten:
        return fitted
    judge = _plain_judge(fitted, target)
    ramp = judge.fit_ramp(judge.interpret(samples.evidence))
    return replace(fitted, novelty=replace(fitted.novelty, ramp=ramp))


def _with_known(fitted: Calibration, parts: Sequence[Labelled], answers: Sequence[Prediction]) -> Calibration:
    """Keeps the answers that an operating point and the threshold for unfamiliar images are chosen on."""
    samples = joined_labelled(parts)
    known = HeldOut(torch.cat([answer.probabilities for answer in answers]), samples.labels, samples.groups)
    names = [name for name in get_args(OodScore) if name in answers[0].ood_scores]
    scores = {name: torch.cat([answer.ood_scores[name] for answer in answers]) for name in names}
    return replace(fitted, novelty=replace(fitted.novelty, ood_scores=scores), known=known, operating=known)


def _with_signatures(fitted: Calibration, answers: Sequence[Prediction]) -> Calibration:
    values = torch.cat([answer.signature for answer in answers])
    classes = torch.cat([answer.alike for answer in answers])
    rows = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))[:MOST_IMAGES]
    signatures = {"values": values[rows], "classes": classes[rows]}
    return replace(fitted, novelty=replace(fitted.novelty, signatures=signatures))


def fit_novelty(model: CalibratedModel, train: Batches, layers: str) -> tuple[Novelty, Tensor]:
    """Returns the model of familiar images, and the labels of the images that it was fitted on."""
    draws, labels = model.draw_all(train, sample=False, layers=layers)
    density = [fit_gaussian(features, model.target.clusters(labels)) for features in draws.features]
    neighbours = list(map(fit_neighbours, density, draws.features))
    if all(getattr(member, "parts", None) for member in model.models):  # It was measured for these models alone.
        has_best_class = model.target.has_probabilities and len(model.target.questions) == 1
        neighbours = [blending(of_model, has_best_class) for of_model in neighbours]
    return Novelty(density, neighbours), labels


def fit_calibration(
    model: CalibratedModel, train: Batches | None, val: Batches, held_out: Batches, options: CalibrationOptions
) -> tuple[Calibration, Labelled]:
    """See `Predictor.calibrate`. Also returns the evidence of `val`."""
    target, before = model.target, model.calibration
    require_operating_point(options, target)
    novelty = Novelty(before.novelty.density, before.novelty.neighbours)
    train_labels: list[Tensor] = []
    if train is not None:
        novelty, *train_labels = fit_novelty(model, train, options.layers)
    parts = [first := _labelled(model, val, novelty, options.layers, 0)]
    if train is not None:
        pairs = zip(novelty.neighbours, first.evidence.distances, strict=True)
        novelty = replace(novelty, neighbours=[with_far(*pair, first.evidence) for pair in pairs])
    if batches := held_out if isinstance(held_out, Sized) else list(held_out):
        parts.append(_labelled(model, batches, novelty, options.layers, len(first.labels)))
    weights = before.class_weights
    background = Background(torch.cat([first.labels, *train_labels]), weights, before.scales, options.is_earlier)
    start = Calibration(options=options, seed=model.seed, novelty=novelty, class_weights=weights)
    fitted = _scaled(start, target, first, background)
    answers = [_answer(fitted, target, part.evidence) for part in parts]
    for answer, (_, labels, groups) in zip(answers[1:], parts[1:], strict=True):
        fitted = replace(fitted, conformal=judge_for(target).conformal(HeldOut(answer.probabilities, labels, groups)))
    return _with_signatures(_with_known(fitted, parts, answers), answers), first


def fit_out_of_fold(before: Calibration, target: Target, folds: Labelled) -> Calibration:
    """Calibrates a model on what other models, trained as it was, said of the patients that they had not seen.

    The model keeps its options, its class weights and its density. All that labels have a part in is fitted anew.
    """
    folds = folds._replace(groups=folds.groups.unique(return_inverse=True)[1])
    distances = folds.evidence.distances.mean(0)
    neighbours = [with_far(of_model, distances, folds.evidence) for of_model in before.novelty.neighbours]
    novelty = Novelty(before.novelty.density, neighbours, signatures=before.novelty.signatures)
    start = Calibration(options=before.options, seed=before.seed, novelty=novelty, class_weights=before.class_weights)
    fitted = _scaled(start, target, folds, Background(folds.labels, before.class_weights))
    fitted = _with_known(fitted, [folds], [_answer(fitted, target, folds.evidence)])
    known = replace(fitted.known, ood=unfamiliar_known(fitted))
    return replace(
        fitted, conformal=judge_for(target).conformal(known), known=known, operating=known, out_of_fold=known
    )


def with_more_signatures(calibration: Calibration, target: Target, evidence: Evidence) -> Calibration:
    """The test for a shift needs no labels, so it can use the images that this very model was tested on."""
    answers, kept = _answer(calibration, target, evidence), calibration.novelty.signatures
    more = {"values": answers.signature, "classes": answers.alike}
    signatures = {name: torch.cat([kept[name], part])[:MOST_IMAGES] for name, part in more.items()}
    return replace(calibration, novelty=replace(calibration.novelty, signatures=signatures))
