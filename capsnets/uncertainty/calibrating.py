"""Fitting a calibration, part by part."""

from collections.abc import Iterable, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

import torch
from torch import Tensor

from capsnets.uncertainty.calibration import Calibration, ConformalScores, HeldOut, Novelty, require_operating_point
from capsnets.uncertainty.density import fit_gaussian
from capsnets.uncertainty.flattening import fit_ramp
from capsnets.uncertainty.neighbours import fit_neighbours
from capsnets.uncertainty.options import CalibrationOptions, OodScore
from capsnets.uncertainty.prediction import Draws, Prediction, interpret
from capsnets.uncertainty.shift import MOST_IMAGES
from capsnets.uncertainty.temperature import fit_temperature
from capsnets.uncertainty.thresholds import find_thresholds
from datamodules.batches import Split

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor

Batches = Iterable[tuple[Tensor, Tensor]]


def _groups(batches: Batches, count: int, first: int) -> Tensor:
    """The patients, numbered from `first`. Plain batches name none, so each image is its own."""
    if not isinstance(batches, Split) or batches.units is None:
        return first + torch.arange(count)
    return first + torch.from_numpy(batches.units[batches.rows]).unique(return_inverse=True)[1]


def fit_calibration(
    predictor: "Predictor", train: Batches | None, val: Batches, held_out: Batches, options: CalibrationOptions
) -> tuple[Calibration, Draws, Tensor]:
    """See `Predictor.calibrate`. Also returns the draws and labels of `val`."""
    require_operating_point(options, predictor.classes)
    density, neighbours = predictor.calibration.novelty.density, predictor.calibration.novelty.neighbours
    val_draws, val_labels = predictor.draw_all(val, layers=options.layers)
    if train is not None:
        draws, labels = predictor.draw_all(train, sample=False, layers=options.layers)
        density = [fit_gaussian(features, labels) for features in draws.features]
        neighbours = list(map(fit_neighbours, density, draws.features, val_draws.features))
    # An operating point and a risk rest on what is fitted here, so they come last.
    fitted = Calibration(
        options=replace(options, positive=None, sensitivity=None, specificity=None, risk=None),
        seed=predictor.seed,
        temperature=fit_temperature(val_draws.logits, val_labels),
        novelty=Novelty(density, neighbours),
    )

    def answer(draws: Draws) -> Prediction:
        return interpret(draws, fitted, find_thresholds(fitted, predictor.classes))

    if options.flatten:
        unflattened = answer(val_draws)
        ramp = fit_ramp(unflattened.ood_scores["density"], unflattened.probabilities)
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
