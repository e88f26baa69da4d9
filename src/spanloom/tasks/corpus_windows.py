"""Cuts a corpus into numbered windows of tokens, and locates any window without a table of all of them."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from spanloom.corpus.folder import Corpus, ShardRange
from spanloom.storage.arrays import append_array, map_array
from spanloom.storage.cache import get_or_build
from spanloom.tasks.examples import Ids

_BLOCK_SIZE = 1024  # documents per entry of the index
_BLOCKS_PER_CHUNK = 256  # how many entries are computed at a time
_UNIGRAM_SAMPLE_TOKENS = 10**7


def _count_windows(num_tokens: Any, length: int) -> Any:
    """Count the windows in an int or an array of lengths. One leftover token is dropped: it cannot be corrupted."""
    return (num_tokens + length - 2) // length


class JoinedWindows:
    """Concatenates the documents without separators, as T5 does, and cuts them every `length` tokens."""

    def __init__(self, corpus: Corpus, split: str, length: int) -> None:
        self._stretches = corpus.ranges(split)
        self._length = length
        self._first_rows = np.cumsum([0, *(_count_windows(len(stretch.tokens), length) for stretch in self._stretches)])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def locate(self, row: int) -> tuple[int, int, int]:
        """Return the shard, start and end of window number `row`, which has at least 2 tokens."""
        index = int(self._first_rows.searchsorted(row, side="right")) - 1
        stretch = self._stretches[index]
        start = stretch.tokens.start + (row - int(self._first_rows[index])) * self._length
        return stretch.shard, start, min(start + self._length, stretch.tokens.stop)


class DocumentWindows:
    """Cuts each document separately. A cached index holds the number of windows before each block of documents."""

    def __init__(self, corpus: Corpus, split: str, length: int) -> None:
        self._corpus = corpus
        self._stretches = corpus.ranges(split)
        self._length = length
        blocks = [math.ceil(len(stretch.documents) / _BLOCK_SIZE) for stretch in self._stretches]
        self._first_blocks = np.cumsum([0, *blocks])
        folder = get_or_build("pieces", [corpus.fingerprint(split), length, _BLOCK_SIZE], self._write_index).folder
        self._first_rows = map_array(folder / "starts.i8")

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def locate(self, row: int) -> tuple[int, int, int]:
        """Return the shard, start and end of window number `row`, which has at least 2 tokens."""
        block = int(self._first_rows.searchsorted(row, side="right")) - 1
        index = int(self._first_blocks.searchsorted(block, side="right")) - 1
        stretch = self._stretches[index]
        bounds = self._document_bounds(stretch, (block - self._first_blocks[index]) * _BLOCK_SIZE, _BLOCK_SIZE)
        counts = _count_windows(np.diff(bounds), self._length)
        ends = self._first_rows[block] + counts.cumsum()  # the row after each document's last window
        document = int(ends.searchsorted(row, side="right"))
        start = int(bounds[document] + (row - ends[document] + counts[document]) * self._length)
        return stretch.shard, start, min(start + self._length, int(bounds[document + 1]))

    def _document_bounds(self, stretch: ShardRange, first: int, count: int) -> Ids:
        """Return the token offsets at which `count` documents from `first` on start, and at which the last one ends."""
        ends = self._corpus.document_ends(stretch.shard)
        documents = stretch.documents[first : first + count]
        start = ends[documents.start - 1] if documents.start else 0
        return np.concatenate([[start], ends[documents.start : documents.stop]])

    def _write_index(self, folder: Path) -> dict[str, Any]:
        total = 0
        append_array(folder / "starts.i8", [total])
        chunk_size = _BLOCK_SIZE * _BLOCKS_PER_CHUNK
        for stretch in self._stretches:
            for first in range(0, len(stretch.documents), chunk_size):
                counts = _count_windows(np.diff(self._document_bounds(stretch, first, chunk_size)), self._length)
                ends = total + np.add.reduceat(counts, np.arange(0, len(counts), _BLOCK_SIZE)).cumsum()
                append_array(folder / "starts.i8", ends)
                total = int(ends[-1])
        return {}


class CorpusExamples:
    """The base of the pre-training datasets, which make one example from each window of `raw_length` tokens."""

    def __init__(self, corpus: Corpus, split: str, raw_length: int, join_documents: bool) -> None:
        self._corpus = corpus
        self._windows = (JoinedWindows if join_documents else DocumentWindows)(corpus, split, raw_length)
        self.raw_length = raw_length
        self.num_tokens = sum(len(stretch.tokens) for stretch in corpus.ranges(split))

    def __len__(self) -> int:
        return len(self._windows)

    @cached_property
    def unigram_entropy(self) -> float:
        """The loss, in nats, of a model that knows only how common each token of the training text is."""
        stretches = self._corpus.ranges("train")
        share = min(1.0, _UNIGRAM_SAMPLE_TOKENS / max(1, sum(len(stretch.tokens) for stretch in stretches)))
        counts = np.zeros(self._corpus.tokenizer.size)
        for stretch in stretches:
            sample = stretch.tokens[: math.ceil(share * len(stretch.tokens))]
            counts += np.bincount(self._corpus.tokens(stretch.shard)[sample.start : sample.stop], minlength=len(counts))
        probabilities = counts[counts > 0] / counts.sum()
        return float(-probabilities @ np.log(probabilities))
