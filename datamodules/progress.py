"""Progress bars and messages, in a terminal, a notebook or a log file."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any

from tqdm import tqdm

PACKAGES = "capsnets", "datamodules", "experiments"
_SECONDS_BETWEEN_LOGGED_BARS = 20  # at first
_MOST_SECONDS_BETWEEN_LOGGED_BARS = 1800
_ONLY_BAR: ContextVar[tqdm | None] = ContextVar("only_bar", default=None)


class _Step(tqdm):
    """Shows itself as a few words at the end of the only bar."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if (bar := _ONLY_BAR.get()) is not None:
            share = f" {self.n / self.total:.0%}" if self.total else ""
            bar.set_postfix_str(f"{self.desc.lower()}{share}" if msg is None else "", refresh=False)
            bar.update(0)
        return False


class _Logged(tqdm):
    """A log cannot redraw a bar, so it gets whole lines, with a pause that doubles after each."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        self.pause = _SECONDS_BETWEEN_LOGGED_BARS
        self.due = monotonic() + self.pause
        line = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
        super().__init__(*args, bar_format=line, mininterval=min(1, self.pause), **settings)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and monotonic() >= self.due:
            self.pause = min(2 * self.pause, _MOST_SECONDS_BETWEEN_LOGGED_BARS)
            self.due = monotonic() + self.pause
            print(self, file=self.fp, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        """A line stays in the log."""


def progress(items: Iterable[Any] | None, description: str, total: int | None = None, **settings: Any) -> tqdm:
    """A bar that shows only if the work is long."""
    if _ONLY_BAR.get() is not None:
        return _Step(items, description, total, leave=False, file=io.StringIO(), **settings)
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(items, description, total, leave=False, delay=0.5, mininterval=0.5, **settings)
    return _Logged(items, description, total, leave=False, **settings)


@contextmanager
def only_bar(description: str, total: int, unit: str, disable: bool = False) -> Iterator[tqdm]:
    """Within this, other bars become a note on this one."""
    with progress(None, description, total, unit=unit, miniters=0, smoothing=0, disable=disable) as bar:
        token = _ONLY_BAR.set(bar)
        try:
            yield bar
        finally:
            _ONLY_BAR.reset(token)


def printable(text: str) -> str:
    """Text with control characters and undecodable bytes written as escapes, as a file's name may need."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


class Messages(logging.Handler):
    """Prints each message once, above any bar. Warnings go to stderr, and so does the rest unless `to_stdout`."""

    def __init__(self, to_stdout: bool = False) -> None:
        super().__init__()
        self.to_stdout = to_stdout
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if message not in self.said:
            self.said.add(message)
            is_warning = record.levelno >= logging.WARNING
            stream = sys.stdout if self.to_stdout and not is_warning else sys.stderr
            tqdm.write(f"{record.levelname.capitalize()}: " * is_warning + message, stream)
            stream.flush()


@contextmanager
def showing_messages() -> Iterator[None]:
    """For a call from Python. A program that has set up logging keeps its own way."""
    handler = Messages()
    handler.addFilter(lambda record: not getattr(record, "routine", False))  # the bar says as much
    levels = {logger: logger.level for logger in map(logging.getLogger, PACKAGES) if not logger.hasHandlers()}
    for logger, level in levels.items():
        logger.addHandler(handler)
        logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)
