"""Rows that chains of shared keys tie together."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def connect(count: int, pairs: np.ndarray) -> np.ndarray:
    """Returns a number for each of `count` things, shared by all that a chain of `pairs` [links, 2] joins."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if not count:
        return np.zeros(0, int)
    graph = coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def tie_rows(count: int, columns: Iterable[Any]) -> np.ndarray:
    """Returns a number for each row, shared by rows with an equal key in any column. An empty key ties nothing."""
    links = [np.zeros((0, 2), int)]
    for column in columns:
        keys = np.asarray(column, object)
        codes = pd.factorize(np.where(pd.isna(keys), "", keys))
        rows = np.flatnonzero((codes[1] != "")[codes[0]])
        _, first, key_of_row = np.unique(codes[0][rows], return_index=True, return_inverse=True)
        links.append(np.stack([rows, rows[first][key_of_row]], 1))
    return connect(count, np.concatenate(links))
