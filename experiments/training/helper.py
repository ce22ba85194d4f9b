"""A DDP rank other than the first: python -m experiments.training.helper FOLDER PORT RANK."""

import logging
import sys
from pathlib import Path

from experiments.console import describe_error, start_logging
from experiments.machine import keep_freed_memory
from experiments.run import read_config, read_record
from experiments.training.fit import Training
from experiments.training.processes import Peers

if __name__ == "__main__":
    folder, (port, rank) = Path(sys.argv[1]), map(int, sys.argv[2:])
    start_logging(logging.ERROR)
    keep_freed_memory()
    try:
        Training(read_config(folder), folder, read_record(folder)["id"]).fit(Peers(rank, port))
    except Exception as error:
        sys.exit(f"Process {rank} stopped: {describe_error(error)}")
