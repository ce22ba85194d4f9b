"""From a Predictor's answers to the predictions table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from capsnets.questions.evidence import Evidence
from capsnets.targets import Target
from capsnets.uncertainty.calibrated import CalibratedModel
from capsnets.uncertainty.columns import by_class
from capsnets.uncertainty.drawing import Draws
from capsnets.uncertainty.prediction import Prediction
from datamodules.columns import SAMPLE
from datamodules.manifest import Place


def tabulate(model: CalibratedModel, draws: Draws | Evidence, prediction: Prediction | None = None) -> pd.DataFrame:
    """Returns a row for each sample: the answers, and what else the scores are computed from."""
    return model.judge.tabulate(draws.logits, prediction or model.interpret(draws))


def tabulate_frames(
    target: Target, answers: pd.DataFrame, shares: Tensor, names: Sequence[str], places: Sequence[Sequence[Place]]
) -> pd.DataFrame:
    """Returns a row for each frame of these samples. `share` is in the answer, and `share_<class>` in each class."""
    rows = [{SAMPLE: name, **place} for name, frames in zip(names, places, strict=True) for place in frames]
    leading = torch.from_numpy(np.repeat(target.leading(answers), list(map(len, places)))).long()
    columns = {"share": shares.gather(1, leading[:, None])[:, 0].numpy(), **by_class("share_", target.names, shares)}
    table = pd.DataFrame(rows, dtype=object).astype({"frame": int, "slices": int})
    return pd.concat([table, pd.DataFrame(columns)], axis=1)
