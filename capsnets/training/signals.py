"""Signals held back until the work is saved."""

import signal
import threading
from types import FrameType
from typing import Any

# SIGUSR2 is submitit's notice of pre-emption, and Windows does not have it.
_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class HeldSignals:
    """Create it before a fit starts: Lightning then installs a handler of its own, which exits with status 0."""

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _STOPPING if is_main}
        self.handlers = {
            number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)
        }
        self.received: list[int] = []

    def hold(self) -> None:
        for number in self.handlers:
            signal.signal(number, self._note)

    def release(self) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:  # a second Ctrl-C does not wait
            raise SystemExit(128 + number)
        self.received.append(number)

    def deliver(self) -> None:
        """Hand each to the handler that it was meant for. Most raise; submitit's requeues the job, or lets it go on."""
        while self.received:
            number = self.received.pop(0)
            handler = self.handlers[number]
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                raise SystemExit(128 + number)
            handler(number, None)
