"""Turns Ctrl-C and a scheduler's signals into a stop request, which the run acts on at its next safe point."""

import math
import signal
import sys
import threading
import time
from typing import Any, Self

from spanloom.errors import SpanloomError

STOP_SIGNALS = {getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)}


def require_posix() -> None:
    """Refuse Windows, which lacks the signals, locks and file operations that a run relies on."""
    if sys.platform == "win32" or not hasattr(signal, "SIGUSR1"):
        raise SpanloomError("On Windows, Spanloom needs WSL: run `wsl --install`, and install Spanloom inside it.")


class StopRequest:
    """A flag that is set by a signal inside its `with` block, or once `time.monotonic()` reaches `deadline`."""

    def __init__(self, deadline: float = math.inf) -> None:
        self._deadline = deadline
        self._was_signalled = False
        self._previous_handlers: list[dict[int, Any]] = []  # one entry for each nested `with`

    @property
    def is_set(self) -> bool:
        return self._was_signalled or time.monotonic() >= self._deadline

    def __enter__(self) -> Self:
        is_main_thread = threading.current_thread() is threading.main_thread()  # No other may set handlers.
        numbers = STOP_SIGNALS if is_main_thread else ()
        self._previous_handlers.append({number: signal.signal(number, self._handle_signal) for number in numbers})
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.pop().items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle_signal(self, number: int, _frame: object) -> None:
        if self._was_signalled and number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the step to end.
        self._was_signalled = True
