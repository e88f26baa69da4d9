"""Turns Ctrl-C and a scheduler's signals into a request that the run honours at its next safe point."""

import math
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    def __init__(self, deadline: float = math.inf) -> None:
        """`deadline` is on the monotonic clock."""
        self._deadline, self._signalled = deadline, False
        self.elsewhere: Callable[[], bool] = bool  # whether another rank has had a signal
        self._earlier: list[dict[int, Any]] = []  # the handlers that each `with` has displaced

    @property
    def is_set(self) -> bool:
        return self._signalled or self.elsewhere() or time.monotonic() >= self._deadline

    def __enter__(self) -> Self:
        may = threading.current_thread() is threading.main_thread()  # Python lets no other thread handle signals.
        self._earlier.append({number: signal.signal(number, self._note) for number in SIGNALS if may})
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.pop().items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self._signalled and number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C doesn't wait for the step to end.
        self._signalled = True
