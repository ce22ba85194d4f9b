"""The committed results: a row for each run, and a row for each paired difference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from filelock import FileLock

from benchmarks import scoring
from benchmarks.catalogue import BENCHMARKS, PEERS
from benchmarks.runs import Run
from benchmarks.settings import digest
from capsnets.formats.tables import write_table
from capsnets.predictions import Predictions

RESULTS = Path(__file__).parent / "results"
_RUN_KEYS = ["benchmark", "model", "seed"]
_PAIR_KEYS = ["benchmark", "control", "score"]


def _read(file: Path, keys: Sequence[str]) -> pd.DataFrame:
    return pd.read_csv(file, dtype={"commit": str, "settings": str}) if file.exists() else pd.DataFrame(columns=keys)


def read_runs(results: Path = RESULTS) -> pd.DataFrame:
    return _read(results / "runs.csv", [*_RUN_KEYS, "settings"])


def read_differences(results: Path = RESULTS) -> pd.DataFrame:
    return _read(results / "differences.csv", _PAIR_KEYS)


def stale(runs: pd.DataFrame) -> pd.Series:
    """Returns for each row whether its command now resolves to other settings."""
    rows = zip(runs["benchmark"], runs["model"], runs["settings"], strict=True)
    return pd.Series([digest(name, model) != settings for name, model, settings in rows], runs.index, bool)


def _shortened(cell: object) -> object:
    """To significant digits, since an interval that just leaves out zero must not come to end on it."""
    return float(f"{cell:.5g}") if isinstance(cell, float) else cell


def _write(file: Path, kept: pd.DataFrame, new: Sequence[Mapping[str, object]], keys: list[str]) -> None:
    if rows := [*kept.to_dict("records"), *new]:
        write_table(file, pd.DataFrame(rows).dropna(axis=1, how="all").sort_values(keys).map(_shortened))
    else:
        file.unlink(missing_ok=True)


def _parts(run: Run) -> dict[str, Predictions]:
    """Returns the predictions by the prefix of their scores."""
    whole = scoring.read(run.folder)
    parts = BENCHMARKS[run.benchmark].parts.items()
    return {"": whole} | {f"{name}/": whole.with_table(whole.table[chosen(whole.table)]) for name, chosen in parts}


def scores_of(run: Run) -> dict[str, float]:
    benchmark = BENCHMARKS[run.benchmark]
    scores = benchmark.scores(run.folder, run.needed_folder)
    for prefix, predictions in _parts(run).items() if benchmark.parts else ():
        scores |= {prefix + name: value for name, value in scoring.scores_of(predictions).items()}
    return scores


def _differences(run: Run, control: str, seeds: Sequence[int]) -> Iterator[dict[str, object]]:
    """The seeds that both models have are compared. A peer's one run stands against each seed."""
    main = BENCHMARKS[run.benchmark].models[0]
    pairs = {
        seed: (replace(run, model=main, seed=seed), replace(run, model=control, seed=0 if control in PEERS else seed))
        for seed in seeds
    }
    found = {seed: list(map(_parts, pair)) for seed, pair in pairs.items() if all(one.is_finished for one in pair)}
    for prefix in next(iter(found.values()))[0] if found else ():
        first, second = ({seed: pair[side][prefix] for seed, pair in found.items()} for side in (0, 1))
        for row in scoring.differences(first, second).to_dict("records"):
            keys = {"benchmark": run.benchmark, "control": control, "score": prefix + row.pop("score")}
            yield keys | {"seeds": len(found)} | row


def record(run: Run, results: Path = RESULTS) -> dict[str, float]:
    """Replaces the run's row, the model's rows with other settings, and the differences that the run is in."""
    benchmark, settings, scores = BENCHMARKS[run.benchmark], digest(run.benchmark, run.model), scores_of(run)
    facts = {name: value for name, value in run.facts.items() if name != "finished"}
    row = {"benchmark": run.benchmark, "model": run.model, "seed": run.seed, "settings": settings, **facts, **scores}
    results.mkdir(parents=True, exist_ok=True)
    with FileLock(results / ".runs.csv.lock"):
        runs = read_runs(results)
        is_same_model = (runs["benchmark"] == run.benchmark) & (runs["model"] == run.model)
        is_replaced = is_same_model & ((runs["seed"] == run.seed) | (runs["settings"] != settings))
        _write(results / "runs.csv", runs[~is_replaced], [row], _RUN_KEYS)
        if benchmark.is_paired:
            main, *others = benchmark.models
            controls = others if run.model == main else [run.model]
            runs, known = read_runs(results), read_differences(results)
            seeds = runs.loc[(runs["benchmark"] == run.benchmark) & (runs["model"] == main), "seed"].tolist()
            new = [row for control in controls for row in _differences(run, control, seeds)]
            is_replaced = (known["benchmark"] == run.benchmark) & known["control"].isin(controls)
            _write(results / "differences.csv", known[~is_replaced], new, _PAIR_KEYS)
    return scores
