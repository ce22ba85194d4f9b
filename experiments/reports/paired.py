"""Each model of a sweep against the first, on the same test images."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from capsnets.evaluation.comparison import compare_models
from capsnets.predictions import Predictions
from experiments.runs.results import Result

log = logging.getLogger(__name__)


class Difference(NamedTuple):
    label: str
    first: str
    column: str
    score: str
    difference: float
    low: float
    high: float
    seeds: int


def _seed_pairs(runs: Sequence[Result], first_runs: Sequence[Result]) -> list[tuple[Result, Result]]:
    """Pairs the seeds that both have. If they share none, any seed is as good a partner as another."""
    by_seed = {run.config["seed"]: run for run in first_runs}
    shared = [(run, by_seed[run.config["seed"]]) for run in runs if run.config["seed"] in by_seed]
    return shared or list(zip(runs, first_runs, strict=False))


def _difference(runs: Sequence[Result], first_runs: Sequence[Result]) -> Difference:
    pairs = _seed_pairs(runs, first_runs)
    tables = []
    for repeat, pair in enumerate(pairs, 1):
        for run in pair:
            predictions = Predictions.read(run.folder / "predictions.csv")
            tables.append(predictions.table.assign(model=run.label, repeat=str(repeat)))
    score = predictions.target.compared_scores[0]
    row = compare_models(predictions.with_table(pd.concat(tables, ignore_index=True)), [score]).iloc[0]
    first, run = first_runs[0], runs[0]
    return Difference(run.label, first.label, run.column, score, row["difference"], row["low"], row["high"], len(pairs))


def paired_differences(runs: Sequence[Result]) -> Iterator[Difference]:
    """The first model is the one that its sweep named first. Among single runs, it is the first in `runs`."""
    for column in sorted({run.column for run in runs}):
        on_set = [run for run in runs if run.column == column]
        by_label = defaultdict(list)
        for run in on_set:
            by_label[run.label].append(run)
        first_runs = by_label.pop(min(on_set, key=lambda run: run.record.get("job", math.inf)).label)
        for label, others in by_label.items():
            try:
                difference = _difference(others, first_runs)
            except (ValueError, OSError) as error:
                log.warning(f"{label} gets no paired interval on {column}: {error}")
            else:
                if not math.isnan(difference.low):
                    yield difference
