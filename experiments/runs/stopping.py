"""Signals: a job ends with its work saved, and a sweep waits for the jobs that joblib runs for it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from experiments.runs.records import read_record

_PATIENCE = 120  # seconds; a job stops at its next step, so a long validation may come first


class Stopping:
    """Of this process."""

    asked = False
    parent_of: Path | None = None  # the folder of a sweep or a study that this process has launched


def _running(folder: Path, workers: set[int | None]) -> set[int]:
    processes = set()
    for file in (*folder.glob("*/run.json"), *folder.glob("*/*/run.json")):
        with suppress(ValueError, OSError):
            record = read_record(file.parent)
            if record["status"] == "running" and record.get("process") in workers:
                processes.add(record["process"])
    return processes


def _stop_workers(folder: Path) -> None:
    """joblib would kill them without a word as soon as this process moves on."""
    told: set[int] = set()
    deadline = time.monotonic() + _PATIENCE
    while (workers := {child.pid for child in multiprocessing.active_children()}) and time.monotonic() < deadline:
        if not (running := _running(folder, workers)):
            return
        # On Windows, Ctrl-C reaches the workers by itself, and a signal would end them before they have saved.
        for process in running - told if sys.platform != "win32" else ():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGTERM)
        told |= running
        time.sleep(0.1)


def _on_signal(number: int, frame: FrameType | None) -> None:
    if Stopping.asked and number == signal.SIGTERM:  # it would cut short the record of the first
        return
    was_asked, Stopping.asked = Stopping.asked, True
    if Stopping.parent_of and not was_asked:
        _stop_workers(Stopping.parent_of)
    raise SystemExit(128 + number)


def exit_on_signals() -> None:
    """A launcher's own handlers stay, such as submitit's."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGTERM, signal.SIGINT:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, _on_signal)
