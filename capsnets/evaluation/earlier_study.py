"""How a study of formats 2 to 5 ends. Each fold was calibrated on images of its own, but for its operating point."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from capsnets.evaluation.out_of_fold import stacked
from capsnets.predictions import Predictions
from capsnets.targets.classes import Classes
from capsnets.uncertainty.calibration import ConformalScores, HeldOut
from capsnets.uncertainty.options import CalibrationOptions
from capsnets.uncertainty.predictor import Predictor
from capsnets.uncertainty.questions import options_of_question
from capsnets.uncertainty.thresholds import choose_point


def _decided_by_others(fold: Predictions, others: Predictions, options: CalibrationOptions) -> Predictions:
    decided = []
    for (name, answers), theirs in zip(fold.answers.items(), others.questions.values(), strict=True):
        classes = list(answers.classes)
        held_out = (
            HeldOut(**Predictions(Classes(classes), theirs.table).anonymous()) if len(theirs.table) else HeldOut()
        )
        asked = options_of_question(options, name, classes, held_out) if name else options
        point = choose_point(asked, held_out, classes)
        decided.append(
            answers.decided_at((classes.index(str(asked.positive)), point.threshold)) if point else answers.table
        )
    return fold.with_table(fold.target.join_tables(decided))


def decided_by_others(folds: Sequence[Predictions], options: CalibrationOptions) -> list[Predictions]:
    """Returns each fold's predictions at the operating point that the other folds' give."""
    if not options.has_point:
        return list(folds)
    return [
        _decided_by_others(fold, stacked([other for other in folds if other is not fold]), options) for fold in folds
    ]


def calibrate_final(predictor: Predictor, tested: Sequence[Predictions], options: CalibrationOptions) -> None:
    """Rests the sets, a risk and an operating point on the folds' answers."""
    predictions, before = stacked(tested), predictor.calibration
    folds = HeldOut(**predictions.anonymous())
    fitted = replace(before, conformal=ConformalScores.of(folds), operating=folds, out_of_fold=folds)
    if len(predictor.models) > 1:  # These are the folds' own networks, so their scores say what is usual for it.
        scores = predictions.scorable.once.ood_scores()
        typical = {name: torch.tensor(scores[name]).float() for name in before.novelty.ood_scores}
        fitted = replace(fitted, known=folds, novelty=replace(before.novelty, ood_scores=typical))
    point = {name: getattr(options, name) for name in ("positive", "sensitivity", "specificity")}
    predictor.calibration = fitted.with_options(**point)
