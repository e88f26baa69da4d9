"""Groups a stream of rows into chunks that are large enough to batch well, and small enough to keep memory flat."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

from spanloom.readers.rows import Row

_GATHER_SECONDS = 0.005  # how long a row from a pipe waits for others


class ChunkLimits(NamedTuple):
    rows: int
    characters: int  # of whole rows, since they are kept until they are written back


class _Chunk:
    def __init__(self, limits: ChunkLimits) -> None:
        self._limits = limits
        self._characters = 0
        self.rows: list[Row] = []

    @property
    def is_full(self) -> bool:
        return len(self.rows) >= self._limits.rows or self._characters >= self._limits.characters

    def add(self, row: Row) -> None:
        self.rows.append(row)
        for part in row.word_rows or [row]:
            self._characters += len(part.original) if isinstance(part.original, str) else sum(map(len, part.original))

    def take(self) -> list[Row]:
        rows = self.rows
        self.rows = []
        self._characters = 0
        return rows


def full_chunks(rows: Iterator[Row], limits: ChunkLimits) -> Iterator[list[Row]]:
    """The chunks depend on the rows alone, so a job that goes on after one computes what an unbroken job does."""
    chunk = _Chunk(limits)
    for row in rows:
        chunk.add(row)
        if chunk.is_full:
            yield chunk.take()
    if chunk.rows:
        yield chunk.take()


def chunks_as_they_come(rows: Iterator[Row], limits: ChunkLimits) -> Iterator[list[Row]]:
    """Yield whichever rows have arrived. A thread reads ahead, by one chunk at most, while the caller is busy."""
    chunk = _Chunk(limits)
    changed = threading.Condition()
    ended = threading.Event()  # Either the rows have ended, or the caller wants no more.
    errors: list[Exception] = []

    def read() -> None:
        try:
            for row in rows:
                with changed:
                    chunk.add(row)
                    if len(chunk.rows) == 1 or chunk.is_full:
                        changed.notify()
                        changed.wait_for(lambda: not chunk.is_full or ended.is_set())
                if ended.is_set():
                    return
        except Exception as error:
            errors.append(error)
        finally:
            end()

    def end() -> None:
        with changed:
            ended.set()
            changed.notify()

    threading.Thread(target=read, name="read-rows", daemon=True).start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: chunk.rows or ended.is_set())
                changed.wait_for(lambda: chunk.is_full or ended.is_set(), _GATHER_SECONDS)
                taken = chunk.take()
                changed.notify()
            if not taken:
                break
            yield taken
    finally:
        end()
    if errors:
        raise errors[0]
