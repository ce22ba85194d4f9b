"""One question's answers as columns of the predictions table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.predictions import SCORE_COLUMNS
from capsnets.questions.answers import format_sets
from capsnets.uncertainty.calibration import Calibration
from capsnets.uncertainty.prediction import Prediction
from capsnets.uncertainty.questions import Question
from capsnets.uncertainty.thresholds import confidence_in

UNREADABLE = "unreadable file"
UNFAMILIAR = "unfamiliar image"
TOO_RISKY = "confidence too low for the risk"
UNCALIBRATED = "the model has no calibration"


def by_class(prefix: str, classes: Sequence[str], values: Tensor) -> dict[str, np.ndarray]:
    return {prefix + name: column.numpy() for name, column in zip(classes, values.T, strict=True)}


def decisions(question: Question, probabilities: Tensor, flattened: Tensor, ood: Tensor) -> pd.DataFrame:
    """Returns the columns that samples and patients both have."""
    options = question.calibration.options
    classes, members, unsure = question.thresholds.judge(probabilities, options, flattened)
    reasons = question.thresholds.reasons(members)
    if options.risk is not None or not question.calibration.is_fitted:
        reasons[:] = TOO_RISKY if question.calibration.is_fitted else UNCALIBRATED
    reasons[~unsure.numpy()] = None
    reasons[ood.numpy()] = UNFAMILIAR
    columns = {
        "prediction": np.array(question.answers, dtype=object)[classes.numpy()],
        "confidence": confidence_in(classes, probabilities, flattened).numpy(),
        **by_class("p_", question.answers, probabilities),
        "ood": ood.numpy(),
        "prediction_set": format_sets(members.numpy(), question.answers),
        "refer": (ood | unsure).numpy(),
        "reason": pd.Series(reasons, dtype=object),
    }
    if point := question.thresholds.operating_point:
        columns["threshold"] = np.full(len(classes), point[1], np.float32)
    return pd.DataFrame(columns)


def doubt_columns(prediction: Prediction, calibration: Calibration, more: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the measures of uncertainty and of unfamiliar images, which every target has."""
    unknown = torch.full_like(prediction.familiarity, torch.nan)
    measures = {
        "aleatoric": prediction.uncertainty.aleatoric,
        "epistemic": prediction.uncertainty.epistemic,
        "ood_score": prediction.ood_scores["default"] if calibration.is_fitted else unknown,
        "familiarity": prediction.familiarity,
        **more,
        **{f"ood_{name}": prediction.ood_scores.get(name, unknown) for name in SCORE_COLUMNS},
    }
    return {name: column.numpy() for name, column in measures.items()} | {"error": [None] * len(unknown)}


def question_columns(question: Question, logits: Tensor, prediction: Prediction) -> pd.DataFrame:
    calibration, classes, paper = question.calibration, question.answers, prediction.paper
    probabilities, flattened = prediction.probabilities, prediction.uncertainty.probabilities
    measures = {
        "paper_confidence": paper.probabilities.gather(1, prediction.classes[:, None])[:, 0],
        "paper_aleatoric": paper.aleatoric,
        "paper_epistemic": paper.epistemic,
    }
    columns = doubt_columns(prediction, calibration, measures)
    for kind in () if question.name else ("marginal", "per_class"):
        of_kind = question.thresholds.for_sets(calibration, kind)
        members = of_kind.sets(probabilities, flattened, prediction.classes, calibration.options)
        columns[f"{kind}_set"] = format_sets(members.numpy(), classes)
    columns |= by_class("paper_p_", classes, paper.probabilities)
    columns |= by_class("uncalibrated_", classes, logits.softmax(-1).mean(0))
    return pd.concat([decisions(question, probabilities, flattened, prediction.ood), pd.DataFrame(columns)], axis=1)
