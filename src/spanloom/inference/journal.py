"""The folder in which a job keeps its predictions until it has them all, so that it can go on after being killed."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.storage.files import read_json, write_json
from spanloom.storage.lock import lock_folder
from spanloom.storage.temporary_names import discard, recover_path

_STATE = "state.json"
_CELLS = "cells.jsonl"
_DRAFT = "draft"


class Journal:
    """cells.jsonl has each row's new cells. state.json, which is replaced atomically, says how much of it counts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._cells = folder / _CELLS
        self.state: dict[str, Any] = read_json(folder / _STATE) if (folder / _STATE).exists() else {}
        if self.state and not (self._cells.exists() and self._cells.stat().st_size >= self.state["bytes"]):
            self.clear()

    @property
    def rows(self) -> int:
        return int(self.state.get("rows", 0))

    def draft(self, suffix: str) -> Path:
        """Return the path at which to write the output before it gets its name."""
        return self.folder / f"{_DRAFT}{suffix}"

    def append(self, rows: Iterable[list[Any]], **state: Any) -> None:
        """Add the cells of some rows, and store `state` with them."""
        lines = [json.dumps(cells) + "\n" for cells in rows]
        with self._cells.open("ab") as file:
            file.truncate(self.state.get("bytes", 0))  # A killed job may have written more than it recorded.
            size = file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())
        state |= {"rows": self.rows + len(lines), "bytes": self.state.get("bytes", 0) + size}
        write_json(self.folder / _STATE, state)
        self.state = state

    def read(self) -> Iterator[list[Any]]:
        if self.rows:
            with self._cells.open("rb") as file:
                yield from (json.loads(file.readline()) for _ in range(self.rows))

    def clear(self) -> None:
        (self.folder / _STATE).unlink(missing_ok=True)
        self.state = {}


@contextmanager
def open_journal(out: Path) -> Iterator[Journal]:
    """Lock and yield the journal for the file `out`. Its folder is removed afterwards, unless it still has rows."""
    folder = out.with_name(f"{out.name}.unfinished")
    recover_path(folder)
    entries = folder.iterdir() if folder.is_dir() else []
    if folder.is_file() or any(not entry.name.startswith((".", _STATE, _CELLS, _DRAFT)) for entry in entries):
        raise InputError(f"{folder} is in the way: `predict` keeps its work there. Move it, or choose another --out.")
    with lock_folder(folder, str(out)):
        try:
            yield Journal(folder)
        finally:
            if not (folder / _STATE).exists():
                discard(folder)
