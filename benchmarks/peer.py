"""What another library needs of one of our runs: its splits, and a table of predictions in our form."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import scoring
from capsnets.formats.tables import write_table
from capsnets.questions.order import expected_grades, line_for, rounded_grades
from capsnets.targets import Findings, Grades, Number
from capsnets.targets.grades import EXPECTED
from datamodules.load.subset import Subset
from datamodules.manifest import Manifest
from experiments.config.schema import Config
from experiments.config.tree import to_config, with_values
from experiments.runs.records import read_config
from experiments.runs.training import data_of_run


def fits_of(run: Path, asked: Config) -> Iterator[tuple[Config, Manifest]]:
    """Yields the settings and the split of a training run, or of each fold of a study."""
    of_machine = {"data.cache_dir": asked.data.cache_dir, "data.cache_gb": asked.data.cache_gb}
    for folder in sorted(run.glob(f"folds/{read_config(run)['model']['name']}-*/")) or [run]:
        config = to_config(with_values(read_config(folder), of_machine))
        yield config, data_of_run(config, folder)


def names_of(samples: Subset) -> list[str]:
    return [samples.manifest.name_of(lead) for lead in samples.leads]


def write_predictions(folder: Path, ours: Path, answers: pd.DataFrame) -> None:
    """`answers` has a row for each sample's name, with the probabilities in the model's order or with the number."""
    reference = scoring.read(ours)
    target, rows = reference.target, reference.table
    table = rows[[title for title in ("path", "group", "copies", *target.label_columns) if title in rows]].copy()
    values = answers.loc[table["path"]].to_numpy(np.float32)
    if isinstance(target, Number):
        table["prediction"] = values[:, 0]
    else:
        table[target.probability_columns] = values
    if isinstance(target, Grades):  # It gets our rule, which raises the kappa and needs no labels.
        p = torch.tensor(values)
        table[EXPECTED] = expected_grades(p).numpy()
        table["prediction"] = np.array(target.names)[rounded_grades(p, line_for(p)).numpy()]
    elif not isinstance(target, Number | Findings):
        table["prediction"] = np.array(target.names)[values.argmax(1)]
    write_table(folder / "predictions.csv", table)
