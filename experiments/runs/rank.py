"""A local rank other than the first: python -m experiments.runs.rank FOLDER PORT RANK."""

import logging
import sys
from pathlib import Path

from capsnets.plugins import import_plugins
from capsnets.training.processes import LocalProcesses, leaving_the_group, report_ready
from experiments.config.tree import to_config
from experiments.console import describe_error, start_logging
from experiments.runs.machine import keep_freed_memory
from experiments.runs.records import read_config
from experiments.runs.training import RunTraining

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    port, rank = map(int, sys.argv[2:])
    start_logging(logging.ERROR)
    keep_freed_memory()
    try:
        tree = read_config(folder)  # The first rank has just written it, with the plugins of the present command.
        import_plugins(tree["plugins"])
        training = RunTraining(to_config(tree), folder)
        report_ready()
        with leaving_the_group():
            training.fit(LocalProcesses(rank, port), is_first=False)
    except Exception as error:
        sys.exit(f"Process {rank} stopped: {describe_error(error)}")
