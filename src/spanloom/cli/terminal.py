"""Shows progress and log messages on standard error: bars on a terminal, and an occasional line in a log file."""

import io
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from spanloom.cli.output import escape_controls
from spanloom.progress import Bar, Progress
from spanloom.units import format_duration

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 20


class Terminal(Progress, logging.Handler):
    """Handles both progress and logging, so that messages are printed above the bars instead of through them."""

    _bars: "rich.progress.Progress | None" = None

    def install(self) -> None:
        """Route Spanloom's log messages here, and make standard output UTF-8 in any locale, as it often is a file."""
        logger = logging.getLogger("spanloom")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")

    def emit(self, record: logging.LogRecord) -> None:
        self.print(f"{'Warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")

    def print(self, message: str) -> None:
        message = escape_controls(message)
        if self._bars:
            self._bars.console.print(message, markup=False, emoji=False, highlight=False, soft_wrap=True)
        else:
            print(message, file=sys.stderr, flush=True)

    @contextmanager
    def bar(self, label: str, total: int, done: int = 0) -> Iterator[Bar]:
        status = _BarStatus(total, done)
        if not sys.stderr.isatty():
            yield lambda done, detail="": self._print_line_if_due(label, status, done, detail)
            return
        is_outermost = self._bars is None
        bars = self._bars = self._bars or _start_bars()
        task = bars.add_task(label, total=total or None, completed=done, status="")
        try:
            yield lambda done, detail="": bars.update(task, completed=done, status=status.describe(done, detail))
        finally:
            bars.remove_task(task)
            if is_outermost:
                bars.stop()
                self._bars = None

    @contextmanager
    def without_bars(self) -> Iterator[None]:
        """Take the bars off the screen, so that standard output can be written to the same terminal."""
        if bars := self._bars:
            bars.stop()
        try:
            yield
        finally:
            if bars:
                bars.start()

    def _print_line_if_due(self, label: str, status: "_BarStatus", done: int, detail: str) -> None:
        text = status.describe(done, detail)
        is_first_or_last = done in (status.initial + 1, status.total)
        if time.monotonic() - status.last_print_time >= _SECONDS_BETWEEN_LINES or (detail and is_first_or_last):
            status.last_print_time = time.monotonic()
            self.print(f"{label} {text}")


class _BarStatus:
    """Produces the text beside a progress bar, with an estimate of the remaining time."""

    def __init__(self, total: int, initial: int) -> None:
        self.total = total  # 0 if unknown
        self.initial = initial
        self._start_count = initial
        self.last_print_time = self._start_time = time.monotonic()

    def describe(self, done: int, detail: str) -> str:
        if not self.total:
            return f"{done:,}"
        remaining = (time.monotonic() - self._start_time) / max(1, done - self._start_count) * (self.total - done)
        if done == self.initial + 1:  # The first step includes warm-up, so measure the speed from the second.
            self._start_time = time.monotonic()
            self._start_count = done
        return ", ".join(filter(None, [f"{done:,}/{self.total:,}", detail, f"{format_duration(remaining)} left"]))


def _start_bars() -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}")
    bars = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False)
    bars.start()
    return bars


terminal = Terminal()
