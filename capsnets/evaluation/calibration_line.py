"""The calibration slope and intercept (Cox, 1958; Van Calster et al., 2019), for one class against the rest."""

import math

import numpy as np
import pandas as pd
from scipy import special

from capsnets.evaluation.intervals import ALPHA
from capsnets.questions.scores import LEAST_CASES

_NEAREST = 1e-6  # to 0 or 1; a probability in single precision says no more
_NO_ESTIMATE = math.nan, math.nan, math.nan


def _last_coefficient(
    x: np.ndarray, offset: np.ndarray, y: np.ndarray, units: np.ndarray
) -> tuple[float, float, float]:
    """Returns a logistic regression's last coefficient, with the interval of a one-step jackknife over patients."""
    from scipy.optimize import minimize

    def loss(b: np.ndarray) -> tuple[float, np.ndarray]:
        z = x @ b + offset
        return (np.logaddexp(0, z) - y * z).sum(), x.T @ (special.expit(z) - y)

    b = minimize(loss, np.zeros(x.shape[1]), jac=True).x
    p = special.expit(x @ b + offset)
    count = units.max() + 1
    slopes, curvatures = np.zeros((count, len(b))), np.zeros((count, len(b), len(b)))
    np.add.at(slopes, units, x * (y - p)[:, None])
    np.add.at(curvatures, units, (p * (1 - p))[:, None, None] * x[:, :, None] * x[:, None])
    steps = (np.linalg.pinv(curvatures.sum(0) - curvatures) @ slopes[..., None])[:, -1, 0]
    margin = special.stdtrit(count - 1, 1 - ALPHA / 2) * np.sqrt(np.square(steps).sum())
    return float(b[-1]), float(b[-1] - margin), float(b[-1] + margin)


def calibration_line(contrast: pd.DataFrame) -> dict[str, tuple[float, float, float]]:
    """Returns the slope, and the intercept for a slope of one, with their intervals. The table is `against_rest`."""
    y, units = contrast["is_true"].to_numpy(), pd.factorize(contrast["unit"])[0]
    line = dict.fromkeys(["calibration_slope", "calibration_intercept"], _NO_ESTIMATE)
    if min(len(np.unique(units[side])) for side in (y, ~y)) < LEAST_CASES:
        return line
    z, ones = special.logit(contrast["p"].to_numpy().clip(_NEAREST, 1 - _NEAREST)), np.ones((len(y), 1))
    if z[y].min() < z[~y].max() and z[~y].min() < z[y].max():  # classes that lie apart have no finite slope
        line["calibration_slope"] = _last_coefficient(np.column_stack([ones, z]), 0 * z, y, units)
    return line | {"calibration_intercept": _last_coefficient(ones, z, y, units)}
