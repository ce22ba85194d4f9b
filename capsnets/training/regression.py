"""A Bayesian linear regression in its dual form, which says at once what it would predict for a patient left out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from capsnets.layers.shortcuts import fast_linear_layers

_NOISES = 0.03, 0.3, 2.0  # The labels' variance about the regression, as a share of the prior's.
_ROWS_AT_ONCE = 512


class Regression(NamedTuple):
    dual: Tensor  # [rows, columns]; the weights are the rows' features, summed with these
    left_out: Tensor  # [rows, columns]: each row's prediction from the other groups alone
    unexplained: float  # of the scored rows, by those predictions


def gram(rows: Tensor) -> Tensor:
    """Returns the products of all pairs of rows. These may be in half precision, and are widened a few at a time."""
    products = torch.zeros(len(rows), len(rows), dtype=torch.double)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = rows[mine := slice(start, start + _ROWS_AT_ONCE)].float()
        for other in range(0, start + 1, _ROWS_AT_ONCE):
            theirs = slice(other, other + _ROWS_AT_ONCE)
            with fast_linear_layers(block):
                products[mine, theirs] = nn.functional.linear(block, rows[theirs].float())
            products[theirs, mine] = products[mine, theirs].T.clone()
    return products


def _groups_by_size(groups: np.ndarray) -> list[Tensor]:
    """Returns [groups, size] of row numbers for each size, so that groups of one size are solved together."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return [torch.from_numpy(order[starts[sizes == size, None] + np.arange(size)]) for size in np.unique(sizes)]


def unexplained(predicted: Tensor, codes: Tensor) -> float:
    """Returns the share of the codes' variance that the predictions leave, at their best scale."""
    predicted, codes = (values - values.mean(0) for values in (predicted, codes))
    correlation = float(nn.functional.cosine_similarity(predicted.flatten(), codes.flatten(), dim=0))
    return 1 - correlation * abs(correlation)


def fit_regression(kernel: Tensor, codes: Tensor, groups: np.ndarray, scored: int) -> Regression:
    """Returns the fit whose noise predicts the first `scored` rows best, each without its own group."""
    fits, members = [], _groups_by_size(groups)
    for noise in _NOISES:
        covariance = kernel.clone()
        covariance.diagonal().add_(noise)
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        dual, left_out = precision @ codes, codes.clone()
        for rows in members:
            left_out[rows] -= torch.linalg.solve(precision[rows[:, :, None], rows[:, None]], dual[rows])
        fits.append(Regression(dual, left_out, unexplained(left_out[:scored], codes[:scored])))
    return min(fits, key=lambda fit: fit.unexplained)
