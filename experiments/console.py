"""What the terminal shows."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from datamodules.progress import PACKAGES, Messages, printable

console = Console(markup=False, highlight=False, emoji=False)
INPUT_ERRORS = (ValueError, OSError, FloatingPointError, MemoryError)  # reported in a line, with no traceback


def start_logging(level: int = logging.INFO) -> None:
    """Send the packages' messages to the terminal, each once a job."""
    handler = Messages(to_stdout=True)
    for name in PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


@contextmanager
def only_warnings(shows: Callable[[str], bool]) -> Iterator[None]:
    """Within this, the terminal gets errors and the warnings that `shows` accepts, but no other message or table."""

    def accepts(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or shows(record.getMessage())

    loggers = {logger: logger.level for logger in map(logging.getLogger, PACKAGES)}
    handlers = {handler for logger in loggers for handler in logger.handlers}
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    for handler in handlers:
        handler.addFilter(accepts)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(accepts)
        for logger, level in loggers.items():
            logger.setLevel(level)


@contextmanager
def without_notes(*names: str) -> Iterator[None]:
    """Within this, the loggers with these names give only their warnings."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    for name in names:
        logging.getLogger(name).addFilter(is_warning)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(is_warning)


def wants_traceback() -> bool:
    return os.environ.get("CAPSNETS_DEBUG", "") not in ("", "0")


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        full = "space" in error.strerror or "quota" in error.strerror or "too large" in error.strerror
        return f"{where}{error.strerror}. {'Free some space' if full else 'Check the path and its permissions'}."
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
        return "Out of memory. Lower data.batch_size or data.image_size."
    if isinstance(error, RuntimeError) and 'Could not detect "srun"' in str(error):  # submitit's words
        return "Slurm's srun was not found. Start the sweep on a cluster's login node, or use hydra/launcher=joblib."
    if isinstance(error, RuntimeError) and str(error).startswith("Early stopping conditioned on"):  # Lightning's
        return str(error)
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer", str(error)):  # Gloo's
        return "Another process of this job has stopped. See its message, and go on with resume=."
    if isinstance(error, INPUT_ERRORS):
        return str(error)
    return f"{type(error).__name__}: {error}\nThis looks like a bug. Set CAPSNETS_DEBUG=1 to see where it arose."


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if not logging.getLogger(__name__).isEnabledFor(logging.INFO):
        return
    table = Table(box=None, header_style="bold")
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    (console if console.is_terminal else Console(width=200)).print(table)
