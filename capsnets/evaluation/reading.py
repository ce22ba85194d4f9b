"""A run's predictions, read back from their file."""

from pathlib import Path

import numpy as np
import pandas as pd

from capsnets.formats.tables import read_table
from capsnets.predictions.table import FLAGS, NUMBERS, PER_CLASS
from capsnets.targets import target_of_table


def read_predictions(path: str | Path) -> pd.DataFrame:
    """Read a run's predictions.

    Args:
        path: The file predictions.csv.

    Returns:
        The table. Labels, groups and the user's columns are text.
    """
    table = read_table(Path(path).expanduser())
    of_findings = target_of_table(table.columns).columns
    for name in table.columns:
        kind = name.partition("_")[0] if name in of_findings else name
        if kind in NUMBERS or name.startswith(PER_CLASS):
            table[name] = table[name].replace("", "nan").astype(np.float32)
        elif kind == "prediction" != name:
            table[name] = pd.to_numeric(table[name]).astype("Int8")
        elif kind in FLAGS:
            table[name] = table[name].str.lower() == "true"
    return table
