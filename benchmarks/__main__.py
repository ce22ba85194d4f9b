"""Runs the benchmarks at the shipped defaults, and writes the docs' tables from their results."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import Timeout

from benchmarks.catalogue import BENCHMARKS, PEERS
from benchmarks.records import RESULTS, record
from benchmarks.runs import Run
from experiments.config.composing import key_of
from experiments.config.identity import is_incidental


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("action", choices=["run", "collect"], help="collect scores the finished runs again")
    parser.add_argument("words", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; or data.cache_gb=100")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--models", nargs="+", help="by default, all that a benchmark has")
    parser.add_argument("--data", type=Path, default=os.environ.get("CAPSNETS_DATA") or "data")
    parser.add_argument("--out", type=Path, default="outputs/benchmarks", help="the folder of the runs")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of runs.csv and differences.csv")
    parser.add_argument("--empty-cache", action="store_true", help="start each run with an empty cache, to time it")
    return parser


def _chosen(names: list[str], options: argparse.Namespace) -> Iterator[Run]:
    """All benchmarks get their first seed before any gets a second."""
    for seed in options.seeds:
        for name in names or BENCHMARKS:
            for model in BENCHMARKS[name].models:
                if model in (options.models or [model]):
                    seed_of_model = 0 if model in PEERS else seed
                    yield Run(name, model, seed_of_model, options.data.absolute(), options.out.absolute())


def _record(run: Run, results: Path) -> None:
    scores = ", ".join(f"{name} {value:.4g}" for name, value in record(run, results).items())
    print(f"{run}, {run.facts['seconds']:.0f} s: {scores}", flush=True)


def _finish(run: Run, incidental: list[str], options: argparse.Namespace, waits: bool) -> None:
    if run.is_finished:
        return
    if run.needed:
        _finish(run.needed, incidental, options, waits)
    with run.lock.acquire(blocking=waits):
        if not run.is_finished:
            run.perform(incidental, options.empty_cache)
            _record(run, options.results)


def _run_all(runs: list[Run], incidental: list[str], options: argparse.Namespace) -> None:
    """A run that another process has is put off until the end. A failure leaves the others to run."""
    failures = []
    for waits in False, True:
        put_off = []
        for run in runs:
            try:
                _finish(run, incidental, options, waits)
            except Timeout:
                put_off.append(run)
            except ChildProcessError as error:
                print(error, flush=True)
                failures.append(str(run))
        runs = put_off
    if failures:
        sys.exit(f"These runs failed: {', '.join(failures)}.")


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    incidental = [word for word in options.words if "=" in word]
    names = [word for word in options.words if word not in incidental]
    for name in set(names) - BENCHMARKS.keys():
        parser.error(f"There is no benchmark {name}. Choose from {', '.join(BENCHMARKS)}.")
    for key in map(key_of, incidental):
        if not is_incidental(key) or key in ("as_published", "out", "resume", "plugins"):
            parser.error(f"{key} could change a figure, and the benchmarks are of the defaults. Leave it out.")
    runs = list(dict.fromkeys(_chosen(names, options)))
    for model in set(options.models or []) - {run.model for run in runs}:
        parser.error(f"None of these benchmarks has the model {model}.")
    if options.action == "run":
        _run_all(runs, incidental, options)
    else:
        for run in filter(lambda run: run.is_finished, runs):
            _record(run, options.results)


if __name__ == "__main__":
    main()
