"""A corpus's tokens as numbered pieces, any of which is found without a table of them all."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from spanloom.corpus.folder import Corpus, Stretch
from spanloom.storage.arrays import append, mapped
from spanloom.storage.cache import cached
from spanloom.tasks.examples import Ids

_BLOCK = 1024  # documents to an entry of the index
_BLOCKS_AT_ONCE = 256


class Pieces(Protocol):
    def __len__(self) -> int: ...

    def place(self, row: int) -> tuple[int, int, int]:
        """Its shard, and where it starts and ends there. It has 2 tokens or more."""


def _count(tokens: Any, length: int) -> Any:
    """A single token that is left over can't be corrupted."""
    return (tokens + length - 2) // length


class Joined:
    """Documents run on with nothing between them, as in T5, and are cut every `length` tokens."""

    def __init__(self, corpus: Corpus, split: str, length: int) -> None:
        self._stretches, self._length = corpus.stretches(split), length
        self._starts = np.cumsum([0, *(_count(len(own.tokens), length) for own in self._stretches)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def place(self, row: int) -> tuple[int, int, int]:
        at = int(self._starts.searchsorted(row, side="right")) - 1
        stretch = self._stretches[at]
        start = stretch.tokens.start + (row - int(self._starts[at])) * self._length
        return stretch.shard, start, min(start + self._length, stretch.tokens.stop)


class Apart:
    """Each document is cut by itself. The pieces of every 1,024 are counted once, and that index is cached."""

    def __init__(self, corpus: Corpus, split: str, length: int) -> None:
        self._corpus, self._stretches, self._length = corpus, corpus.stretches(split), length
        self._first_blocks = np.cumsum([0, *(-(-len(own.documents) // _BLOCK) for own in self._stretches)])
        folder = cached("pieces", [corpus.fingerprint(split), length, _BLOCK], self._write_index).folder
        self._starts = mapped(folder / "starts.i8")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def place(self, row: int) -> tuple[int, int, int]:
        block = int(self._starts.searchsorted(row, side="right")) - 1
        at = int(self._first_blocks.searchsorted(block, side="right")) - 1
        bounds = self._bounds(self._stretches[at], (block - self._first_blocks[at]) * _BLOCK, _BLOCK)
        counts, within = _count(np.diff(bounds), self._length), row - self._starts[block]
        document = int((ends := counts.cumsum()).searchsorted(within, side="right"))
        start = int(bounds[document] + (within - ends[document] + counts[document]) * self._length)
        return self._stretches[at].shard, start, min(start + self._length, int(bounds[document + 1]))

    def _bounds(self, stretch: Stretch, skipped: int, count: int) -> Ids:
        """Where `count` of the stretch's documents begin, and where the last one ends."""
        ends, own = self._corpus.document_ends(stretch.shard), stretch.documents[skipped : skipped + count]
        return np.concatenate([[ends[own.start - 1] if own.start else 0], ends[own.start : own.stop]])

    def _write_index(self, folder: Path) -> dict[str, Any]:
        append(folder / "starts.i8", [total := 0])
        for stretch in self._stretches:
            for skipped in range(0, len(stretch.documents), _BLOCK * _BLOCKS_AT_ONCE):
                counts = _count(np.diff(self._bounds(stretch, skipped, _BLOCK * _BLOCKS_AT_ONCE)), self._length)
                ends = total + np.add.reduceat(counts, np.arange(0, len(counts), _BLOCK)).cumsum()
                append(folder / "starts.i8", ends)
                total = int(ends[-1])
        return {}
