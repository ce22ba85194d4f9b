"""From a Predictor's answers to the predictions table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.predictions import SCORE_COLUMNS
from capsnets.questions.answers import AMBIGUOUS, UNCONFIRMED, format_sets
from capsnets.questions.evidence import Evidence
from capsnets.targets import Target
from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.drawing import Draws
from capsnets.uncertainty.prediction import Prediction
from capsnets.uncertainty.questions import Question
from capsnets.uncertainty.thresholds import bounds_of_sets, confidence_in, prediction_sets
from datamodules.columns import SAMPLE
from datamodules.manifest import Place

UNREADABLE = "unreadable file"
UNFAMILIAR = "unfamiliar image"
TOO_RISKY = "confidence too low for the risk"
UNCALIBRATED = "the model has no calibration"


def _by_class(prefix: str, classes: Sequence[str], values: Tensor) -> dict[str, np.ndarray]:
    return {prefix + name: column.numpy() for name, column in zip(classes, values.T, strict=True)}


def decisions(question: Question, probabilities: Tensor, flattened: Tensor, ood: Tensor) -> pd.DataFrame:
    """Returns the columns that samples and patients both have."""
    options = question.calibration.options
    classes, members, unsure = question.thresholds.judge(probabilities, options, flattened)
    reasons = np.where((members.sum(1) > 1).numpy(), AMBIGUOUS, UNCONFIRMED).astype(object)
    if options.risk is not None or not question.calibration.is_fitted:
        reasons[:] = TOO_RISKY if question.calibration.is_fitted else UNCALIBRATED
    reasons[~unsure.numpy()] = None
    reasons[ood.numpy()] = UNFAMILIAR
    columns = {
        "prediction": np.array(question.answers, dtype=object)[classes.numpy()],
        "confidence": confidence_in(classes, probabilities, flattened).numpy(),
        **_by_class("p_", question.answers, probabilities),
        "ood": ood.numpy(),
        "prediction_set": format_sets(members.numpy(), question.answers),
        "refer": (ood | unsure).numpy(),
        "reason": pd.Series(reasons, dtype=object),
    }
    if point := question.thresholds.operating_point:
        columns["threshold"] = np.full(len(classes), point[1], np.float32)
    return pd.DataFrame(columns)


def _tabulate(question: Question, logits: Tensor, prediction: Prediction) -> pd.DataFrame:
    calibration, classes, paper = question.calibration, question.answers, prediction.paper
    probabilities, flattened = prediction.probabilities, prediction.uncertainty.probabilities
    unknown = torch.full((len(probabilities),), torch.nan)
    measures = {
        "aleatoric": prediction.uncertainty.aleatoric,
        "epistemic": prediction.uncertainty.epistemic,
        "ood_score": prediction.ood_scores["default"] if calibration.is_fitted else unknown,
        "familiarity": prediction.familiarity,
        "paper_confidence": paper.probabilities.gather(1, prediction.classes[:, None])[:, 0],
        "paper_aleatoric": paper.aleatoric,
        "paper_epistemic": paper.epistemic,
        **{f"ood_{name}": prediction.ood_scores.get(name, unknown) for name in SCORE_COLUMNS},
    }
    columns: dict[str, Any] = {name: column.numpy() for name, column in measures.items()} | {
        "error": [None] * len(unknown)
    }
    for kind in () if question.name else ("marginal", "per_class"):
        bounds = bounds_of_sets(calibration, len(classes), kind)
        members = prediction_sets(probabilities, flattened, prediction.classes, bounds, calibration.options)
        columns[f"{kind}_set"] = format_sets(members.numpy(), classes)
    columns |= _by_class("paper_p_", classes, paper.probabilities)
    columns |= _by_class("uncalibrated_", classes, logits.softmax(-1).mean(0))
    return pd.concat([decisions(question, probabilities, flattened, prediction.ood), pd.DataFrame(columns)], axis=1)


def tabulate(model: CalibratedModel, draws: Draws | Evidence, prediction: Prediction | None = None) -> pd.DataFrame:
    """Returns a row for each sample: the answers, and what else the scores are computed from."""
    parts = (prediction or model.interpret(draws)).of_questions
    return model.target.join_tables(
        list(map(_tabulate, model.questions, model.target.split_logits(draws.logits), parts))
    )


def tabulate_frames(
    target: Target, answers: pd.DataFrame, shares: Tensor, names: Sequence[str], places: Sequence[Sequence[Place]]
) -> pd.DataFrame:
    """Returns a row for each frame of these samples. `share` is in the answer, and `share_<class>` in each class."""
    rows = [{SAMPLE: name, **place} for name, frames in zip(names, places, strict=True) for place in frames]
    leading = torch.from_numpy(np.repeat(target.leading(answers), list(map(len, places)))).long()
    columns = {"share": shares.gather(1, leading[:, None])[:, 0].numpy(), **_by_class("share_", target.names, shares)}
    table = pd.DataFrame(rows, dtype=object).astype({"frame": int, "slices": int})
    return pd.concat([table, pd.DataFrame(columns)], axis=1)
