"""Progress reporting for long jobs. Notes and warnings go to the `spanloom` logger instead."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Bar(Protocol):
    def __call__(self, done: int, detail: str = "") -> None: ...


class Progress:
    """A progress reporter that shows nothing. Subclass it and override `bar` to draw bars, as the command line does."""

    @contextmanager
    def bar(self, label: str, total: int, done: int = 0) -> Iterator[Bar]:
        """Yield a function that moves the bar `label`, which starts at `done` of `total`. A `total` of 0 is unknown."""
        yield lambda done, detail="": None


SILENT = Progress()
