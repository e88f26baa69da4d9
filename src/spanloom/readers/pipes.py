"""Reads a pipe as its lines arrive. The format and the encoding are detected from what has arrived at the start."""

import io
import os
import select
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spanloom.readers.files import PARQUET_MAGIC, SAMPLE_BYTES, ZIP_MAGIC, TextFile, find_decompressor

_READ_BYTES = 2**16
_PAUSE_SECONDS = 0.1  # The sample ends at a pause as long as this,
_SAMPLE_SECONDS = 0.5  # or this long after its first line.


class PipedFile(TextFile):
    """To all that detects a format, it is a file of the first lines. `row_lines`, which works once, reads on."""

    def __init__(self, path: Path, encoding: str | None, start: bytes, descriptor: int) -> None:
        super().__init__(path, encoding, start[: start.rindex(b"\n") + 1])
        self.lines_at_hand = start.count(b"\n")
        self._stream = _Continued(start, descriptor)

    def row_lines(self, any_length: bool = False) -> Iterator[str]:
        return self._decode_lines(io.BufferedReader(self._stream, _READ_BYTES), any_length, newline="")


class _Continued(io.RawIOBase):
    """The bytes that were read from a descriptor already, and then the rest."""

    def __init__(self, start: bytes, descriptor: int) -> None:
        self._start = io.BytesIO(start)
        self._descriptor = descriptor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or os.readv(self._descriptor, [buffer])


@contextmanager
def open_pipe(descriptor: int, path: Path, encoding: str | None, whole: bool = False) -> Iterator[TextFile]:
    """Yield what comes from `descriptor` as a file that messages call `path`.

    What can't be read line by line, such as Parquet, is first copied to a temporary file. With `whole`, anything is.
    """
    start, has_ended = _read_start(descriptor)
    if has_ended:
        yield TextFile(path, encoding, start)
    elif not whole and _is_plain_text(start):
        yield PipedFile(path, encoding, start, descriptor)
    else:
        with tempfile.NamedTemporaryFile(prefix="spanloom-input-") as copy:
            copy.write(start)
            while block := os.read(descriptor, _READ_BYTES):
                copy.write(block)
            copy.flush()
            yield TextFile(path, encoding, stored_at=Path(copy.name))


def _read_start(descriptor: int) -> tuple[bytes, bool]:
    """Wait for a line that is not blank. Return it with all that follows promptly, and whether the input has ended."""
    start = bytearray()
    deadline = None
    while len(start) < SAMPLE_BYTES:
        if deadline and (time.monotonic() > deadline or not select.select([descriptor], [], [], _PAUSE_SECONDS)[0]):
            break
        if not (block := os.read(descriptor, _READ_BYTES)):
            return bytes(start), True
        start += block
        if deadline is None and b"\n" in block and b"\n" in start.lstrip():
            deadline = time.monotonic() + _SAMPLE_SECONDS
    return bytes(start), False


def _is_plain_text(start: bytes) -> bool:
    """Return whether a line feed is one byte that ends a line. In UTF-16, which has null bytes, it is not."""
    is_binary = start.startswith((PARQUET_MAGIC, ZIP_MAGIC)) or find_decompressor(io.BytesIO(start)) is not None
    return b"\n" in start and b"\0" not in start and not is_binary
