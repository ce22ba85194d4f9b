"""From a Predictor's answers to the predictions table."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from capsnets.evaluation.table import SCORE_COLUMNS, format_sets
from capsnets.uncertainty.conformal import prediction_sets
from capsnets.uncertainty.prediction import Draws, Prediction
from capsnets.uncertainty.thresholds import bounds_of_sets

if TYPE_CHECKING:
    from capsnets.uncertainty.predictor import Predictor

UNREADABLE = "unreadable file"
UNFAMILIAR = "unfamiliar image"
AMBIGUOUS = "several classes are possible"
TOO_RISKY = "confidence too low for the risk"
UNCALIBRATED = "the model has no calibration"


def _reasons(predictor: "Predictor", prediction: Prediction) -> list[str | None]:
    doubt = AMBIGUOUS if predictor.calibration.options.risk is None else TOO_RISKY
    if not predictor.is_calibrated:
        doubt = UNCALIBRATED
    flags = zip(prediction.ood.tolist(), prediction.unsure.tolist(), strict=True)
    return [UNFAMILIAR if ood else doubt if unsure else None for ood, unsure in flags]


def tabulate(predictor: "Predictor", draws: Draws, prediction: Prediction | None = None) -> pd.DataFrame:
    """A row for each image: the answers, and then what else the scores are computed from."""
    prediction = prediction or predictor.interpret(draws)
    calibration = predictor.calibration
    classes = predictor.classes
    probabilities = prediction.probabilities
    predicted = prediction.classes[:, None]
    paper = prediction.paper
    unknown = torch.full((len(probabilities),), torch.nan)

    def by_class(prefix: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {prefix + name: own for name, own in zip(classes, values.T, strict=True)}

    columns = {
        "prediction": np.array(classes, dtype=object)[prediction.classes.numpy()],
        "confidence": probabilities.gather(1, predicted)[:, 0],
        **by_class("p_", probabilities),
        "aleatoric": prediction.uncertainty.aleatoric,
        "epistemic": prediction.uncertainty.epistemic,
        "ood_score": prediction.ood_scores["default"] if predictor.is_calibrated else unknown,
        "ood": prediction.ood,
        "prediction_set": format_sets(prediction.prediction_set.numpy(), classes),
        "refer": prediction.refer,
        "error": [None] * len(probabilities),
        "reason": pd.Series(_reasons(predictor, prediction), dtype=object),
        "familiarity": prediction.familiarity,
        "paper_confidence": paper.probabilities.gather(1, predicted)[:, 0],
        "paper_aleatoric": paper.aleatoric,
        "paper_epistemic": paper.epistemic,
        **{f"ood_{name}": prediction.ood_scores.get(name, unknown) for name in SCORE_COLUMNS},
    }
    if point := predictor.thresholds.operating_point:
        columns["threshold"] = torch.full_like(unknown, point[1])
    for kind in "marginal", "per_class":
        bounds = bounds_of_sets(calibration, len(classes), kind)
        members = prediction_sets(probabilities, prediction.classes, bounds, calibration.options.coverage)
        columns[f"{kind}_set"] = format_sets(members.numpy(), classes)
    columns |= by_class("paper_p_", paper.probabilities)
    columns |= by_class("uncalibrated_", draws.logits.softmax(-1).mean(0))
    return pd.DataFrame({name: part.numpy() if torch.is_tensor(part) else part for name, part in columns.items()})


def with_unreadable(answers: pd.DataFrame, names: Sequence[str], errors: Mapping[int, str]) -> pd.DataFrame:
    """A row for each name. An image that cannot be read is referred."""
    table = answers.reindex(range(len(names)))
    table["path"] = pd.Series(names, dtype=object)
    table["error"] = pd.Series(map(errors.get, range(len(names))), dtype=object)
    table["refer"] = table["refer"].ne(False)
    table["reason"] = table["reason"].astype(object).mask(table["error"].notna(), UNREADABLE)
    return table
