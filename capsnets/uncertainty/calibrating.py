"""Fitting a calibration, part by part."""

from collections.abc import Iterable, Sized
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut, Novelty, require_operating_point
from capsnets.uncertainty.density import fit_gaussian
from capsnets.uncertainty.drawing import Draws
from capsnets.uncertainty.flattening import fit_ramp
from capsnets.uncertainty.neighbours import fit_neighbours
from capsnets.uncertainty.options import CalibrationOptions, OodScore
from capsnets.uncertainty.prediction import Prediction, interpret
from capsnets.uncertainty.questions import questions_of
from capsnets.uncertainty.shift import MOST_IMAGES
from datamodules.load.subset import Subset

Batches = Iterable[Any]  # Each is a `Batch` or a pair (images, labels).


def _groups(batches: Batches, count: int, first: int) -> Tensor:
    """The patients, numbered from `first`. Plain batches name none, so each image is its own."""
    if not isinstance(batches, Subset):
        return first + torch.arange(count)
    return first + torch.from_numpy(batches.units).unique(return_inverse=True)[1]


def fit_calibration(
    predictor: CalibratedModel, train: Batches | None, val: Batches, held_out: Batches, options: CalibrationOptions
) -> tuple[Calibration, Draws, Tensor]:
    """See `Predictor.calibrate`. Also returns the draws and labels of `val`."""
    target = predictor.target
    require_operating_point(options, target)
    density, neighbours = predictor.calibration.novelty.density, predictor.calibration.novelty.neighbours
    val_draws, val_labels = predictor.draw_all(val, layers=options.layers)
    train_labels = []
    if train is not None:
        draws, labels = predictor.draw_all(train, sample=False, layers=options.layers)
        train_labels.append(labels)
        density = [fit_gaussian(features, target.clusters(labels)) for features in draws.features]
        neighbours = list(map(fit_neighbours, density, draws.features, val_draws.features))
    temperature, scales = target.fit_scales(val_draws.logits, val_labels, train_labels, predictor.calibration.scales)
    # An operating point and a risk rest on what is fitted here, so they come last.
    plain = replace(options.without_point(), risk=None)
    fitted = Calibration(
        options=plain, seed=predictor.seed, novelty=Novelty(density, neighbours), temperature=temperature, scales=scales
    )

    def answer(draws: Draws) -> Prediction:
        return interpret(draws, target, questions_of(fitted, target))

    if options.flatten:
        unflattened = answer(val_draws)
        pairs = zip(unflattened.of_questions, questions_of(fitted, target), strict=True)
        probabilities = [(own.probabilities, question.calibration.prevalence) for own, question in pairs]
        ramp = fit_ramp(unflattened.ood_scores["density"], probabilities)
        fitted = replace(fitted, novelty=Novelty(density, neighbours, ramp))
    parts = [(answer(val_draws), val_labels)]
    groups = _groups(val, len(val_labels), 0)
    if batches := held_out if isinstance(held_out, Sized) else list(held_out):
        draws, labels = predictor.draw_all(batches, layers=options.layers)
        parts.append((answer(draws), labels))
        own_groups = _groups(held_out, len(labels), len(groups))
        fitted = replace(fitted, conformal=ConformalScores.of(HeldOut(parts[1][0].probabilities, labels, own_groups)))
        groups = torch.cat([groups, own_groups])

    known = HeldOut(
        torch.cat([own.probabilities for own, _ in parts]), torch.cat([labels for _, labels in parts]), groups
    )
    rows = torch.randperm(len(known.labels), generator=torch.Generator().manual_seed(0))[:MOST_IMAGES]
    names = [name for name in get_args(OodScore) if name in parts[0][0].ood_scores]
    signatures = torch.cat([own.signature for own, _ in parts])
    novelty = replace(
        fitted.novelty,
        ood_scores={name: torch.cat([own.ood_scores[name] for own, _ in parts]) for name in names},
        signatures={"values": signatures[rows], "classes": known.probabilities.argmax(1)[rows]},
    )
    return replace(fitted, options=options, novelty=novelty, known=known, operating=known), val_draws, val_labels
