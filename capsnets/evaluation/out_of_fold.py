"""Calibrating a study's models from the predictions of its folds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from capsnets.predictions import Predictions
from capsnets.uncertainty.calibrating import Labelled, fit_out_of_fold, joined_labelled, with_more_signatures
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.predictor import Predictor
from capsnets.uncertainty.tabulate import tabulate


def stacked(parts: Sequence[Predictions]) -> Predictions:
    return parts[0].with_table(pd.concat([part.table for part in parts], ignore_index=True))


def labelled_folds(folds: Sequence[Predictions]) -> list[Labelled]:
    """A patient of two sites has one number in both folds."""
    units = torch.from_numpy(stacked(folds).units.astype(np.int64)).split(list(map(len, folds)))
    return [
        Labelled(fold.evidence, fold.labels, groups) for fold, groups in zip(folds, units, strict=True) if fold.evidence
    ]


def calibrate_from(predictor: Predictor, folds: Labelled, options: CalibrationOptions) -> None:
    """Only the operating point is taken from `options`, since the fit had all the others."""
    point = {name: getattr(options, name) for name in ("positive", "sensitivity", "specificity")}
    predictor.calibration = fit_out_of_fold(
        predictor.calibration.with_options(**point, awaits_folds=False), predictor.target, folds
    )


def cross_calibrate(
    predictors: Sequence[Predictor], folds: Sequence[Predictions], options: CalibrationOptions
) -> list[Predictions]:
    """Calibrates each fold's model on the other folds' patients, and returns the answers that it then gives."""
    labelled, answered = labelled_folds(folds), []
    every = joined_labelled(labelled)
    for predictor, fold, (evidence, _, groups) in zip(predictors, folds, labelled, strict=True):
        calibrate_from(predictor, every.take(~torch.isin(every.groups, groups)), options)
        table = fold.table.drop(columns="threshold", errors="ignore").reset_index(drop=True)
        answered.append(replace(fold, table=table.assign(**tabulate(predictor, evidence))))
    return answered


def calibrate_final(predictor: Predictor, folds: Sequence[Predictions], options: CalibrationOptions) -> None:
    """An ensemble tests for a shift along its first member's axes, where that member's test images have places."""
    labelled = labelled_folds(folds)
    calibrate_from(predictor, joined_labelled(labelled), options)
    if len(predictor.models) > 1:
        predictor.calibration = with_more_signatures(predictor.calibration, predictor.target, labelled[0].evidence)
