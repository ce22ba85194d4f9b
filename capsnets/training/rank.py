"""A helper of a fit in Python: python -m capsnets.training.rank PORT RANK, with its pickled work on standard input."""

import logging
import pickle
import sys

from capsnets.training.processes import LocalProcesses, leaving_the_group, report_ready

if __name__ == "__main__":
    port, rank = map(int, sys.argv[1:])
    logging.disable(logging.WARNING)
    work = pickle.loads(sys.stdin.buffer.read())
    report_ready()
    with leaving_the_group():
        work(LocalProcesses(rank, port))
